"""Layers for inference: batch norm folded in, activation fused, kernel laid out once."""

import copy
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from torchslim.fast import cpu
from torchslim.fast.rewriting import BOUNDS, UNBOUNDED, folded, numbered
from torchslim.nets.containers import Chain
from torchslim.nets.layers import Conv2d, Layer, MaxPool, Pool, convolve
from torchslim.nets.window import Shape, Window

_ROWS = 3  # Of a batch, for each thread.


class KernelLayer(Layer):
    """A layer that one of the CPU's operators runs where it can, and PyTorch's elsewhere."""

    _operator: Any = None  # Made on first use, since the passes still change the layer.

    def operator_for(self, x: Tensor) -> Any:
        if not cpu.serves(x):
            return None
        if self._operator is None:
            from torchslim.fast.cpu import operators

            self._operator = self.make_operator(operators) or False
        return self._operator

    def make_operator(self, operators: Any) -> Any:
        """Its operator from that module, or None if there is none for it."""
        raise NotImplementedError

    def __getstate__(self) -> dict[str, Any]:  # An operator holds addresses.
        return {**super().__getstate__(), "_operator": None}

    def _apply(self, *arguments: Any, **keywords: Any) -> Any:
        self._operator = None
        return super()._apply(*arguments, **keywords)

    def _load_from_state_dict(self, *arguments: Any) -> None:
        self._operator = None
        super()._load_from_state_dict(*arguments)


class FusedConv(KernelLayer):
    weight: Tensor
    bias: Tensor
    adds_in_place = False  # Whether it may write its result over the map that it adds.

    def __init__(
        self,
        weight: Tensor,
        bias: Tensor,
        window: Window,
        groups: int,
        activation: nn.Module | None,
    ) -> None:
        super().__init__()
        self.register_buffer("weight", weight)
        self.register_buffer("bias", bias)
        self.window, self.groups, self.activation = window, groups, copy.deepcopy(activation)

    @classmethod
    def of(cls, conv: Conv2d, scale: float = 1.0) -> "FusedConv":
        wide = torch.float32 if conv.weight.is_mps else torch.float64  # Apple's GPUs have no more.
        with torch.no_grad():
            weight, bias = folded(conv, wide, scale)
        bias = weight.new_zeros(len(weight)) if bias is None else bias.detach().clone()
        weight = weight.detach().clone() if weight is conv.weight else weight
        return cls(weight, bias, conv.window, conv.groups, conv.activation)

    @classmethod
    def side_by_side(cls, convs: Sequence["FusedConv"]) -> "FusedConv":
        weight, bias = (torch.cat([getattr(c, name) for c in convs]) for name in ("weight", "bias"))
        return cls(weight, bias, convs[0].window, 1, convs[0].activation)

    def forward(self, x: Tensor, plus: Tensor | None = None, out: Tensor | None = None) -> Tensor:
        """Convolves, adds `plus` if it is given, and activates. The result may go into `out`."""
        operator = self.operator_for(x)
        if not operator or (plus is not None and (self.groups > 1 or not cpu.serves(plus))):
            y = convolve(x, self.weight, self.bias, self.window, self.groups)
            return self._activated(y if plus is None else y + plus)
        in_place = (
            self.adds_in_place
            and plus is not None
            and plus.is_contiguous(memory_format=torch.channels_last)
        )
        y = operator(x, plus, plus if in_place else out)
        return y if self.only_clamps else self._activated(y)

    @property
    def only_clamps(self) -> bool:
        return type(self.activation) in BOUNDS

    def make_operator(self, operators: Any) -> Any:
        if operators.can_convolve(self.weight, self.bias, self.window, self.groups):
            bounds = BOUNDS.get(type(self.activation), UNBOUNDED)
            return operators.Convolution(self.weight, self.bias, self.window, self.groups, bounds)

    def _activated(self, y: Tensor) -> Tensor:
        return y if self.activation is None else self.activation(y)

    def output_shape(self, shape: Shape) -> Shape:
        return self.window.output_shape(shape, len(self.weight))


class FusedPool(KernelLayer):
    """A pool, with the activation that follows it if there is one."""

    def __init__(self, pool: Pool, activation: nn.Module | None = None) -> None:
        super().__init__()
        self.pool, self.activation = copy.deepcopy(pool), activation

    def forward(self, x: Tensor, out: Tensor | None = None) -> Tensor:
        if operator := self.operator_for(x):
            return operator(x, out=out)
        return self.activation(self.pool(x)) if self.activation else self.pool(x)

    def make_operator(self, operators: Any) -> Any:
        window, bounds = self.pool.window, BOUNDS.get(type(self.activation))
        if bounds and math.prod(window.kernel) <= operators.MOST_TAPS:
            return operators.Pool(window, type(self.pool) is MaxPool, bounds)

    def output_shape(self, shape: Shape) -> Shape:
        return self.pool.output_shape(shape)


class FusedSeparable(KernelLayer, Chain):
    """A depthwise convolution with the 1x1 one after it, and the dense one before it if any."""

    @classmethod
    def among(cls, layers: Sequence[nn.Module]) -> list[nn.Module]:
        """The layers, with each such run of them as one."""

        def is_conv(layer: object, is_dense: bool) -> bool:
            return (
                isinstance(layer, FusedConv)
                and layer.only_clamps
                and (layer.groups == 1) == is_dense
            )

        joined: list[nn.Module] = []
        for layer in layers:
            if (
                joined
                and is_conv(joined[-1], False)
                and is_conv(layer, True)
                and is_pointwise(layer)
            ):
                start = -2 if len(joined) > 1 and is_conv(joined[-2], True) else -1
                joined[start:] = [cls(numbered([*joined[start:], layer]))]
            else:
                joined.append(layer)
        return joined

    def forward(self, x: Tensor, plus: Tensor | None = None) -> Tensor:
        # Threads share out the rows, and each must make those at its edges again.
        operator = self.operator_for(x)
        has_rows = operator and len(x) * x.shape[2] >= _ROWS * torch.get_num_threads()
        if has_rows and (plus is None or plus.dtype == x.dtype):
            return operator(x, plus)
        *convs, last = self
        for conv in convs:
            x = conv(x)
        return last(x, plus)

    def make_operator(self, operators: Any) -> Any:
        convs = [conv.make_operator(operators) for conv in self]  # type: ignore[operator]
        return operators.Separable(convs) if all(convs) else None


def is_pointwise(layer: object) -> bool:
    return (
        isinstance(layer, FusedConv) and layer.window.kernel == (1, 1) and layer.window.stride == 1
    )
