"""`optimize`: the same function as a net in eval mode, with less arithmetic and memory traffic."""

import copy
from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from torchslim.errors import UsageError
from torchslim.fast import cpu
from torchslim.fast.fused import FusedConv, FusedPool, FusedSeparable, is_pointwise
from torchslim.fast.imported import optimized_graph
from torchslim.fast.rewriting import (
    ends_linearly,
    new_map,
    numbered,
    pool_then_pointwise,
    why_not_rewritable,
    with_children,
)
from torchslim.fast.siblings import with_siblings_joined
from torchslim.fast.streams import in_streams
from torchslim.graphs.net import ImportedNet
from torchslim.nets.chunking import Chunking, channels_last
from torchslim.nets.containers import Branches, Chain, Container, Fork, joined_shape
from torchslim.nets.inception_resnet_v2 import ScaledResidual
from torchslim.nets.layers import AvgPool, Conv2d, Dropout, Layer, MaxPool, Pool
from torchslim.nets.mobilenet_parts import Skip
from torchslim.nets.net import Net, check_batch, check_fit
from torchslim.nets.resnet import Bottleneck
from torchslim.nets.window import Shape

_ALIKE = {nn.ReLU}, {nn.ReLU6}  # Activations with no settings, which siblings can share.


def optimize(model: nn.Module) -> nn.Module:
    """Makes a module for inference that gives `model.eval()`'s outputs, faster.

    It holds its own copy of the weights, on the same device, and has no gradients, end points or
    auxiliary head. On a CPU, its first calls after an install pause to compile kernels.

    Args:
        model: A net from `torchslim.load` or `torchslim.create_model`.
    """
    if isinstance(model, ImportedNet):
        return optimized_graph(model)
    if not isinstance(model, Net):
        raise UsageError("optimize takes a net from torchslim.load or torchslim.create_model.")
    if reason := why_not_rewritable(model):
        raise UsageError(f"optimize would change this net's answers, since {reason}.")
    return Optimized(model)


class Optimized(nn.Module):
    """What `optimize` returns. It keeps the net's `transform` and `labels`."""

    def __init__(self, net: Net) -> None:
        super().__init__()
        self.stages = Stages([getattr(net, name) for name in net.stage_names])
        self.name, self.in_channels, self.num_classes = net.name, net.in_channels, net.num_classes
        self.image_size, self.transform = net.image_size, net.transform
        self.labels, self.label_ids = net.labels, net.label_ids
        self.task = net.task
        self.eval()

    def forward(self, images: Tensor) -> Tensor:
        """What the net gives for a float NCHW batch."""
        check_batch(self, images)
        try:
            outputs = self.stages(images)
        except RuntimeError:
            check_fit(self, self.stages, Shape(*images.shape[1:]))
            raise
        if images.is_cpu and outputs.dtype == torch.float32 and torch.is_autocast_enabled("cpu"):
            return outputs.to(torch.get_autocast_dtype("cpu"))  # The kernels write only float32.
        return outputs


class Stages(Chain):
    """Layers in inference form. On the CPU, large maps go through a few images at a time."""

    def __init__(self, layers: Sequence[Layer]) -> None:
        super().__init__(_in_turn(layers))
        self._chunking, owns_its_maps = Chunking(), False
        for layer in self.modules():  # After the first convolution, no map is the caller's.
            if isinstance(layer, _FusedResidual | _FusedBottleneck | _FusedSkip):
                layer.last.adds_in_place = owns_its_maps
            owns_its_maps |= isinstance(layer, FusedConv)
        self.eval()

    @torch.no_grad()
    def forward(self, x: Tensor) -> Tensor:
        if isinstance(x, tuple):  # The pair that one of NASNet's cells passes to the next.
            return super().forward(x)
        if (
            x.device.type != "cpu"
            or x.ndim != 4
            or torch.compiler.is_compiling()
            or not self._modules
        ):
            return super().forward(channels_last(x))
        run = partial(self._chunking.run, list(self))
        return in_streams(run, x) if cpu.serves(x) else run(x)


def rewrite(layer: nn.Module) -> nn.Module:
    layer = with_siblings_joined(layer)
    if isinstance(layer, Conv2d):
        return FusedConv.of(layer)
    if isinstance(layer, Dropout):
        return Chain([])
    if isinstance(layer, ScaledResidual) and ends_linearly(layer.parts()):
        return _FusedResidual(layer)
    if type(layer) is Bottleneck and ends_linearly(layer):
        return _FusedBottleneck(layer)
    if type(layer) is Skip and ends_linearly(layer):
        return _FusedSkip(_in_turn(layer))
    if type(layer) in (MaxPool, AvgPool):
        return FusedPool(layer)  # type: ignore[arg-type]
    if isinstance(layer, Branches):
        return _MergedBranches(list(layer))
    if type(layer) is Fork:
        *stem, left, right = layer
        return Chain(numbered([*map(rewrite, stem), _MergedBranches([left, right])]))
    if pair := pool_then_pointwise(layer):
        return _pool_after(*pair)
    if type(layer) is Chain:
        return Chain(_in_turn(layer))
    return with_children(layer, rewrite) if isinstance(layer, Container) else copy.deepcopy(layer)


def _in_turn(layers: Iterable[nn.Module]) -> list[tuple[str, Any]]:
    """Rewrites layers of which each feeds only the next."""
    return numbered(FusedSeparable.among([*map(rewrite, layers)]))


def _pool_after(pool: Pool, conv: Conv2d) -> Layer:
    fused = FusedConv.of(conv)
    activation, fused.activation = fused.activation, None
    return Chain([("conv", fused), ("pool", FusedPool(pool, activation))])


class _MergedBranches(Layer):
    """The 1x1 convolutions that start branches become one, which reads the input once."""

    def __init__(self, branches: Sequence[Layer]) -> None:
        super().__init__()
        rests: list[Any] = [rewrite(branch) for branch in branches]
        firsts: list[Any] = [next(iter(r)) if isinstance(r, Container) else None for r in rests]
        merged = {
            n: first for n, first in enumerate(firsts) if is_pointwise(first) and first.activation
        }
        if {type(first.activation) for first in merged.values()} not in _ALIKE:
            merged = {}
        self.shared = FusedConv.side_by_side([*merged.values()]) if merged else None
        self.widths = [len(first.weight) if n in merged else 0 for n, first in enumerate(firsts)]
        for n in merged:
            del rests[n]._modules[next(iter(rests[n]._modules))]
        self.rests = nn.ModuleList(rests)
        # An input's size, and the branches' shapes for it.
        self._latest: tuple[Any, list[Shape]] = None, []

    def forward(self, x: Tensor, out: Tensor | None = None) -> Tensor:
        shared = self.shared(x).split_with_sizes(self.widths, 1) if self.shared else ()
        starts = [shared[n] if width else x for n, width in enumerate(self.widths)]
        if not cpu.serves(x):
            return torch.cat(
                [rest(start) for rest, start in zip(self.rests, starts, strict=True)], 1
            )
        size, shapes = self._latest
        if size != x.shape[1:]:
            size, shapes = self._latest = x.shape[1:], self._shapes(Shape(*x.shape[1:]))
        joined = new_map(x, *joined_shape(shapes)) if out is None else out
        places = joined.split_with_sizes([shape.channels for shape in shapes], 1)
        for rest, start, place in zip(self.rests, starts, places, strict=True):
            _run_into(rest, start, place)
        return joined

    def output_shape(self, shape: Shape) -> Shape:
        return joined_shape(self._shapes(shape))

    def _shapes(self, shape: Shape) -> list[Shape]:
        starts = [shape._replace(channels=width) if width else shape for width in self.widths]
        return [r.output_shape(s) for r, s in zip(self.rests, starts, strict=True)]  # type: ignore[operator]


def _run_into(layer: Any, x: Tensor, out: Tensor) -> None:
    """Runs a branch so that its last layer writes straight into the joined map, if it can."""
    while type(layer) is Chain and layer._modules:
        *first, layer = layer
        for each in first:
            x = each(x)
    y = (
        layer(x, out=out)
        if isinstance(layer, FusedConv | FusedPool | _MergedBranches)
        else layer(x)
    )
    if y is not out:
        out.copy_(y)


class _FusedResidual(Layer):
    def __init__(self, unit: ScaledResidual) -> None:
        super().__init__()
        *branches, project = unit.parts()
        assert isinstance(project, Conv2d)
        self.branches, self.last = _MergedBranches(branches), FusedConv.of(project, unit.scale)
        self.last.activation = copy.deepcopy(unit.activation)

    def forward(self, x: Tensor) -> Tensor:
        return self.last(self.branches(x), plus=x)


class _FusedBottleneck(Layer):
    """The last convolution adds the shortcut, and applies v1's ReLU."""

    def __init__(self, unit: Bottleneck) -> None:
        super().__init__()
        *preact, self.shortcut, conv1, conv2, self.last = map(rewrite, unit)
        self.preact, self.projects = nn.Sequential(*preact) if preact else None, unit.projects
        self.path = Chain([("conv1", conv1), ("conv2", conv2)])  # type: ignore[list-item]
        self.last.activation = None if preact else nn.ReLU(inplace=True)  # type: ignore[assignment]

    def forward(self, x: Tensor) -> Tensor:
        inner = self.preact(x) if self.preact else x
        return self.last(self.path(inner), plus=self.shortcut(inner if self.projects else x))

    def output_shape(self, shape: Shape) -> Shape:
        return self.last.output_shape(self.path.output_shape(shape))  # type: ignore[operator]


class _FusedSkip(Chain):
    """The last convolution, which has no activation, adds the input."""

    @property
    def last(self) -> Any:
        return list(self)[-1]

    def forward(self, x: Tensor) -> Tensor:
        *layers, last = self
        inner = x
        for layer in layers:
            inner = layer(inner)
        return last(inner, plus=x)
