"""A GraphDef with its weights as constants, as `freeze_graph` made."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from torchslim.export.target import (
    INPUT,
    Loaded,
    Subject,
)
from torchslim.export.tf_graph import loaded_in, outputs_of, placeholder, session, tf1
from torchslim.io import metadata_file
from torchslim.io.frozen import METADATA_ATTRIBUTE


@contextmanager
def exported(subject: Subject, path: Path) -> Iterator[Loaded]:
    with session() as opened:
        nodes = {role: t.op.name for role, t in outputs_of(subject, placeholder(subject)).items()}
        # Tools take the node that nothing reads for the output, so a classifier has only one.
        last = [*nodes.values()][: 1 if subject.gives_logits else None]
        graph = tf1.graph_util.extract_sub_graph(opened.graph_def, last)
    source = next(node for node in graph.node if node.name == INPUT)
    source.attr[METADATA_ATTRIBUTE].s = metadata_file.encode(subject.metadata).encode()
    path.write_bytes(graph.SerializeToString())
    kept = {node.name for node in graph.node}
    del graph, source, opened
    with session() as opened:
        tf1.import_graph_def(tf1.GraphDef.FromString(path.read_bytes()), name="")
        yield loaded_in(opened, {role: name for role, name in nodes.items() if name in kept})
