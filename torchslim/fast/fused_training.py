"""A net's training form on torchslim's own kernels. It shares the net's variables and modes.

Sibling 1x1 convolutions run as one, average pools follow them, and each batch norm is written
with its activation straight into its block's joined map. A shortcut is added in the same pass. A
batch norm whose statistics are frozen is folded into its convolution.
"""

import importlib.util
import operator
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from torchslim.fast import cpu
from torchslim.fast.rewriting import (
    BOUNDS,
    UNBOUNDED,
    Bounds,
    Pending,
    convolve_and_clamp,
    ends_linearly,
    finish_and_join,
    folded,
    pool_then_pointwise,
    with_children,
)
from torchslim.fast.siblings import with_siblings_joined
from torchslim.nets.containers import Branches, Chain, Container, Fork
from torchslim.nets.inception_resnet_v2 import ScaledResidual
from torchslim.nets.layers import Conv2d, Layer, Pool
from torchslim.nets.mobilenet_parts import Skip
from torchslim.nets.resnet import Bottleneck
from torchslim.nets.window import Window


class Kernels(NamedTuple):
    """The operations that the form is built on. The defaults show what each must give."""

    join: Callable[[Sequence[Pending]], Tensor] = finish_and_join
    pool: Callable[[Pool, Tensor], Tensor] = operator.call
    convolve: Callable[..., Tensor] = convolve_and_clamp

    def apply(
        self, conv: Conv2d, x: Tensor, bounds: Bounds, plus: Tensor | None = None, scale: float = 1
    ) -> Pending:
        """A layer times `scale`, with a sum and a clamp in place of its activation."""
        if _normalises(conv):
            assert scale == 1
            return Pending(self.bare(conv, x), conv.BatchNorm, bounds, plus)
        weight, bias = folded(conv, conv.weight.dtype, scale)
        return Pending(self.convolve(x, weight, bias, conv.window, conv.groups, plus, bounds))

    def bare(self, conv: Conv2d, x: Tensor) -> Tensor:
        """A layer's convolution and bias, without its norm and activation."""
        return self.convolve(x, conv.weight, conv.bias, conv.window, conv.groups)


def cpu_kernels() -> Kernels | None:
    """The kernels in Numba, if they run on this processor."""
    if not cpu.is_available():
        return None
    from torchslim.fast.cpu import autograd, norm

    return Kernels(norm.normalise_and_join, autograd.pool, autograd.convolve)


def triton_kernels() -> Kernels | None:
    """The kernels in Triton, if that is installed."""
    if importlib.util.find_spec("triton") is None:
        return None
    from torchslim.fast import triton_bias, triton_norm, triton_pool

    return Kernels(triton_norm.normalise_and_join, triton_pool.pool, triton_bias.convolve)


def fuse(layer: nn.Module, kernels: Kernels) -> "_Fused":
    """Rewrites a layer, or a chain of them. Batch norms must already be in their modes."""
    layer = with_siblings_joined(layer)
    if isinstance(layer, Conv2d) and type(layer.activation) in BOUNDS:
        return _Unit(kernels, layer, None)
    pair = pool_then_pointwise(layer)
    if pair and _normalises(pair[1]) and type(pair[1].activation) in BOUNDS:
        return _Unit(kernels, pair[1], pair[0])
    if isinstance(layer, Pool):
        return _Plain(kernels, partial(kernels.pool, layer))
    if isinstance(layer, Branches):
        return _Siblings(kernels, list(layer))
    if isinstance(layer, ScaledResidual) and ends_linearly(layer.parts()):
        return _Residual(kernels, layer)
    if type(layer) is Bottleneck and ends_linearly(layer):
        return _Bottleneck(kernels, layer)
    if type(layer) is Skip and ends_linearly(layer):
        return _Skip(kernels, layer)
    if type(layer) is Chain:
        return _Sequence(kernels, [fuse(each, kernels) for each in layer])
    if type(layer) is Fork:
        *stem, left, right = layer
        steps = [fuse(each, kernels) for each in stem]
        return _Sequence(kernels, [*steps, _Siblings(kernels, [left, right])])
    if isinstance(layer, Container):
        return _Plain(kernels, with_children(layer, partial(fuse, kernels=kernels)))
    if isinstance(layer, Conv2d):
        return _Plain(kernels, lambda x: layer.finish(kernels.bare(layer, x)))
    return _Plain(kernels, layer)


class _Fused(Layer):
    """A layer whose last batch norms can be left to whoever joins its output with others'."""

    def __init__(self, kernels: Kernels) -> None:
        super().__init__()
        self.kernels = kernels

    @property
    def pointwise_start(self) -> Conv2d | None:
        """Its first layer, if that is a 1x1 convolution that siblings can share."""
        return None

    def parts(self, x: Tensor, start: Tensor | None = None) -> list[Pending]:
        """Its unfinished output. `start` is the result of `pointwise_start`, if that has run."""
        raise NotImplementedError

    def forward(self, x: Tensor) -> Tensor:
        return self.finish(self.parts(x))

    def finish(self, parts: list[Pending]) -> Tensor:
        is_done = len(parts) == 1 and parts[0].norm is None
        return parts[0].map if is_done else self.kernels.join(parts)


class _Plain(_Fused):
    def __init__(self, kernels: Kernels, run: Callable[[Tensor], Tensor]) -> None:
        super().__init__(kernels)
        self.run = run

    def parts(self, x: Tensor, start: Tensor | None = None) -> list[Pending]:
        return [Pending(self.run(x))]


class _Unit(_Fused):
    """A convolution, perhaps an average pool that stood before it, a batch norm and a clamp."""

    def __init__(self, kernels: Kernels, conv: Conv2d, pool: Pool | None) -> None:
        super().__init__(kernels)
        self.conv, self.pool = conv, pool

    @property
    def pointwise_start(self) -> Conv2d | None:
        conv = self.conv
        is_pointwise = conv.kernel_size == conv.stride == (1, 1) and conv.groups == 1
        return conv if is_pointwise and _normalises(conv) else None

    def parts(self, x: Tensor, start: Tensor | None = None) -> list[Pending]:
        conv, bounds = self.conv, BOUNDS[type(self.conv.activation)]
        if start is None:
            part = self.kernels.apply(conv, x, bounds)
        else:
            part = Pending(start, conv.BatchNorm, bounds)
        return [part._replace(map=self.kernels.pool(self.pool, part.map)) if self.pool else part]


class _Sequence(_Fused):
    def __init__(self, kernels: Kernels, steps: Sequence[_Fused]) -> None:
        super().__init__(kernels)
        self.steps = list(steps)

    @property
    def pointwise_start(self) -> Conv2d | None:
        return self.steps[0].pointwise_start if self.steps else None

    def parts(self, x: Tensor, start: Tensor | None = None) -> list[Pending]:
        parts = [Pending(x)]
        for step in self.steps:
            parts, start = step.parts(self.finish(parts), start), None
        return parts


class _Siblings(_Fused):
    def __init__(self, kernels: Kernels, branches: Sequence[nn.Module]) -> None:
        super().__init__(kernels)
        self.branches = [fuse(branch, kernels) for branch in branches]
        starts = {n: conv for n, each in enumerate(self.branches) if (conv := each.pointwise_start)}
        self.shared = starts if len(starts) > 1 else {}

    def parts(self, x: Tensor, start: Tensor | None = None) -> list[Pending]:
        starts = {}
        if convs := self.shared.values():
            weight = torch.cat([conv.weight for conv in convs])
            merged = self.kernels.convolve(x, weight, None, Window((1, 1)), 1)
            widths = [conv.out_channels for conv in convs]
            starts = dict(zip(self.shared, merged.split(widths, 1), strict=True))
        return [
            part for n, each in enumerate(self.branches) for part in each.parts(x, starts.get(n))
        ]


class _Residual(_Fused):
    def __init__(self, kernels: Kernels, unit: ScaledResidual) -> None:
        super().__init__(kernels)
        *branches, project = unit.parts()
        assert isinstance(project, Conv2d)
        self.unit, self.branches, self.project = unit, _Siblings(kernels, branches), project

    def parts(self, x: Tensor, start: Tensor | None = None) -> list[Pending]:
        inner, bounds = self.branches(x), BOUNDS.get(type(self.unit.activation))
        if bounds is None:
            return [Pending(self.unit.add(x, self.kernels.bare(self.project, inner)))]
        return [self.kernels.apply(self.project, inner, bounds, x, self.unit.scale)]


class _Bottleneck(_Fused):
    def __init__(self, kernels: Kernels, unit: Bottleneck) -> None:
        super().__init__(kernels)
        *preact, shortcut, conv1, conv2, last = unit
        self.preact: Any = preact[0] if preact else None
        self.last: Any = last
        self.shortcut, self.projects = fuse(shortcut, kernels), unit.projects
        self.path = _Sequence(kernels, [fuse(conv1, kernels), fuse(conv2, kernels)])

    def parts(self, x: Tensor, start: Tensor | None = None) -> list[Pending]:
        inner, bounds = x, BOUNDS[nn.ReLU]
        if self.preact:
            part, bounds = Pending(x, self.preact, bounds), UNBOUNDED
            inner = self.kernels.join([part]) if self.preact.training else part.finished()
        shortcut = self.shortcut(inner if self.projects else x)
        return [self.kernels.apply(self.last, self.path(inner), bounds, shortcut)]


class _Skip(_Fused):
    def __init__(self, kernels: Kernels, unit: Skip) -> None:
        super().__init__(kernels)
        *layers, last = unit
        self.last: Any = last
        self.path = _Sequence(kernels, [fuse(each, kernels) for each in layers])

    def parts(self, x: Tensor, start: Tensor | None = None) -> list[Pending]:
        return [self.kernels.apply(self.last, self.path(x), UNBOUNDED, x)]


def _normalises(conv: Conv2d) -> bool:
    """Whether it has a batch norm that uses the batch's statistics."""
    return conv.BatchNorm is not None and conv.BatchNorm.training
