"""What the inference and the training passes share."""

import copy
from collections.abc import Callable
from typing import TypeVar

from torch import nn

from torchslim.nets.containers import Chain
from torchslim.nets.layers import AvgPool, Conv2d

Module = TypeVar("Module", bound=nn.Module)


def with_children(module: Module, rewrite: Callable[[nn.Module], nn.Module]) -> Module:
    """A copy of the module itself, in which each child is rewritten."""
    twin = copy.copy(module)
    children = module._modules.items()
    twin._modules = {name: None if child is None else rewrite(child) for name, child in children}
    return twin


def pool_then_pointwise(layer: nn.Module) -> tuple[AvgPool, Conv2d] | None:
    """An average and a 1x1 convolution commute, and the convolution leaves fewer channels."""
    match list(layer) if type(layer) is Chain else None:
        case [AvgPool() as pool, Conv2d(kernel_size=(1, 1), stride=(1, 1)) as conv]:
            return pool, conv
    return None
