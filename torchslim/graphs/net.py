"""The module that a TensorFlow graph becomes."""

import itertools
import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, fx, nn

from torchslim.errors import CheckpointError, TorchslimError, UsageError, listing
from torchslim.graphs import functional as fn
from torchslim.graphs import layers
from torchslim.graphs.description import describe, described_graph
from torchslim.graphs.endpoints import downstream
from torchslim.graphs.feeding import PIXELS, with_float_pixels
from torchslim.graphs.graph import Graph, Node, node_name, shape_attr
from torchslim.graphs.holding import held_array
from torchslim.graphs.inference import Inference, Read, for_inference
from torchslim.graphs.lowering import Lowering, Ref, Step, has_planar_input
from torchslim.graphs.operations import NHWC_AXIS
from torchslim.io.dtypes import DTYPE_OF_NUMBER
from torchslim.io.table import parsing
from torchslim.nets.initializers import note_as_drawn
from torchslim.nets.model import Model
from torchslim.sizes import Size, as_size, sides

GRAPH = "graph"  # Its name, where a zoo's net has its own.
_PROBED_SIDE = 96  # For a graph that takes any size.
# A graph that asks for more than these is not tried at other batch sizes, but keeps its own.
_MOST_PROBED, _MOST_MADE = 1 << 25, 1 << 28  # Values in a batch of inputs, and in any tensor.
_LONGEST_SIDE = 2048
_GROWING = fn.resize, fn.pad, fn.mirror_pad, fn.tile, fn.fill, fn.space_to_batch, fn.batch_to_space
_AFTER_A_HEAD = (
    fn.to_nhwc,
    fn.to_nchw,
    fn.reshape,
    fn.reshape_each,
    fn.squeeze,
    fn.squeeze_each,
    fn.reduce,
    fn.avg_pool,
)


class ImportedNet(Model):
    """A TensorFlow graph as layers, which are named after its scopes. `load_graph` makes one.

    `inputs` and `outputs` map the names that the caller uses to the graph's tensors. Placeholders
    that `inputs` lacks follow those that it has.
    """

    steps: list[Step]
    """The calls that `forward` makes, in order."""
    input_shapes: dict[str, list[int] | None]
    """For each input, its sizes as the caller gives them; -1 is any."""
    last_reads: dict[int, int]
    """For each value, the last step that reads it; -1 for an output."""
    takes_pixels: bool
    """Whether the graph scales its input itself, from 0 to 255."""
    guessed_dropouts: list[str]
    """The dropout layers whose rate was fed, so that the graph does not hold it."""
    other_variables: dict[str, np.ndarray]
    """The checkpoint's variables that the outputs do not depend on, such as optimizer slots."""

    def __init__(
        self,
        graph: Graph,
        read: Read,
        inputs: Mapping[str, str],
        outputs: Mapping[str, str],
        is_classifier: bool = False,
    ) -> None:
        super().__init__()
        inference = for_inference(graph, read, inputs.values(), list(outputs.values()))
        keys = {tensor: key for key, tensor in inputs.items()}
        places = {tensor: n for n, tensor in enumerate([*graph.nodes, *keys])}
        order = sorted(
            inference.inputs.items(), key=lambda pair: (pair[1] not in keys, places.get(pair[1], 0))
        )
        inference.inputs = dict(order)
        if not order:
            raise CheckpointError("The graph's outputs depend on no input. Name one with --inputs.")
        lowered = Lowering(graph, inference, _RESERVED)
        self.name, self.steps, self.other_variables = GRAPH, lowered.steps, {}
        self.results = dict(zip(outputs, lowered.outputs, strict=True))
        self.held, self.literal_steps = lowered.holder.held, lowered.literal_steps
        self.guessed_dropouts = lowered.guessed_dropouts
        steps = enumerate(self.steps, len(order))
        self.last_reads = {
            a.index: n for n, step in steps for a in step.arguments if type(a) is Ref
        }
        self.last_reads |= {ref.index: -1 for ref in self.results.values()}
        pairs = zip(outputs, inference.outputs, strict=True)
        self.planar_outputs = {key for key, tensor in pairs if tensor in lowered.planar}
        for path in sorted(lowered.holder.layers, key=lambda path: path.count(".")):
            self._place(path, lowered.holder.layers[path])

        placeholders = {keys.get(tensor, tensor): inference.nodes[name] for name, tensor in order}
        self.input_shapes = {key: _channels_first(node) for key, node in placeholders.items()}
        first, shape = next(iter(placeholders.values())), next(iter(self.input_shapes.values()))
        self.takes_pixels = first.get(PIXELS)
        convolutions = (
            layer for layer in lowered.holder.layers.values() if isinstance(layer, nn.Conv2d)
        )
        channels, height, width = shape[1:] if shape and len(shape) == 4 else (-1, -1, -1)
        self.in_channels = (
            channels if channels > 0 else getattr(next(convolutions, None), "in_channels", 3)
        )
        for step in itertools.takewhile(lambda step: not isinstance(step.target, str), self.steps):
            if height < 0 and step.target is fn.resize and isinstance(step.arguments[1], list):
                height, width = step.arguments[1]  # It brings any image to this size.
        self.image_size = as_size((height, width)) if min(height, width) > 0 else 0
        weight = getattr(self.get_classifier(), "weight", None)
        self.num_classes = len(weight) if is_classifier and weight is not None else 0
        self.options = describe(graph, inference, self.held, outputs.values()) | {
            "inputs": {keys.get(tensor, tensor): tensor for _, tensor in order},
            "outputs": dict(outputs),
            "is_classifier": is_classifier,
            "state_keys": self.held,  # A stored state dict must open even if layers are renamed.
            "batch_size": None,  # The graph's own, if it gives right answers for no other.
        }
        self.eval()

    def _place(self, path: str, layer: nn.Module) -> None:
        owner: nn.Module = self
        *scopes, name = path.split(".")
        for scope in scopes:
            if scope not in owner._modules:
                owner.add_module(scope, layers.Scope())
            owner = owner.get_submodule(scope)
        owner.add_module(name, layer)

    def forward(self, *inputs: Tensor, **named: Tensor) -> Any:
        """The graph's output, or a dict of its outputs. Four-dimensional tensors are NCHW."""
        given = dict(zip(self.input_shapes, inputs, strict=False)) | named
        if given.keys() != self.input_shapes.keys() or len(inputs) > len(given):
            raise UsageError(f"This graph takes the inputs {listing(self.input_shapes)}.")
        tensors = [given[key] for key in self.input_shapes]
        self.check_inputs(*tensors)
        size = self.options["batch_size"]
        results = fn.in_batches_of(size, self._run, *tensors) if size else self._run(*tensors)
        return results[0] if len(results) == 1 else dict(zip(self.results, results, strict=True))

    def check_inputs(self, *inputs: Tensor) -> None:
        """Refuses maps with another rank or other channels than the graph states."""
        for (key, shape), x in zip(self.input_shapes.items(), inputs, strict=False):
            if isinstance(x, fx.Proxy) or not shape or len(shape) != 4:
                continue
            if x.ndim != 4 or shape[1] not in (-1, x.shape[1]):
                raise UsageError(f"{key} takes NCHW batches shaped {shape}, not {list(x.shape)}.")

    def _run(self, *inputs: Tensor, most_values: int | None = None) -> list[Tensor]:
        values: dict[int, Any] = dict(enumerate(inputs))
        for number, (target, arguments, _) in enumerate(self.steps, len(inputs)):
            call = self.get_submodule(target) if isinstance(target, str) else target
            values[number] = call(*(values[a.index] if type(a) is Ref else a for a in arguments))
            if most_values and math.prod(getattr(values[number], "shape", ())) > most_values:
                raise RuntimeError("a tensor is too large to try the graph with")
            for each in arguments:  # So that inference holds few maps at a time.
                if type(each) is Ref and self.last_reads[each.index] == number:
                    values.pop(each.index, None)
        return [values[ref.index] for ref in self.results.values()]

    def sample_inputs(self, count: int, size: Size = _PROBED_SIDE) -> list[Tensor]:
        """Seeded noise for each input, with `size` where the graph leaves a size open."""
        generator, samples = torch.Generator().manual_seed(0), []
        for stated in self.input_shapes.values():
            shape = [-1] * 4 if stated is None else stated
            free = ([sides(size)[0]] * len(shape) + [*sides(size)])[2:]  # Height and width last.
            sizes = [other if own < 0 else own for own, other in zip(shape, free, strict=True)]
            sizes[1:2] = [self.in_channels] if len(shape) == 4 and shape[1] < 0 else sizes[1:2]
            noise = torch.rand([count, *sizes[1:]] if sizes else [], generator=generator)
            samples.append((noise * 255).round() if self.takes_pixels else noise * 2 - 1)
        return samples

    def fix_the_batch(self, size: int | None) -> None:
        """Makes it run just as the graph does, in batches of `size`. None changes nothing."""
        if size:
            self.options["batch_size"] = int(size)
            self.steps = [self.literal_steps.get(n, step) for n, step in enumerate(self.steps)]

    @torch.no_grad()
    def free_the_batch(self) -> None:
        """Tries a graph that states its batch size on others, and fixes the batch if that fails."""
        shape = next(iter(self.input_shapes.values()))
        if not shape or (size := shape[0]) < 1:
            return
        steps = self.steps
        self.fix_the_batch(size)
        if self._is_costly(size + 1):
            return
        fixed, run = self.steps, partial(self._run, most_values=_MOST_MADE)
        try:
            samples = self.sample_inputs(size + 1)
            expected = fn.in_batches_of(size, run, *samples)
            self.steps = steps
            is_free = all(
                agree(actual, wanted[:n])
                for n in (1, 2)
                for actual, wanted in zip(
                    run(*(x[:n] if x.ndim else x for x in samples)), expected, strict=True
                )
            )
        except (RuntimeError, IndexError, ValueError):
            is_free = False
        self.steps, self.options["batch_size"] = (steps, None) if is_free else (fixed, size)

    def _is_costly(self, count: int) -> bool:
        """Whether the sizes that the graph states would make a trial on `count` inputs slow."""
        rows = (shape[1:] for shape in self.input_shapes.values() if shape)
        values = sum(math.prod(_PROBED_SIDE if n < 0 else n for n in row) for row in rows)
        growing = (step.arguments for step in self.steps if step.target in _GROWING)
        sides = [np.abs(a).max(initial=0) for each in growing for a in each if type(a) is list]
        return count * values > _MOST_PROBED or max(sides, default=0) > _LONGEST_SIDE

    @property
    def head_names(self) -> list[str]:
        """The last layer, if its result is only averaged or reshaped into the output's rows."""
        ref: Ref | None = next(iter(self.results.values()))
        first = len(self.input_shapes)
        flattens = False
        while len(self.results) == 1 and isinstance(ref, Ref) and ref.index >= first:
            target, arguments, _ = self.steps[ref.index - first]
            if isinstance(target, str):
                layer = self.get_submodule(target)
                is_dense = (
                    isinstance(layer, nn.Linear | nn.Conv2d) and getattr(layer, "groups", 1) == 1
                )
                return [target] if is_dense and (flattens or isinstance(layer, nn.Linear)) else []
            flattens |= target not in (fn.to_nhwc, fn.to_nchw, fn.avg_pool)
            ref = arguments[0] if target in _AFTER_A_HEAD else None
        return []

    def get_classifier(self) -> nn.Module:
        return next(map(self.get_submodule, self.head_names), None) or nn.Identity()

    def reset_classifier(self, num_classes: int) -> None:
        if not self.head_names:
            raise UsageError(
                "This graph does not end in a dense layer that could be replaced. Name its logits "
                "with --outputs, or put a head of your own on it."
            )
        (path,), old = self.head_names, self.get_classifier()
        arrays, width = self.arrays(), len(old.weight)  # type: ignore[arg-type]
        names = [name for name, key in self.held.items() if key.rpartition(".")[0] == path]
        arrays |= {
            name: np.zeros((*arrays[name].shape[:-1], num_classes), np.float32) for name in names
        }
        graph, read = self.as_graph(arrays)
        slots = [
            node
            for node in graph.variables
            if node.name.rpartition("/")[0] in names and node.get("shape")
        ]
        for slot in slots:
            graph.nodes[slot.name] = slot.with_attrs(
                shape=shape_attr([*slot.get("shape")[:-1], num_classes])
            )
            self.other_variables.pop(graph.key_of(slot.name), None)
        for name in downstream(graph.nodes, lambda node: node.name in names):
            node = graph.nodes[name]
            sizes = graph.nodes[node_name(node.inputs[1])] if node.op == "Reshape" else node
            if node.op == "Reshape" and sizes.op == "Const" and sizes.values()[-1] == width:
                resized = np.append(sizes.values()[:-1], num_classes).astype(sizes.values().dtype)
                graph.nodes[sizes.name] = Node.constant(sizes.name, resized)
        fresh = ImportedNet(graph, read, self.options["inputs"], self.options["outputs"], True)
        head: Any = fresh.get_submodule(path)
        nn.init.xavier_uniform_(head.weight)
        note_as_drawn(head)
        self._place(path, head.to(old.weight.device, old.weight.dtype).train(self.training))
        fresh.fix_the_batch(self.options["batch_size"])
        self.options, self.steps, self.num_classes = fresh.options, fresh.steps, num_classes
        self.labels = self.earlier_labels = self.label_ids = None

    def arrays(self) -> dict[str, np.ndarray]:
        """The present values of the graph's variables and constants, by node, in its layouts."""
        state = self.state_dict()
        if lost := [key for key in self.held.values() if key not in state]:
            raise UsageError(
                f"{listing(lost, 3)} is gone, so this is no longer the graph's module."
            )
        arrays = {}
        for name, key in self.held.items():
            path, _, attribute = key.rpartition(".")
            layer = self.get_submodule(path)
            if not hasattr(layer, "tensorflow_names"):
                raise UsageError(
                    f"{path} was replaced by hand. Use reset_classifier for a new head."
                )
            arrays[name] = held_array(layer, attribute)
        return arrays

    def as_graph(self, arrays: Mapping[str, np.ndarray] | None = None) -> tuple[Graph, Read]:
        """The graph that it came from, with its present weights, and how to read its variables."""
        held = self.arrays() if arrays is None else arrays

        def read(node: Node) -> np.ndarray:
            return held[node.name] if node.name in held else zeros_for(node)

        return described_graph(self.options, read), read

    def for_inference(self, float_pixels: bool = True) -> tuple[Graph, Inference]:
        """Its graph, and the frozen one that computes its outputs."""
        graph, read = self.as_graph()
        inputs, outputs = self.options["inputs"].values(), self.options["outputs"].values()
        inference = for_inference(graph, read, inputs, list(outputs))
        inference.nodes = with_float_pixels(inference.nodes) if float_pixels else inference.nodes
        return graph, inference


with torch.random.fork_rng(devices=[]):  # On the meta device, it would import SymPy.
    _CONVOLUTION = nn.Conv2d(1, 1, 1, device="cpu")
_RESERVED = {
    *dir(_CONVOLUTION),
    *dir(layers.BatchNorm(1, 1)),
    *dir(ImportedNet),
    *ImportedNet.__annotations__,
    *Model.__annotations__,
    *("results", "literal_steps", "frozen", "axis", "fused", "planar_outputs", "held", "pad"),
    *("value", "is_depthwise", "kernel_shape", "made_with", "tensorflow_names", "p", "inplace"),
    *("in_features", "out_features"),
}


def zeros_for(variable: Node) -> np.ndarray:
    """Zeros of a variable's shape and type. They take no memory until they are written."""
    return np.zeros(variable.get("shape") or (), DTYPE_OF_NUMBER[variable.get("dtype", 1)])


def agree(a: Tensor, b: Tensor) -> bool:
    """Whether two results differ by no more than rounding."""
    return a.shape == b.shape and bool(
        (a.float() - b.float()).abs().max() <= 1e-4 * b.float().abs().max()
    )


def _channels_first(placeholder: Node) -> list[int] | None:
    shape = placeholder.get("shape")
    is_nhwc = shape and len(shape) == 4 and not has_planar_input(placeholder)
    return [shape[axis] for axis in NHWC_AXIS] if is_nhwc else shape


@contextmanager
def interpreting(path: Path) -> Iterator[None]:
    """Raises as one of our errors whatever a graph that makes no sense causes."""
    faults = (
        LookupError,
        ValueError,
        TypeError,
        AttributeError,
        RuntimeError,
        ArithmeticError,
        MemoryError,
    )
    try:
        with parsing(path):
            yield
    except TorchslimError:
        raise
    except faults as error:
        raise CheckpointError(
            f"{path} has a node whose inputs or attributes make no sense ({error!r:.200}). Is it "
            "damaged?"
        ) from error
