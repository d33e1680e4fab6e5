"""TensorFlow's geometry of sliding windows."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

Padding = Literal["SAME", "VALID", "EXPLICIT"]
SAME: Padding = "SAME"
VALID: Padding = "VALID"
EXPLICIT: Padding = "EXPLICIT"  # Half the kernel on both sides at any size: slim's fixed_padding.


class Shape(NamedTuple):
    """The shape of one image's activations. A vector is 1x1, and a map that does not fit is 0x0."""

    channels: int
    height: int
    width: int

    @property
    def fits(self) -> bool:
        return self.height > 0 and self.width > 0


@dataclass(frozen=True)
class Window:
    kernel: tuple[int, int]
    stride: int = 1
    padding: Padding = SAME
    rate: int = 1

    def span(self, axis: int) -> int:
        return (self.kernel[axis] - 1) * self.rate + 1

    def pads(self, axis: int, size: int) -> tuple[int, int]:
        """The pixels added before and after. SAME puts an odd one after; PyTorch never does."""
        if self.padding == VALID:
            return 0, 0
        total = self.span(axis) - 1
        if self.padding == SAME and self.stride > 1:
            total = max(total - (size - 1) % self.stride, 0)
        return total // 2, total - total // 2

    def output_shape(self, shape: Shape, channels: int) -> Shape:
        height, width = (
            max((size + sum(self.pads(axis, size)) - self.span(axis)) // self.stride + 1, 0)
            for axis, size in enumerate(shape[1:])
        )
        return Shape(channels, height, width) if shape.fits else Shape(channels, 0, 0)
