"""Writes an imported model as a frozen graph."""

from dataclasses import replace

from torchslim.graphs.graph import FLOAT, Node, node_name, serialize
from torchslim.graphs.inference import Inference
from torchslim.graphs.net import ImportedNet


def frozen(model: ImportedNet) -> bytes:
    """The frozen graph that it came from, with new constants; else its graph for inference."""
    graph, inference = model.for_inference()
    if not graph.variables:
        return serialize(graph.nodes.values(), graph.producer)
    nodes = dict(inference.nodes)
    for own, tensor in zip(model.options["outputs"].values(), inference.outputs, strict=True):
        name = own.replace(":", "_")
        typed = nodes[node_name(tensor)].get("T", FLOAT)
        nodes.setdefault(name, Node(name, "Identity", (tensor,)).with_attrs(T={"type": typed}))
    return serialize(nodes.values(), graph.producer)


def for_any_batch(inference: Inference, batch_size: int) -> list[Node]:
    """Its nodes, with -1 in each constant shape that spells out the graph's own batch size."""
    nodes = dict(inference.nodes)
    for node in inference.nodes.values():
        if node.op == "Reshape" and (sizes := nodes[node_name(node.inputs[1])]).op == "Const":
            array = sizes.values().copy()
            if array.size > 1 and array[0] == batch_size and -1 not in array:
                array[0], name = -1, f"{node.name}/any_batch"
                nodes[name] = Node.constant(name, array)
                nodes[node.name] = replace(node, inputs=(node.inputs[0], name))
    return list(nodes.values())
