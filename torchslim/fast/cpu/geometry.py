"""Finds the pixels that each window of a convolution or a pool covers."""

from typing import NamedTuple

from torchslim.fast.cpu.launch import Address, Layout
from torchslim.fast.cpu.simd import Table, jit
from torchslim.nets.window import Shape, Window

TABLE = 4096  # Addresses in a kernel's table of windows.
MOST_TAPS = TABLE // 6


class Geometry(NamedTuple):
    """A window over maps of one size."""

    rows: int
    columns: int
    stride: int
    rate: int
    top: int  # The padding.
    left: int
    height: int  # Of the output.
    width: int


def geometry_of(window: Window, height: int, width: int) -> Geometry:
    output = window.output_shape(Shape(1, height, width), 1)
    if not output.fits:
        raise RuntimeError(f"A {height}x{width} map is smaller than the window.")
    pads = window.pads(0, height)[0], window.pads(1, width)[0]
    return Geometry(*window.kernel, window.stride, window.rate, *pads, *output[1:])


@jit
def locate(
    windows: Table,
    source: Address,
    x: Layout,
    g: Geometry,
    first: int,
    count: int,
    padding: Address,
) -> None:
    """Lists the address of each tap, for `count` output pixels from number `first` of the batch."""
    taps, done = g.rows * g.columns, 0
    while done < count:  # Row by row of the output.
        line, start = divmod(first + done, g.width)
        image, row = divmod(line, g.height)
        length = min(g.width - start, count - done)
        for i in range(g.rows):
            down = row * g.stride - g.top + i * g.rate
            address = source + image * x.image_step + down * x.row_step
            width = x.width if 0 <= down < x.height else 0
            for j in range(g.columns):
                across = start * g.stride - g.left + j * g.rate
                place = done * taps + i * g.columns + j
                for _ in range(length):
                    windows[place] = address + across * x.pitch if 0 <= across < width else padding
                    across, place = across + g.stride, place + taps
        done += length
