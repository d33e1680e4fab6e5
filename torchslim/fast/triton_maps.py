# mypy: allow-untyped-defs
# Triton reads a kernel's annotations itself, and knows only its own.
"""How the Triton kernels see a feature map: as a matrix with a row for each pixel."""

import triton
import triton.language as tl
from torch import Tensor

MOST_PARTS = 512  # Partial sums for a channel.
_PROGRAMS = 1056  # Eight for each of an H100's multiprocessors.


def pixel_rows(x: Tensor) -> Tensor:
    """[N * H * W, C]. It is a view where `x` is channels-last, or a channel slice of such a map."""
    rows = x.permute(0, 2, 3, 1).reshape(-1, x.shape[1])
    return rows if rows.stride(1) == 1 or rows.shape[1] == 1 else rows.contiguous()


class Tiling:
    """How a matrix is cut into tiles of `size` values, and its columns' sums into `parts`."""

    def __init__(self, rows: int, channels: int, size: int = 4096) -> None:
        self.width = 64 if channels % 64 == 0 else 32
        self.height, self.blocks = size // self.width, triton.cdiv(channels, self.width)
        self.tiles = (self.blocks * triton.cdiv(rows, self.height),)  # As a grid.
        wanted = triton.cdiv(rows, 2 * self.height)
        self.parts = max(min(wanted, MOST_PARTS, _PROGRAMS // self.blocks), 1)


@triton.jit
def load_tile(pointer, stride, rows, columns, mask):
    places = pointer + rows[:, None].to(tl.int64) * stride + columns[None, :]
    return tl.load(places, mask, 0.0).to(tl.float32)


@triton.jit
def store_tile(pointer, stride, rows, columns, values, mask):
    tl.store(pointer + rows[:, None].to(tl.int64) * stride + columns[None, :], values, mask)


@triton.jit
def clamp(x, low, high):
    """A NaN stays one."""
    return tl.where(x < low, low, tl.where(x > high, high, x))
