"""Reads frozen graphs, `.meta` files and SavedModels into a `Graph`."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from google.protobuf.message import DecodeError

from torchslim import limits
from torchslim.errors import CheckpointError
from torchslim.graphs.graph import Graph, Node, node_name, output_index, tensor_name, text
from torchslim.io import protos
from torchslim.io.files import not_a, read_whole
from torchslim.io.frozen import LARGEST_MESSAGE
from torchslim.io.locate import SAVED_MODELS
from torchslim.io.table import TooLarge, parsing

_CALLS = "PartitionedCall", "StatefulPartitionedCall"
_SIGNATURES = "serving_default", "default", "predict"
# Inside a function, a tensor is named after its operation's output, not its number.
_OUTPUT_NUMBERS = {
    **{"output_true": 1, "value_index": 1, "indices": 1, "argmax": 1, "backprop": 1},
    **{"batch_mean": 1, "batch_variance": 2},
}


def read_graph(path: Path) -> Graph:
    """Reads a `.meta` file, a SavedModel's own file, or else a frozen graph."""
    data, meta = read_whole(path, CheckpointError, LARGEST_MESSAGE), None
    try:
        if path.name in SAVED_MODELS:
            meta = _for_inference(protos.SavedModel.FromString(data).meta_graphs)
        elif path.suffix == ".meta":
            meta = protos.MetaGraph.FromString(data)
        message = protos.Graph.FromString(data) if meta is None else meta.graph_def
        if not message.node:
            raise DecodeError
        with parsing(path):
            graph = from_message(message)
            return graph if meta is None else _with_meta(graph, meta)
    except DecodeError:
        raise CheckpointError(not_a("a TensorFlow graph", path)) from None


def from_message(message: Any) -> Graph:
    """Makes a graph out of a GraphDef."""
    functions = {text(each.signature.name): each for each in message.library.function}
    nodes: dict[str, Node] = {}
    _inline(map(Node.parse, message.node), functions, nodes, 0)
    return Graph(nodes, message.versions.producer, keys=_checkpoint_keys(nodes))


def _for_inference(metas: Any) -> Any:
    def rank(meta: Any) -> tuple[bool, int]:
        return b"serve" not in meta.meta_info_def.tags, len(meta.meta_info_def.tags)

    return min(metas, key=rank, default=protos.MetaGraph())


def _with_meta(graph: Graph, meta: Any) -> Graph:
    for each in meta.collection_def:
        if each.key == b"trainable_variables":  # A VariableDef starts with its tensor's name.
            named = map(protos.Named.FromString, each.value.bytes_list.value)
            graph.trainable = {node_name(text(variable.name)) for variable in named}
    signatures = {text(each.key): each.value for each in meta.signature_def}
    keys = [key for key in signatures if not key.startswith("__")]
    key = next((key for key in _SIGNATURES if key in keys), keys[0] if len(keys) == 1 else None)
    if key:
        graph.inputs, graph.outputs = (
            dict(sorted((text(port.key), tensor_name(text(port.value.name))) for port in ports))
            for ports in (signatures[key].inputs, signatures[key].outputs)
        )
    return graph


def _inline(
    body: Iterable[Node], functions: Mapping[str, Any], nodes: dict[str, Node], depth: int
) -> None:
    """Adds `body` to `nodes`. A call becomes its function's nodes, and then an IdentityN."""
    if depth > limits.GRAPH_NESTING:
        raise TooLarge(f"functions nested over {limits.GRAPH_NESTING} deep")
    for node in body:
        if function := functions.get(node.get("f") if node.op in _CALLS else node.op):
            inner, results = _instantiated(function, node)
            _inline(inner, functions, nodes, depth + 1)
            node = Node(
                node.name,
                "IdentityN",
                results,
                {"T": node.attrs["Tout"]} if "Tout" in node.attrs else {},
            )
        nodes[node.name] = node
        if len(nodes) > limits.GRAPH_NODES:
            raise TooLarge(f"over {limits.GRAPH_NODES:,} nodes")


def _instantiated(function: Any, call: Node) -> tuple[list[Node], tuple[str, ...]]:
    """A function's nodes under the name of its call, and the tensors that it returns."""
    names = (text(each.name) for each in function.signature.input_arg)
    arguments = dict(zip(names, call.data_inputs, strict=False))

    def outside(tensor: str) -> str:
        name, _, output = tensor.partition(":")
        output, _, number = output.partition(":")
        index = _OUTPUT_NUMBERS.get(output, 0) + int(number or 0)
        return arguments.get(name) or tensor_name(f"{call.name}/{name}:{index}")

    inner = [
        replace(node, name=f"{call.name}/{node.name}", inputs=(*map(outside, node.data_inputs),))
        for node in map(Node.parse, function.node_def)
    ]
    returned = {each.key: text(each.value) for each in function.ret}
    return inner, tuple(outside(returned[each.name]) for each in function.signature.output_arg)


def _checkpoint_keys(nodes: Mapping[str, Node]) -> dict[str, str]:
    """Reads off the graph's own restore operations what it calls each variable in a checkpoint."""
    keys: dict[str, str] = {}
    for node in nodes.values():
        if node.op not in ("Assign", "AssignVariableOp"):
            continue
        variable, value = node.inputs[:2]
        for _ in range(8):
            value = (
                source.inputs[0] if (source := nodes[node_name(value)]).op == "Identity" else value
            )
        if source.op == "RestoreV2" and (names := nodes[node_name(source.inputs[1])]).op == "Const":
            keys.setdefault(variable, text(names.values()[output_index(value)]))
    return keys
