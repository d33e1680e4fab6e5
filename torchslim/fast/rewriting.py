"""What the inference and the training passes share."""

import copy
import math
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, TypeVar

from torch import Tensor, nn

from torchslim.nets.alterations import alteration_of
from torchslim.nets.containers import Chain
from torchslim.nets.layers import AvgPool, BatchNorm, Conv2d
from torchslim.nets.net import Net

Module = TypeVar("Module", bound=nn.Module)


Bounds = tuple[float, float]
UNBOUNDED: Bounds = -math.inf, math.inf
# The activations that only clamp, with their bounds.
BOUNDS: dict[type, Bounds] = {type(None): UNBOUNDED, nn.ReLU: (0.0, math.inf), nn.ReLU6: (0.0, 6.0)}


class Pending(NamedTuple):
    """A map, and the batch norm and the clamp that it still needs."""

    map: Tensor
    norm: BatchNorm | None = None
    bounds: Bounds = UNBOUNDED


def why_not_rewritable(net: Net) -> str | None:
    """What a user has changed that a fast form would bypass, in words. None if nothing."""
    if net.features_only:
        return "it returns several maps"
    return alteration_of(net)


def with_children(module: Module, rewrite: Callable[[nn.Module], nn.Module]) -> Module:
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
