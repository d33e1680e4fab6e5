"""Runs the graph that a model was imported from in TensorFlow, with the file's own values."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

import numpy as np
import tensorflow as tf

from torchslim.export.target import channels_last
from torchslim.export.tf_graph import session, tf1
from torchslim.graphs.graph import VARIABLES, Graph, Node, in_order, node_name, serialize
from torchslim.graphs.inference import Read, for_inference, needed_by
from torchslim.graphs.lowering import has_planar_input
from torchslim.graphs.net import ImportedNet

Run = Callable[[Sequence[np.ndarray]], list[np.ndarray]]


@contextmanager
def running(graph: Graph, read: Read, model: ImportedNet) -> Iterator[Run]:
    """Yields the function from one example of each of the model's inputs to its outputs.

    Inputs are as the model takes them, and outputs as TensorFlow gives them. Only what the outputs
    need is kept, without control inputs, so nothing runs that importing has not vetted.
    """
    inputs, outputs = (
        list(model.options["inputs"].values()),
        list(model.options["outputs"].values()),
    )
    inference = for_inference(graph, read, inputs, outputs)
    placeholders = {tensor: inference.nodes[name] for name, tensor in inference.inputs.items()}
    nodes = dict(graph.nodes)
    for name, node in graph.nodes.items():
        if "_was_training" in inference.nodes.get(name, node).attrs:  # As it is imported.
            nodes[name] = replace(
                inference.nodes[name], inputs=(node.inputs[0], *inference.nodes[name].inputs[1:])
            )
        elif name in inference.bypassed:
            nodes[name] = Node(
                name, "Identity", (inference.bypassed[name],), {"T": node.attrs["T"]}
            )
    fed = {tensor: f"torchslim_input_{n}" for n, tensor in enumerate(inputs)}
    for tensor, name in fed.items():
        nodes[name] = Node(
            name, "Placeholder", attrs={"dtype": placeholders[tensor].attrs["dtype"]}
        )
    nodes = {
        name: replace(node, inputs=tuple(fed.get(each, each) for each in needed_by(node, nodes)))
        for name, node in nodes.items()
    }
    kept = in_order(nodes, outputs, lambda node: node.inputs)
    with session() as opened:
        tf1.import_graph_def(tf1.GraphDef.FromString(serialize(kept, graph.producer)), name="")

        def tensor_of(name: str) -> tf.Tensor:
            return opened.graph.get_tensor_by_name(name if ":" in name else f"{name}:0")

        assign = {"VarHandleOp": lambda v, x: tf.raw_ops.AssignVariableOp(resource=v, value=x)}
        by_reference = lambda v, x: tf.raw_ops.Assign(ref=v, value=x, validate_shape=False)  # noqa: E731
        variables = (node for node in kept if node.op in VARIABLES)
        opened.run([assign.get(v.op, by_reference)(tensor_of(v.name), read(v)) for v in variables])
        names = {node.name for node in kept}

        def run(examples: Sequence[np.ndarray]) -> list[np.ndarray]:
            feeds = {
                tensor_of(name): value for name, value in inference.feeds.items() if name in names
            }
            for tensor, x in zip(inputs, examples, strict=True):
                placeholder = placeholders[tensor]
                x = x if has_planar_input(placeholder) else channels_last(x)
                x = x.repeat(max((placeholder.get("shape") or [1])[0], 1), 0) if x.ndim else x
                original = graph.nodes[node_name(tensor)]
                rank = len(original.get("shape") or ()) or 4
                is_single = original.op.startswith("Decode") or rank < x.ndim
                feeds[tensor_of(fed[tensor])] = x[0] if is_single else x
            return opened.run(list(map(tensor_of, outputs)), feeds)

        yield run
