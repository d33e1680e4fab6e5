"""A `.meta` file with its checkpoint, for `import_meta_graph`."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from torchslim.export.target import (
    Loaded,
    Subject,
)
from torchslim.export.tf_graph import Variables, loaded_in, outputs_of, placeholder, session, tf1
from torchslim.io.locate import prefix_of
from torchslim.io.writing import write_bundle


@contextmanager
def exported(subject: Subject, path: Path) -> Iterator[Loaded]:
    with session():
        variables = Variables()
        outputs = outputs_of(subject, placeholder(subject), hold=variables.hold)
        path.write_bytes(variables.meta_graph().SerializeToString())
    write_bundle(prefix_of(path), variables.arrays.items(), subject.metadata)
    with session() as opened:
        saver = tf1.train.import_meta_graph(str(path))
        if variables.arrays:
            saver.restore(opened, str(prefix_of(path)))
        yield loaded_in(opened, {role: each.op.name for role, each in outputs.items()})
