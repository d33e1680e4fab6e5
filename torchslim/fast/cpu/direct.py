"""Convolution as one matrix product, with a row for each window."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchslim.fast.cpu.geometry import TABLE, Geometry, locate
from torchslim.fast.cpu.launch import Address, Layout, bind, launch, layout_of, scratch
from torchslim.fast.cpu.product import (
    PANEL,
    ROWS,
    Left,
    Result,
    Right,
    column_groups,
    multiply,
    multiply_transposed,
    pack,
    pitch_for,
    row_groups,
    share,
)
from torchslim.fast.cpu.simd import copy, inline, jit, table
from torchslim.fast.rewriting import Bounds

_CACHED = 100_000  # Floats of either matrix that stay in a core's own cache beside the other.
_FEWEST, _MOST = 48, 384  # Pixels in a block.


def packed(weight: Tensor, flipped: bool = False) -> Tensor:
    return pack(weight.permute(2, 3, 1, 0).flatten(0, 1)[None], flipped)


def _with_rows_joined(x: Layout, g: Geometry) -> tuple[Layout, Geometry]:
    """Makes one long tap of each row of a window, if no gap or padding lies in it."""
    is_inside = g.left == 0 and (g.width - 1) * g.stride + g.columns <= x.width
    if is_inside and g.rate == 1 and x.pitch == x.channels:
        return x._replace(channels=g.columns * x.channels), g._replace(columns=1)
    return x, g


class Job(NamedTuple):
    """A convolution of maps of one layout. Its weight is from `packed`."""

    weight: Address
    bias: Address
    padding: Address  # A pixel of zeros.
    x: Layout
    y: Layout
    plus_pitch: int
    g: Geometry
    low: float
    high: float
    block: int  # The pixels that meet each panel of the weight together.


def job_of(
    weight: Tensor,
    bias: Tensor | None,
    x: Layout,
    y: Layout,
    plus_pitch: int,
    g: Geometry,
    bounds: Bounds,
) -> Job:
    x, g = _with_rows_joined(x, g)
    taps = g.rows * g.columns
    # A large weight is read anew for each block, so blocks are then as large as the cache allows.
    room = _CACHED if weight.numel() > _CACHED else _CACHED // 8
    block = min(max(room // (x.channels * min(taps, g.stride**2)), _FEWEST), _MOST, TABLE // taps)
    tensors: tuple[Any, Any, Any] = weight, bias, weight.new_zeros(x.channels)
    return Job(*tensors, x, y, plus_pitch, g, *bounds, block // ROWS * ROWS)


def planned(job: Job, paired: bool = False) -> Callable[..., None]:
    """Makes `run(x, y, plus)`. With `paired`, `x` and the weight are from `in_pairs`."""
    parts, y = torch.get_num_threads(), job.y
    groups = column_groups(y.images * y.height * y.width, y.channels, parts, 16)
    return bind(_convolve_pairs if paired else _convolve, parts, job, groups)


def in_pairs(x: Tensor) -> Tensor:
    """Rounds maps or a weight to bf16, and gives each two channels as one float."""
    pixels = x.permute(0, 2, 3, 1).to(torch.bfloat16, memory_format=torch.contiguous_format)
    return pixels.view(torch.float32).permute(0, 3, 1, 2)


@inline
def _own_share(part: int, parts: int, y: Layout, groups: int) -> tuple[int, int, tuple[int, int]]:
    first, last = share(y.images * y.height * y.width, ROWS, part // groups, parts // groups)
    return first, last, share(y.channels, PANEL, part % groups, groups)


@jit
def _convolve(
    part: int, parts: int, source: Address, target: Address, plus: Address, job: Job, groups: int
) -> None:
    convolve(source, target, plus, job, *_own_share(part, parts, job.y, groups))


@jit
def _convolve_pairs(
    part: int, parts: int, source: Address, target: Address, plus: Address, job: Job, groups: int
) -> None:
    first, last, columns = _own_share(part, parts, job.y, groups)
    convolve(source, target, plus, job, first, last, columns, True)


@jit
def convolve(
    source: Address,
    target: Address,
    plus: Address,
    job: Job,
    first: int,
    last: int,
    columns: tuple[int, int],
    paired: bool | None = None,
) -> None:
    """Computes some channels of a run of the batch's output pixels."""
    windows, blocks, pitch = table(TABLE), (last - first + job.block - 1) // job.block, job.y.pitch
    for number in range(blocks):
        start, stop = share(last - first, ROWS, number, blocks)
        pixel, count = first + start, stop - start
        locate(windows, source, job.x, job.g, pixel, count, job.padding)
        added = plus + pixel * job.plus_pitch if plus else 0
        multiply(
            Left(windows, 0, count, job.g.rows * job.g.columns, job.x.channels, None),
            Right(job.weight, None, job.bias),
            Result(target + pixel * pitch, pitch, added, job.plus_pitch, job.low, job.high),
            columns[0],
            columns[1],
            paired,
        )


def gradient_of_weight(x: Tensor, grad: Tensor, g: Geometry) -> Tensor:
    """Both maps are from `as_pixels`."""
    shape, parts = (grad.shape[1], g.rows, g.columns, x.shape[1]), torch.get_num_threads()
    (inputs, g), outputs = _with_rows_joined(layout_of(x), g), layout_of(grad)
    pixels, length = len(x) * g.height * g.width, math.prod(shape[1:])
    groups, copies = row_groups(pixels, outputs.channels, parts)
    pitches = pitch_for(outputs.channels), pitch_for(length)
    block = min(_MOST // 2, TABLE // (g.rows * g.columns))
    totals, room = x.new_empty(copies, *shape), scratch(parts * block * sum(pitches))
    launch(_sum_products, groups * copies, x, grad, totals, room, inputs, outputs, g, groups, block)
    return (totals.sum(0) if copies > 1 else totals[0]).permute(0, 3, 1, 2)


@jit
def _sum_products(
    part: int,
    parts: int,
    source: Address,
    grads: Address,
    totals: Address,
    room: Address,
    x: Layout,
    y: Layout,
    g: Geometry,
    groups: int,
    block: int,
) -> None:
    first, last = share(y.images * y.height * y.width, 1, part // groups, parts // groups)
    top, bottom = share(y.channels, ROWS, part % groups, groups)
    taps, length = g.rows * g.columns, g.rows * g.columns * x.channels
    pitches = pitch_for(bottom - top), pitch_for(length)
    left = room + part * block * (pitch_for(y.channels) + pitches[1])
    right, total = left + block * pitches[0], totals + (part // groups * y.channels + top) * length
    windows, blocks = table(TABLE), (last - first + block - 1) // block
    for number in range(blocks):
        start, stop = share(last - first, 1, number, blocks)
        locate(windows, source, x, g, first + start, stop - start, 0)
        for n in range(stop - start):
            copy(grads + (first + start + n) * y.pitch + top, left + n * pitches[0], bottom - top)
            for tap in range(taps):
                copy(windows[n * taps + tap], right + n * pitches[1] + tap * x.channels, x.channels)
        multiply_transposed(
            left, right, stop - start, pitches, total, bottom - top, length, number > 0
        )
