"""A GraphDef with its weights as constants, as `freeze_graph` made."""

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
from torchslim.export.tf_graph import outputs_of, placeholder, session, tf1
from torchslim.io import metadata_file
from torchslim.io.frozen import METADATA_ATTRIBUTE


@contextmanager
def exported(subject: Subject, path: Path) -> Iterator[Loaded]:
    with session() as opened:
        nodes = {role: t.op.name for role, t in outputs_of(subject, placeholder(subject)).items()}
        # Tools take the node that nothing reads for the output, so there must be only one.
        graph = tf1.graph_util.extract_sub_graph(opened.graph_def, [*nodes.values()][:1])
    source = next(node for node in graph.node if node.name == INPUT)
    source.attr[METADATA_ATTRIBUTE].s = metadata_file.encode(subject.metadata).encode()
    path.write_bytes(graph.SerializeToString())
    kept = {node.name for node in graph.node}
    del graph, source, opened
    with session() as opened:
        tf1.import_graph_def(tf1.GraphDef.FromString(path.read_bytes()), name="")
        tensor = opened.graph.get_tensor_by_name
        fetches = {role: tensor(f"{name}:0") for role, name in nodes.items() if name in kept}

        def run(images: np.ndarray) -> Outputs:
            results = opened.run(fetches, {f"{INPUT}:0": channels_last(images)})
            return {role: channels_first(values) for role, values in results.items()}

        outputs = [Port(each.op.name, tuple(each.shape), role) for role, each in fetches.items()]
        yield Loaded("TensorFlow", [images_port(INPUT, tensor(f"{INPUT}:0").shape)], outputs, run)
