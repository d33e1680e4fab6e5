"""slim's kernel initialisers. They are plain values, so that modules pickle."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import cast

from torch import Tensor, nn

Initializer = Callable[[Tensor], object]

xavier: Initializer = nn.init.xavier_uniform_


@dataclass(frozen=True)
class TruncatedNormal:
    stddev: float

    def __call__(self, kernel: Tensor) -> None:
        # By the inverse of its distribution function. `trunc_normal_` takes sixteen times as long.
        edge, limit = math.erf(math.sqrt(2)), 2 * self.stddev
        values = kernel.detach().uniform_(-edge, edge).erfinv_()
        values.mul_(math.sqrt(2) * self.stddev).clamp_(-limit, limit)


def variance_scaling(kernel: Tensor) -> None:
    # He's 2 / fan-in, times the 1.3 with which slim makes up for the truncation.
    TruncatedNormal(math.sqrt(2.6 / kernel[0].numel()))(kernel)


def note_as_drawn(layer: nn.Module) -> None:
    """Notes the first few of a layer's random weights, so that `is_as_drawn` can know them."""
    if isinstance(weight := getattr(layer, "weight", None), Tensor) and not weight.is_meta:
        layer.first_drawn = _first_of(weight)  # type: ignore[assignment]


def is_as_drawn(layer: nn.Module) -> bool:
    """Whether a layer still has its initial weights, as opposed to loaded or trained ones."""
    drawn = getattr(layer, "first_drawn", None)
    return drawn is not None and drawn == _first_of(cast(Tensor, layer.weight))


def _first_of(weight: Tensor) -> list[float]:
    return weight.detach()[0].flatten()[:4].tolist()


def variance_scaling_by_fan_out(kernel: Tensor) -> None:
    variance_scaling(kernel.transpose(0, 1))
