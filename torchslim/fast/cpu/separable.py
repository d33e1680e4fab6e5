"""MobileNet's block in one pass: a convolution if it has one, a depthwise one, and a 1x1 one.

The maps between them are the largest in the net, and take little arithmetic. So they are made a
few lines at a time, and never leave the core's cache. A line is a row of one of the batch's images.
"""

from collections.abc import Callable

import torch

from torchslim.fast.cpu import channelwise, direct
from torchslim.fast.cpu.launch import Address, bind, scratch
from torchslim.fast.cpu.product import share
from torchslim.fast.cpu.simd import copy, inline, jit

_CACHED = 96_000  # Floats of the two inner maps.


def planned(
    first: direct.Job | None, middle: channelwise.Job, last: direct.Job
) -> Callable[..., None]:
    """Makes `run(x, y, plus)`. `y` must not be `x`."""
    x, y, g, parts = middle.x, middle.y, middle.g, torch.get_num_threads()
    reach = max((g.rows - 1) * g.rate + 1, g.stride)
    band = max(_CACHED // (g.stride * x.width * x.channels + y.width * y.channels), 1)
    # Where a band goes on into the next image, it skips the rows that only a window's end covers.
    lines = band * g.stride + reach * (band // y.height + 2)
    before, after = lines * x.width * x.channels, band * y.width * y.channels
    run = bind(
        _run_bands, parts, first is not None, first or last, middle, last, band, before, after
    )
    return lambda x, y, plus: run(x, y, plus, scratch(parts * (before + after)))


@inline
def _input_line(job: channelwise.Job, line: int, offset: int) -> int:
    """The line of the input that lies `offset` below the top of an output line's windows."""
    image, row = divmod(line, job.y.height)
    return image * job.x.height + min(max(row * job.g.stride - job.g.top + offset, 0), job.x.height)


@jit
def _run_bands(
    part: int,
    parts: int,
    source: Address,
    target: Address,
    plus: Address,
    room: Address,
    expands: bool,
    first: direct.Job,
    middle: channelwise.Job,
    last: direct.Job,
    band: int,
    before: int,
    after: int,
) -> None:
    x, y, g = middle.x, middle.y, middle.g
    wide, narrow = room + part * (before + after), room + part * (before + after) + before
    start, stop = share(y.images * y.height, 1, part, parts)
    held = made = 0  # The lines that `wide` holds run from one to the other.
    length = x.width * x.channels
    for line in range(start, stop, band):
        end, inner = min(line + band, stop), source
        if expands:
            top, bottom = (
                _input_line(middle, line, 0),
                _input_line(middle, end - 1, (g.rows - 1) * g.rate + 1),
            )
            copy(wide + (top - held) * length, wide, (made - top) * length)  # What two bands share.
            inner = wide - top * length  # Where the whole map would start.
            direct.convolve(
                source, inner, 0, first, max(made, top) * x.width, bottom * x.width, (0, x.channels)
            )
            held, made = top, bottom
        filtered = narrow - line * y.width * y.channels
        channelwise.slide(inner, filtered, middle, line * y.width, end * y.width, True)
        direct.convolve(
            filtered, target, plus, last, line * y.width, end * y.width, (0, last.y.channels)
        )
