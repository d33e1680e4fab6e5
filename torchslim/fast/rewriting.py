"""What the inference and the training passes share."""

import copy
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from torchslim.errors import UsageError
from torchslim.nets.alterations import alteration_of
from torchslim.nets.containers import Chain
from torchslim.nets.layers import AvgPool, BatchNorm, Conv2d, convolve
from torchslim.nets.net import Net
from torchslim.nets.window import Window

Bounds = tuple[float, float]
UNBOUNDED: Bounds = -math.inf, math.inf
# The activations that only clamp, with their bounds.
BOUNDS: dict[type, Bounds] = {type(None): UNBOUNDED, nn.ReLU: (0.0, math.inf), nn.ReLU6: (0.0, 6.0)}


class Pending(NamedTuple):
    """A map, with the batch norm that it still needs, a map to add after that, and a clamp."""

    map: Tensor
    norm: BatchNorm | None = None
    bounds: Bounds = UNBOUNDED
    plus: Tensor | None = None

    def finished(self) -> Tensor:
        """The result, by PyTorch's operators."""
        y = self.map if self.norm is None else self.norm(self.map)
        y = y if self.plus is None else y + self.plus
        return y if self.bounds == UNBOUNDED else F.hardtanh(y, *self.bounds)


def finish_and_join(parts: Sequence[Pending]) -> Tensor:
    """What a device's own kernels give faster."""
    return torch.cat([part.finished() for part in parts], 1)


def convolve_and_clamp(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    window: Window,
    groups: int,
    plus: Tensor | None = None,
    bounds: Bounds = UNBOUNDED,
) -> Tensor:
    """Convolves, adds `plus` and clamps, by PyTorch's operators."""
    return Pending(convolve(x, weight, bias, window, groups), None, bounds, plus).finished()


def first_order(backward: Callable[..., Any]) -> Callable[..., Any]:
    """Makes a kernel's backward pass refuse `create_graph`, under which it would seem constant."""

    def checked(ctx: Any, grad: Tensor) -> Any:
        if torch.is_grad_enabled():
            raise UsageError("The fast kernels have no second derivatives. Pass --strict_slim.")
        return backward(ctx, grad)

    return checked


def ends_linearly(block: Iterable[nn.Module]) -> bool:
    """Whether a block's last convolution has no activation, so that a sum can be fused into it."""
    *_, last = block
    return isinstance(last, Conv2d) and last.activation is None


def through_clamp(grad: Tensor, y: Tensor, bounds: Bounds) -> Tensor:
    """The gradient of a clamp's input, from its output `y`."""
    return grad if bounds == UNBOUNDED else torch.ops.aten.hardtanh_backward(grad, y, *bounds)


def folded(conv: Conv2d, dtype: torch.dtype, scale: float = 1.0) -> tuple[Tensor, Tensor | None]:
    """The weight and bias that give `scale` times a convolution and its norm in eval mode.

    The factors are worked out in `dtype`. Gradients flow back to the layer's variables.
    """
    weight, bias, norm = conv.weight, conv.bias, conv.BatchNorm
    if norm is None:
        return (
            (weight, bias)
            if scale == 1
            else (weight * scale, bias if bias is None else bias * scale)
        )
    assert norm.running_mean is not None and norm.running_var is not None
    gain = (norm.running_var.to(dtype) + norm.eps).rsqrt()
    gain = gain if norm.weight is None else gain * norm.weight
    bias = norm.bias - (norm.running_mean if bias is None else norm.running_mean - bias) * gain
    if scale != 1:
        gain, bias = gain * scale, bias * scale
    return weight * gain.to(weight.dtype).view(-1, 1, 1, 1), bias.to(weight.dtype)


def why_not_rewritable(net: Net) -> str | None:
    """What a user has changed that a fast form would bypass, in words. None if nothing."""
    if net.features_only:
        return "it returns several maps"
    return alteration_of(net)


def with_children[Module: nn.Module](
    module: Module, rewrite: Callable[[nn.Module], nn.Module]
) -> Module:
    """A copy of the module itself, in which each child is rewritten."""
    twin = copy.copy(module)
    children = module._modules.items()
    twin._modules = {name: None if child is None else rewrite(child) for name, child in children}
    return twin


def pool_then_pointwise(layer: nn.Module) -> tuple[AvgPool, Conv2d] | None:
    """Finds an average before a 1x1 convolution. Swapping them leaves less to pool."""
    match list(layer) if type(layer) is Chain else None:
        case [AvgPool() as pool, Conv2d(kernel_size=(1, 1), stride=(1, 1)) as conv]:
            return pool, conv
    return None


def new_map(like: Tensor, channels: int, height: int, width: int) -> Tensor:
    """An empty channels-last map for as many images as `like` has."""
    return like.new_empty(len(like), height, width, channels).permute(0, 3, 1, 2)


def numbered(layers: Iterable[Any]) -> list[tuple[str, Any]]:
    """Names for a container's layers, where they are no scopes."""
    return [(str(number), layer) for number, layer in enumerate(layers)]
