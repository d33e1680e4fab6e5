"""Activation functions, given by name or as callables."""

import copy
from collections.abc import Callable

from torch import Tensor, nn

from torchslim.errors import UsageError, suggestion

Activation = str | Callable[[Tensor], Tensor] | None

_BY_NAME: dict[str, Callable[[], nn.Module]] = {
    "relu": lambda: nn.ReLU(inplace=True),
    "relu6": lambda: nn.ReLU6(inplace=True),
    "hardswish": nn.Hardswish,
    "elu": nn.ELU,
    "selu": nn.SELU,
    "silu": nn.SiLU,
    "gelu": nn.GELU,
    "tanh": nn.Tanh,
    "sigmoid": nn.Sigmoid,
}


class Function(nn.Module):
    def __init__(self, function: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self.function = function

    def forward(self, x: Tensor) -> Tensor:
        return self.function(x)


def by_name(activation: Activation) -> Activation:
    """The name of one of PyTorch's own functions, which a file can hold; anything else as is."""
    name = getattr(activation, "__name__", None)
    is_torch = (getattr(activation, "__module__", None) or "").split(".")[0] == "torch"
    return name if is_torch and name in _BY_NAME else activation


def activation_module(activation: Activation) -> nn.Module | None:
    if activation is None:
        return None
    if isinstance(activation, nn.Module):
        return copy.deepcopy(activation)
    if callable(activation):
        return Function(activation)
    if activation not in _BY_NAME:
        raise UsageError(f"Unknown activation {activation!r}. {suggestion(activation, _BY_NAME)}")
    return _BY_NAME[activation]()
