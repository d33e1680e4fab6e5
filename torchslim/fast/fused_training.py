"""A net's training form on torchslim's own kernels. It shares the net's variables and modes.

Sibling 1x1 convolutions run as one, average pools follow them, and each batch norm is written
with its activation straight into its block's joined map.
"""

import importlib.util
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from torchslim.fast import cpu
from torchslim.fast.rewriting import BOUNDS, Pending, pool_then_pointwise, with_children
from torchslim.fast.siblings import with_siblings_joined
from torchslim.nets.containers import Branches, Chain, Container, Fork
from torchslim.nets.inception_resnet_v2 import ScaledResidual
from torchslim.nets.layers import Conv2d, Layer, Pool, convolve
from torchslim.nets.window import Window


def _convolve_on_a_gpu(
    x: Tensor, weight: Tensor, bias: Tensor | None, window: Window, groups: int
) -> Tensor:
    if groups == 1 and (spare := -x.shape[1] % 8):
        # cuDNN's tensor-core kernels want the input's channels in eights.
        x, weight = (F.pad(each, (0, 0, 0, 0, 0, spare)) for each in (x, weight))
    return convolve(x, weight, bias, window, groups)


class Kernels(NamedTuple):
    """The operations that the form is built on."""

    join: Callable[[Sequence[Pending]], Tensor]  # Finishes maps, side by side in one.
    pool: Callable[[Pool, Tensor], Tensor]
    convolve: Callable[..., Tensor] = convolve

    def apply(self, conv: Conv2d, x: Tensor) -> Tensor:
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
    from torchslim.fast import triton_norm, triton_pool

    return Kernels(triton_norm.normalise_and_join, triton_pool.pool, _convolve_on_a_gpu)


def fuse(layer: nn.Module, kernels: Kernels) -> "_Fused":
    """Rewrites a layer, or a chain of them. Batch norms must already be in their modes."""
    layer = with_siblings_joined(layer)
    if _is_unit(layer):
        return _Unit(kernels, layer, None)  # type: ignore[arg-type]
    if (pair := pool_then_pointwise(layer)) and _is_unit(pair[1]):
        return _Unit(kernels, pair[1], pair[0])
    if isinstance(layer, Pool):
        return _Plain(kernels, partial(kernels.pool, layer))
    if isinstance(layer, Branches):
        return _Siblings(kernels, list(layer))
    if isinstance(layer, ScaledResidual):
        return _Residual(kernels, layer)
    if type(layer) is Chain:
        return _Sequence(kernels, [fuse(each, kernels) for each in layer])
    if type(layer) is Fork:
        *stem, left, right = layer
        steps = [fuse(each, kernels) for each in stem]
        return _Sequence(kernels, [*steps, _Siblings(kernels, [left, right])])
    if isinstance(layer, Container):
        return _Plain(kernels, with_children(layer, partial(fuse, kernels=kernels)))
    if isinstance(layer, Conv2d):
        return _Plain(kernels, lambda x: layer.finish(kernels.apply(layer, x)))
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
        return conv if conv.kernel_size == conv.stride == (1, 1) and conv.groups == 1 else None

    def parts(self, x: Tensor, start: Tensor | None = None) -> list[Pending]:
        y = self.kernels.apply(self.conv, x) if start is None else start
        if self.pool:
            y = self.kernels.pool(self.pool, y)
        return [Pending(y, self.conv.BatchNorm, BOUNDS[type(self.conv.activation)])]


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
        self.project = fuse(project, kernels)
        self.unit, self.branches = unit, _Siblings(kernels, branches)

    def parts(self, x: Tensor, start: Tensor | None = None) -> list[Pending]:
        return [Pending(self.unit.add(x, self.project(self.branches(x))))]


def _is_unit(layer: nn.Module) -> bool:
    if not isinstance(layer, Conv2d) or layer.BatchNorm is None:
        return False
    return layer.BatchNorm.training and type(layer.activation) in BOUNDS
