"""A convolution for inference: batch norm folded in, activation fused, kernel laid out once."""

import copy
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from torchslim.fast import winograd
from torchslim.nets.layers import Conv2d, Layer, convolve, padded_evenly
from torchslim.nets.window import Shape, Window

_ONEDNN_ACTIVATIONS: dict[type, tuple[str, list[float]]] = {
    type(None): ("none", []),
    nn.ReLU: ("relu", []),
    nn.ReLU6: ("hardtanh", [0.0, 6.0]),
    nn.Hardswish: ("hardswish", []),
}


class FusedConv(Layer):
    weight: Tensor
    bias: Tensor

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
        self.suits_winograd = winograd.suits(window, weight, groups)
        self._prepared: dict[str, Tensor] = {}  # The kernel in each form that has been needed.

    @classmethod
    def of(cls, conv: Conv2d, scale: float = 1.0) -> "FusedConv":
        weight, norm = conv.weight.detach(), conv.BatchNorm
        gain = weight.new_ones(len(weight), dtype=torch.float64)
        bias = gain * 0 if conv.bias is None else conv.bias.detach().double()
        if norm is not None:
            assert norm.running_mean is not None and norm.running_var is not None
            gamma = gain if norm.weight is None else norm.weight.detach()
            gain = gamma / (norm.running_var.double() + norm.eps).sqrt()
            bias = (bias - norm.running_mean) * gain + norm.bias.detach()
        gain, bias = (gain * scale).to(weight.dtype), (bias * scale).to(weight.dtype)
        return cls(weight * gain.view(-1, 1, 1, 1), bias, conv.window, conv.groups, conv.activation)

    @classmethod
    def side_by_side(cls, convs: Sequence["FusedConv"]) -> "FusedConv":
        weight, bias = (torch.cat([getattr(c, name) for c in convs]) for name in ("weight", "bias"))
        return cls(weight, bias, convs[0].window, 1, convs[0].activation)

    def forward(self, x: Tensor, plus: Tensor | None = None) -> Tensor:
        """Convolves, adds `plus` if it is given, and activates."""
        kernel, kind = self.window.kernel, type(self.activation)
        pads = self.window.pads(0, x.shape[2])[0], self.window.pads(1, x.shape[3])[0]
        on_cpu = winograd.is_plain_cpu(x) and x.dtype == self.weight.dtype
        if on_cpu and plus is None and self.suits_winograd and winograd.pays(x, kernel, pads):
            if "winograd" not in self._prepared:
                self._prepared["winograd"] = winograd.transform_kernel(self.weight)
            y = winograd.convolve(
                x, self._prepared["winograd"], self.bias, kernel, pads, kind is nn.ReLU
            )
            return y if kind is nn.ReLU else self._activated(y)
        covers = x.shape[2:] == kernel and pads == (0, 0)
        if (
            on_cpu
            and not covers
            and kind in _ONEDNN_ACTIVATIONS
            and torch.backends.mkldnn.is_available()
        ):
            return self._by_onednn(x, plus)
        y = convolve(x, self.weight, self.bias, self.window, self.groups)
        return self._activated(y if plus is None else y + plus)

    def _by_onednn(self, x: Tensor, plus: Tensor | None) -> Tensor:
        """The operators that `torch.compile` uses for frozen weights on the CPU."""
        x, pads = padded_evenly(x.contiguous(memory_format=torch.channels_last), self.window)
        geometry = pads, [self.window.stride] * 2, [self.window.rate] * 2, self.groups
        if "onednn" not in self._prepared:
            reorder = torch.ops.mkldnn._reorder_convolution_weight
            self._prepared["onednn"] = reorder(self.weight, *geometry, x.shape)
        operands = self._prepared["onednn"], self.bias, *geometry
        name, limits = _ONEDNN_ACTIVATIONS[type(self.activation)]
        if plus is None:
            return torch.ops.mkldnn._convolution_pointwise(x, *operands, name, limits, "")
        fused = name if name == "relu" else None
        y = torch.ops.mkldnn._convolution_pointwise.binary(
            x, plus, *operands, "add", 1.0, fused, [], ""
        )
        return y if fused else self._activated(y)

    def _activated(self, y: Tensor) -> Tensor:
        return y if self.activation is None else self.activation(y)

    def output_shape(self, shape: Shape) -> Shape:
        return self.window.output_shape(shape, len(self.weight))

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_prepared": {}}  # oneDNN's tensors do not pickle.

    def _load_from_state_dict(self, *arguments: Any) -> None:
        self._prepared.clear()
        super()._load_from_state_dict(*arguments)
