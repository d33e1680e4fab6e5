"""A `.meta` file with its checkpoint, for `import_meta_graph`."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from torchslim.export.target import (
    INPUT,
    Loaded,
    Outputs,
    Port,
    Subject,
    channels_first,
    channels_last,
    images_port,
)
from torchslim.export.tf_graph import Variables, outputs_of, placeholder, session, tf1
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
        tensor = opened.graph.get_tensor_by_name
        fetches = {role: tensor(each.name) for role, each in outputs.items()}

        def run(images: np.ndarray) -> Outputs:
            results = opened.run(fetches, {f"{INPUT}:0": channels_last(images)})
            return {role: channels_first(values) for role, values in results.items()}

        ports = [Port(each.op.name, tuple(each.shape), role) for role, each in fetches.items()]
        yield Loaded("TensorFlow", [images_port(INPUT, tensor(f"{INPUT}:0").shape)], ports, run)
