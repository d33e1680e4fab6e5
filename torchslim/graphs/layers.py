"""The layers of an imported graph: PyTorch's own, with TensorFlow's padding and conventions.

Generated models carry these classes as their own source, as they do `functional`'s functions.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from torchslim.graphs.functional import Ints, Padding, conv2d, conv_transpose2d


class Conv2d(nn.Conv2d):
    def __init__(self, *sizes: Any, pad: Padding = "VALID", **options: Any) -> None:
        super().__init__(*sizes, **options)
        self.pad = pad

    def forward(self, x: Tensor) -> Tensor:
        return conv2d(x, self.weight, self.bias, self.stride, self.pad, self.dilation)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, pad={self.pad}"


class ConvTranspose2d(nn.ConvTranspose2d):
    def __init__(self, *sizes: Any, pad: Padding = "VALID", **options: Any) -> None:
        super().__init__(*sizes, **options)
        self.pad = pad

    def forward(self, x: Tensor, output_size: Ints = None) -> Tensor:
        return conv_transpose2d(x, self.weight, self.bias, output_size, self.stride, self.pad)


class BatchNorm(nn.BatchNorm2d):
    """Normalises the channels along `axis`, at any rank. It may lack a gamma or a beta.

    A `frozen` one uses its stored statistics in training too.
    """

    def __init__(
        self,
        channels: int,
        eps: float,
        axis: int = 1,
        gamma: bool = True,
        beta: bool = True,
        frozen: bool = False,
    ) -> None:
        super().__init__(channels, eps)
        self.axis, self.frozen, self.num_batches_tracked = axis, frozen, None
        for name, wanted in ("weight", gamma), ("bias", beta):
            if not wanted:
                self.register_parameter(name, None)

    def forward(self, x: Tensor) -> Tensor:
        x = x.movedim(self.axis, 1)
        has_variance = x.numel() > x.shape[1]
        training = self.training and has_variance and not self.frozen
        statistics = self.running_mean, self.running_var
        y = F.batch_norm(
            x, *statistics, self.weight, self.bias, training, self.momentum or 0, self.eps
        )
        return y.movedim(1, self.axis)

    def _load_from_state_dict(self, *arguments: Any) -> None:
        nn.Module._load_from_state_dict(self, *arguments)  # The parent would add a counter.


class Variable(nn.Module):
    """A tensor that belongs to no standard layer. It keeps TensorFlow's layout."""

    def __init__(self, *sizes: int) -> None:
        super().__init__()
        self.value = nn.Parameter(torch.empty(sizes))

    def forward(self) -> Tensor:
        return self.value


class Scope(nn.Module):
    """Holds the layers under one of TensorFlow's scopes."""
