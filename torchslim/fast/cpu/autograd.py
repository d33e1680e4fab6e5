"""Convolutions and pools with gradients, for training."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.nn.grad import conv2d_input

from torchslim.fast.cpu import channelwise, direct, serves, winograd
from torchslim.fast.cpu.geometry import MOST_TAPS, Geometry
from torchslim.fast.cpu.launch import Layout, as_pixels, layout_of
from torchslim.fast.cpu.operators import Convolution, Pool, can_convolve, is_thin, padded
from torchslim.fast.rewriting import (
    UNBOUNDED,
    Bounds,
    convolve_and_clamp,
    first_order,
    through_clamp,
)
from torchslim.nets import layers
from torchslim.nets.window import VALID, Window


def convolve(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    window: Window,
    groups: int,
    plus: Tensor | None = None,
    bounds: Bounds = UNBOUNDED,
) -> Tensor:
    """Gives what `convolve_and_clamp` does."""
    is_dense_layer = x.shape[2:] == window.kernel  # Packing its weight would take longer than it.
    is_known = can_convolve(weight, bias, window, groups) and (
        plus is None or (groups == 1 and serves(plus))
    )
    if is_dense_layer or not (serves(x) and is_known):
        return convolve_and_clamp(x, weight, bias, window, groups, plus, bounds)
    if is_thin(weight, window, groups):
        x, window = padded(x, window), replace(window, padding=VALID)
    return _Convolve.apply(x, weight, bias, plus, window, groups, bounds)


class _Forward(Convolution):
    training = True


class _Backward(_Forward):
    """The gradient of the input of a convolution with stride 1, which is a convolution too."""

    flipped = True

    def __init__(self, weight: Tensor, window: Window, g: Geometry, size: torch.Size) -> None:
        super().__init__(weight.transpose(0, 1), None, window, 1)
        top, left = window.span(0) - 1 - g.top, window.span(1) - 1 - g.left
        self._geometry = g._replace(top=top, left=left, height=size[0], width=size[1])

    def geometry(self, x: Layout) -> Geometry:
        return self._geometry


class _Convolve(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        plus: Tensor | None,
        window: Window,
        groups: int,
        bounds: Bounds,
    ) -> Tensor:
        x = as_pixels(x) if groups == 1 else x.contiguous(memory_format=torch.channels_last)
        operator = _Forward(weight, bias, window, groups, bounds)
        y = operator(x, plus)
        ctx.save_for_backward(x, weight, None if bounds == UNBOUNDED else y)
        ctx.window, ctx.groups, ctx.bounds = window, groups, bounds
        ctx.geometry = operator.geometry(layout_of(x))
        return y

    @staticmethod
    @first_order
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight, y), g = ctx.saved_tensors, ctx.geometry
        grad = as_pixels(through_clamp(grad, y, ctx.bounds))
        of_x = of_weight = None
        of_bias = grad.sum((0, 2, 3)) if ctx.needs_input_grad[2] else None
        others = of_bias, grad if ctx.needs_input_grad[3] else None, None, None, None
        if ctx.groups > 1:
            taps = channelwise.packed(weight)
            of_x, of_taps = channelwise.gradients(channelwise.DEPTHWISE, taps, x, x, grad, g)
            assert of_taps is not None
            return of_x, of_taps.T.reshape(weight.shape), *others
        if ctx.needs_input_grad[1]:
            gains = winograd.pays(layout_of(x), len(weight), g, training=True)
            of_weight = (winograd if gains else direct).gradient_of_weight(x, grad, g)
        if ctx.needs_input_grad[0] and g.stride == 1:
            of_x = _Backward(weight, ctx.window, g, x.shape[2:])(grad)
        elif ctx.needs_input_grad[0]:
            of_x = _strided_gradient(x, weight, grad, ctx.window)
        return of_x, of_weight, *others


def _strided_gradient(x: Tensor, weight: Tensor, grad: Tensor, window: Window) -> Tensor:
    """PyTorch's, for an input with SAME's odd pixel added."""
    (top, bottom), (left, right) = window.pads(0, x.shape[2]), window.pads(1, x.shape[3])
    shape = *x.shape[:2], x.shape[2] + bottom - top, x.shape[3] + right - left
    weight = weight.contiguous(memory_format=torch.channels_last)
    whole = conv2d_input(shape, weight, grad, window.stride, (top, left), window.rate)
    return whole[:, :, : x.shape[2], : x.shape[3]]


def pool(layer: layers.Pool, x: Tensor) -> Tensor:
    """Gives `layer(x)`."""
    rows, columns = layer.window.kernel
    if not serves(x) or rows * columns > MOST_TAPS:
        return layer(x)
    return _Pool.apply(x, Pool(layer.window, isinstance(layer, layers.MaxPool)))


class _Pool(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, operator: Pool) -> Tensor:
        if operator.kind == channelwise.MAXIMUM:
            x = x.contiguous(memory_format=torch.channels_last)
        y, ctx.operator = operator(x), operator
        ctx.save_for_backward(x, y if operator.kind == channelwise.MAXIMUM else x)
        return y

    @staticmethod
    @first_order
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        (x, y), operator = ctx.saved_tensors, ctx.operator
        g = operator.geometry(layout_of(x))
        return channelwise.gradients(operator.kind, None, x, y, as_pixels(grad), g)[0], None
