"""The layers that carry TensorFlow's semantics.

Constructors leave kernels unset, so that loading never pays for random numbers.
`reset_parameters` draws them as slim does.
"""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, fx, nn

from torchslim.errors import UsageError
from torchslim.nets.activations import Activation, activation_module
from torchslim.nets.initializers import Initializer, xavier
from torchslim.nets.window import VALID, Shape, Window


class Layer(nn.Module):
    """A module that knows its output's shape, and the names that slim gives that output."""

    end_point_names: tuple[str, ...] = ()
    slims_scope: str | None = None  # Where slim's scope is not the module's own name.

    def output_shape(self, shape: Shape) -> Shape:
        return shape

    def up_to(self, end_point: str) -> "Layer | None":
        """The part of this layer that computes `end_point`, sharing its weights."""
        return self if end_point in self.end_point_names else None


def leaf(forward: Callable[[Any, Tensor], Tensor]) -> Callable[..., Tensor]:
    """Makes `torch.fx` record a layer as one call, as it does PyTorch's own layers.

    It is for a `forward` that looks at sizes or at the mode, which a trace would otherwise fix.
    """

    @functools.wraps(forward)
    def call(self: nn.Module, x: Tensor) -> Any:
        if isinstance(x, fx.Proxy):
            tracer: Any = x.tracer
            return tracer.create_proxy("call_module", tracer.path_of_module(self), (x,), {})
        return forward(self, x)

    return call


# PyTorch's own. With slim's decay of 0.9997, statistics lag the weights by thousands of steps.
MOMENTUM = 0.1


@dataclass(frozen=True)
class Norm:
    decay: float
    epsilon: float
    scale: bool  # Whether there is a gamma.


@dataclass(frozen=True)
class Style:
    """What a slim arg_scope sets for the layers under it. A bias exists only without `norm`."""

    norm: Norm | None = None
    activation: Activation = "relu"
    initializer: Initializer = xavier
    initial_bias: float = 0.0
    regularized: tuple[str, ...] = ("weight",)  # Of those that a layer has.
    has_bias: bool = True


class BatchNorm(nn.BatchNorm2d, Layer):
    """TensorFlow's batch norm: it has no gamma unless asked, and stores no batch counter."""

    def __init__(self, channels: int, norm: Norm) -> None:
        super().__init__(channels, eps=norm.epsilon, momentum=MOMENTUM)
        self.slims_decay = norm.decay
        self.num_batches_tracked = None
        if not norm.scale:
            # Ones that are neither trained nor saved. cuDNN's kernels need a scale, and so does
            # code that copies a batch norm, such as `timm.utils.freeze`.
            del self.weight
            self.register_buffer("weight", torch.ones(channels), persistent=False)

    @property
    def has_gamma(self) -> bool:
        return "weight" in self._parameters

    def reset_parameters(self) -> None:
        for name, value in ("weight", 1), ("bias", 0), ("running_mean", 0), ("running_var", 1):
            nn.init.constant_(getattr(self, name), value)

    @leaf
    def forward(self, x: Tensor) -> Tensor:
        scale, momentum = self.weight, self.momentum or 0.0
        mean, variance = self.running_mean, self.running_var
        if self.training and x.numel() == x.shape[1]:
            # PyTorch refuses one value per channel. In TensorFlow it normalises to zero, and
            # counts as a batch with no variance.
            assert mean is not None and variance is not None
            mean.lerp_(x.detach().flatten().to(mean.dtype), momentum)
            variance.mul_(1 - momentum)
            return x * scale.view(-1, 1, 1) * 0 + self.bias.view(-1, 1, 1)
        return F.batch_norm(x, mean, variance, scale, self.bias, self.training, momentum, self.eps)

    def _load_from_state_dict(self, *arguments: Any) -> None:
        nn.Module._load_from_state_dict(self, *arguments)  # The parent would add a counter.


class Weighted(Layer):
    """A kernel, then a bias or a batch norm, then an activation."""

    style: Style | None = None
    weight: Tensor
    bias: Any

    def adopt(self, style: Style) -> None:
        self.style = style
        self.BatchNorm = BatchNorm(self.weight.shape[0], style.norm) if style.norm else None
        self.activation = activation_module(style.activation)

    def reset_parameters(self) -> None:
        if self.style is not None:
            self.style.initializer(self.weight)
            if self.bias is not None:
                nn.init.constant_(self.bias, self.style.initial_bias)

    def finish(self, x: Tensor) -> Tensor:
        if self.BatchNorm is not None:
            x = self.BatchNorm(x)
        return x if self.activation is None else self.activation(x)


class Conv2d(Weighted, nn.Conv2d):
    def __init__(
        self, inputs: int, outputs: int, window: Window, style: Style, depthwise: bool = False
    ) -> None:
        super().__init__(
            inputs,
            outputs,
            window.kernel,
            window.stride,
            dilation=window.rate,
            groups=inputs if depthwise else 1,
            bias=style.has_bias and style.norm is None,
        )
        self.window, self.is_depthwise = window, depthwise
        self.adopt(style)

    @leaf
    def forward(self, x: Tensor) -> Tensor:
        return self.finish(convolve(x, self.weight, self.bias, self.window, self.groups))

    def output_shape(self, shape: Shape) -> Shape:
        return self.window.output_shape(shape, self.out_channels)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, padding={self.window.padding}"


def convolve(x: Tensor, kernel: Tensor, bias: Tensor | None, window: Window, groups: int) -> Tensor:
    x, pads = padded_evenly(x, window)
    if x.shape[2:] == window.kernel and pads == (0, 0) and groups == 1:
        # As a matrix product. A convolution would lay all of VGG's fc6 out anew on each call.
        order = (0, 1, 2, 3) if kernel.is_contiguous() else (0, 2, 3, 1)
        y = F.linear(x.permute(order).flatten(1), kernel.permute(order).flatten(1), bias)
        return y.view(-1, len(kernel), 1, 1)
    return F.conv2d(x, kernel, bias, window.stride, pads, window.rate, groups)


def padded_evenly(x: Tensor, window: Window) -> tuple[Tensor, tuple[int, int]]:
    """`x` with SAME's odd pixel added, and the padding that is left for both sides."""
    (top, bottom), (left, right) = window.pads(0, x.shape[2]), window.pads(1, x.shape[3])
    if top != bottom or left != right:
        x = F.pad(x, (0, right - left, 0, bottom - top))
    return x, (top, left)


class SeparableConv2d(Weighted):
    """A depthwise and a pointwise kernel in one scope, with nothing between them."""

    def __init__(
        self, inputs: int, multiplier: int, outputs: int, window: Window, style: Style
    ) -> None:
        super().__init__()
        self.window = window
        self.depthwise_weight = nn.Parameter(torch.empty(inputs, multiplier, *window.kernel))
        self.weight = nn.Parameter(torch.empty(outputs, inputs * multiplier, 1, 1))
        self.bias = nn.Parameter(torch.empty(outputs)) if style.has_bias else None
        self.adopt(style)

    def reset_parameters(self) -> None:
        super().reset_parameters()
        if self.style is not None:
            self.style.initializer(self.depthwise_weight.transpose(0, 1))  # As outputs, inputs.

    @leaf
    def forward(self, x: Tensor) -> Tensor:
        kernel = self.depthwise_weight.flatten(0, 1)[:, None]
        x = convolve(x, kernel, None, self.window, len(self.depthwise_weight))
        return self.finish(F.conv2d(x, self.weight, self.bias))

    def output_shape(self, shape: Shape) -> Shape:
        return self.window.output_shape(shape, len(self.weight))


class Linear(Weighted, nn.Linear):
    def __init__(self, inputs: int, outputs: int, style: Style) -> None:
        super().__init__(inputs, outputs)
        self.adopt(style)

    @leaf
    def forward(self, x: Tensor) -> Tensor:
        return self.finish(F.linear(x, self.weight, self.bias))

    def output_shape(self, shape: Shape) -> Shape:
        side = int(shape.fits and shape.channels == self.in_features)
        return Shape(self.out_features, side, side)


class Pool(Layer):
    def __init__(self, window: Window) -> None:
        super().__init__()
        if (
            window.padding != VALID
            and window.stride == 1
            and any(n % 2 == 0 for n in window.kernel)
        ):
            raise ValueError("PyTorch's pools cannot pad one side more than the other at stride 1.")
        self.window = window

    def geometry(self, x: Tensor) -> dict[str, Any]:
        # A last window that hangs over the edge does what SAME's odd pixel does, with no copy.
        window = self.window
        return {
            "kernel_size": window.kernel,
            "stride": window.stride,
            "padding": (window.pads(0, x.shape[2])[0], window.pads(1, x.shape[3])[0]),
            "ceil_mode": window.padding != VALID and window.stride > 1,
        }

    def output_shape(self, shape: Shape) -> Shape:
        return self.window.output_shape(shape, shape.channels)

    def extra_repr(self) -> str:
        return f"{self.window.kernel}, stride={self.window.stride}, padding={self.window.padding}"


class MaxPool(Pool):
    @leaf
    def forward(self, x: Tensor) -> Tensor:
        return F.max_pool2d(x, **self.geometry(x))


class AvgPool(Pool):
    """An average pool that leaves padding out of the divisor. timm and torchvision count it."""

    @leaf
    def forward(self, x: Tensor) -> Tensor:
        geometry = self.geometry(x)
        if x.is_cuda and x.requires_grad and any(geometry["padding"]):
            # CUDA's channels-last gradient ignores the padding (pytorch/pytorch#188344).
            y = F.avg_pool2d(x.contiguous(), **geometry, count_include_pad=False)
            return y.contiguous(memory_format=torch.channels_last)
        return F.avg_pool2d(x, **geometry, count_include_pad=False)


class FinalPool(Layer):
    """slim's last average: a fixed window with stride 2, which shrinks to fit a smaller map."""

    def __init__(self, size: int) -> None:
        super().__init__()
        self.size = size

    def window(self, height: int, width: int) -> Window:
        return Window((min(height, self.size), min(width, self.size)), 2, VALID)

    @leaf
    def forward(self, x: Tensor) -> Tensor:
        return F.avg_pool2d(x, self.window(x.shape[2], x.shape[3]).kernel, 2)

    def output_shape(self, shape: Shape) -> Shape:
        return self.window(shape.height, shape.width).output_shape(shape, shape.channels)


class GlobalPool(Layer):
    def forward(self, x: Tensor) -> Tensor:
        return x.mean((2, 3), keepdim=True)

    def output_shape(self, shape: Shape) -> Shape:
        return Shape(shape.channels, int(shape.fits), int(shape.fits))


class Flatten(Layer):
    """Flattens a map in TensorFlow's order: height, width, channel."""

    def forward(self, x: Tensor) -> Tensor:
        return x.permute(0, 2, 3, 1).flatten(1)

    def output_shape(self, shape: Shape) -> Shape:
        return Shape(max(math.prod(shape), shape.channels), int(shape.fits), int(shape.fits))


class Squeeze(Layer):
    @leaf
    def forward(self, x: Tensor) -> Tensor:
        if x.shape[2] != 1 or x.shape[3] != 1:
            raise UsageError(
                f"At this input size the logits are a {x.shape[2]}x{x.shape[3]} map. Build the "
                "net with global_pool=True to average it, spatial_squeeze=False to keep it, or "
                "final_endpoint to stop at the features."
            )
        return x.flatten(1)


class Vectors(Layer):
    """Makes one vector an image of pooled features. A map that is larger than 1x1 stays a map."""

    @leaf
    def forward(self, x: Tensor) -> Tensor:
        return x.flatten(1) if x.ndim == 4 and x.shape[2] == x.shape[3] == 1 else x


class Relu(nn.ReLU, Layer):
    """A ReLU that belongs to no convolution."""


class Dropout(nn.Dropout, Layer):
    @leaf
    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x)


class LocalResponseNorm(nn.LocalResponseNorm, Layer):
    @leaf
    def forward(self, x: Tensor) -> Tensor:
        # In 16 bits the squares overflow, and the CPU has no kernel.
        return super().forward(x.to(torch.promote_types(x.dtype, torch.float32))).to(x.dtype)
