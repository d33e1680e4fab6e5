"""Windows that keep channels apart: depthwise convolutions and pools, and their gradients."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchslim.fast.cpu.geometry import TABLE, Geometry, locate
from torchslim.fast.cpu.launch import Address, Layout, bind, launch, layout_of
from torchslim.fast.cpu.product import share
from torchslim.fast.cpu.simd import (
    LANES,
    Table,
    Vector,
    clamp,
    copy,
    inline,
    jit,
    load,
    load_masked,
    maximum,
    store,
    table,
    where_less,
    width_of,
    zeros,
)
from torchslim.fast.rewriting import new_map

DEPTHWISE, AVERAGE, MAXIMUM = range(3)
_WIDTH, _WIDE = 2 * LANES, 4 * LANES
_BLOCK = 64  # Pixels.


def packed(weight: Tensor) -> Tensor:
    """A depthwise kernel as a row of channels for each tap."""
    return weight.flatten(1).T.clone(memory_format=torch.contiguous_format)


class Job(NamedTuple):
    kind: int
    weight: Address  # Only a depthwise convolution has one, from `packed`.
    bias: Address
    x: Layout
    y: Layout
    g: Geometry
    low: float
    high: float


def planned(job: Job) -> Callable[..., None]:
    """Makes `run(x, y, None)`."""
    return bind(_slide, torch.get_num_threads(), job)


@inline
def _share_of_each(windows: Table, start: int, stop: int) -> float:
    """Padding does not count in TensorFlow's average."""
    inside = 0
    for tap in range(start, stop):
        inside += windows[tap] != 0
    return 1 / inside


@jit
def _slide(part: int, parts: int, source: Address, target: Address, _: Address, job: Job) -> None:
    first, last = share(job.y.images * job.y.height * job.y.width, 1, part, parts)
    slide(source, target, job, first, last, False)


@jit
def slide(source: Address, target: Address, job: Job, first: int, last: int, cached: bool) -> None:
    """Computes a run of the batch's output pixels. `cached` says that the maps are in the cache."""
    may_skip = cached or job.x.channels <= _WIDTH  # Memory is fast only when it is read in order.
    if may_skip and job.kind == DEPTHWISE and job.g.rows == job.g.columns == 3:
        _slide_3x3(source, target, job, first, last)
        return
    windows, taps, channels = table(TABLE), job.g.rows * job.g.columns, job.x.channels
    block = min(_BLOCK, TABLE // taps)
    for pixel in range(first, last, block):
        locate(windows, source, job.x, job.g, pixel, min(block, last - pixel), 0)
        for n in range(min(block, last - pixel)):
            window, out, c = (windows, n * taps, taps), target + (pixel + n) * job.y.pitch, 0
            while c + _WIDE <= channels:  # The widest vector that fits shares out the loop's cost.
                c += _reduce(window, job, out, c, _WIDE, zeros(_WIDE))
            if c + _WIDTH <= channels:
                c += _reduce(window, job, out, c, _WIDTH, zeros(_WIDTH))
            while c < channels:
                c += _reduce(window, job, out, c, channels - c, zeros(LANES))


@jit
def _slide_3x3(source: Address, target: Address, job: Job, first: int, last: int) -> None:
    """The usual depthwise convolution. Its nine weights stay in registers along a row."""
    x, g, step = job.x, job.g, job.g.rate * job.x.row_step
    for line in range(first // g.width, (last + g.width - 1) // g.width):
        image, row = divmod(line, g.height)
        top, start = row * g.stride - g.top, line * g.width
        upper, middle = 0 <= top < x.height, 0 <= top + g.rate < x.height
        lower = 0 <= top + 2 * g.rate < x.height
        for c in range(0, x.channels, LANES):
            count, corner = x.channels - c, source + image * x.image_step + top * x.row_step + c
            rows = corner, step, (count * upper, count * middle, count * lower)
            whole = count, count, count
            near = _column(job.weight + c, 3 * x.channels, whole)
            centre = _column(job.weight + c + x.channels, 3 * x.channels, whole)
            far = _column(job.weight + c + 2 * x.channels, 3 * x.channels, whole)
            bias = load_masked(job.bias + c, count if job.bias else 0)
            for pixel in range(max(first, start), min(last, start + g.width)):
                across = (pixel - start) * g.stride - g.left
                total = _with_column(bias, near, rows, across, x)
                total = _with_column(total, centre, rows, across + g.rate, x)
                total = _with_column(total, far, rows, across + 2 * g.rate, x)
                store(target + pixel * job.y.pitch + c, clamp(total, job.low, job.high), count)


@inline
def _column(top: Address, step: int, counts: tuple[int, int, int]) -> tuple[Vector, Vector, Vector]:
    upper, middle = load_masked(top, counts[0]), load_masked(top + step, counts[1])
    return upper, middle, load_masked(top + 2 * step, counts[2])


@inline
def _with_column(total: Vector, weights: Any, rows: Any, across: int, x: Layout) -> Vector:
    if 0 <= across < x.width:
        upper, middle, lower = _column(rows[0] + across * x.pitch, rows[1], rows[2])
        total = total + upper * weights[0] + middle * weights[1] + lower * weights[2]
    return total


@inline
def _reduce(
    window: tuple[Table, int, int], job: Job, out: Address, c: int, count: int, zero: Vector
) -> int:
    """Writes one vector of one output pixel, and returns its width."""
    windows, start, taps = window
    total = load(job.bias + c, zero, count) if job.bias else zero
    if job.kind == DEPTHWISE:
        for tap in range(taps):
            if windows[start + tap]:
                value = load(windows[start + tap] + c, zero, count)
                total += value * load(job.weight + tap * job.x.channels + c, zero, count)
    elif job.kind == MAXIMUM:
        total -= math.inf
        for tap in range(start, start + taps):
            if windows[tap]:
                total = maximum(total, load(windows[tap] + c, zero, count))
    else:
        for tap in range(start, start + taps):
            if windows[tap]:
                total += load(windows[tap] + c, zero, count)
        total *= _share_of_each(windows, start, start + taps)
    store(out + c, clamp(total, job.low, job.high), count)
    return width_of(zero)


def gradients(
    kind: int, weight: Tensor | None, x: Tensor, y: Tensor, grad: Tensor, g: Geometry
) -> tuple[Tensor, Tensor | None]:
    """Those of the input and of a packed weight.

    `x` and `y` are channels last, and only a maximum reads `y`. An average reads neither.
    """
    of_x = new_map(x, *x.shape[1:])
    of_weight = None if weight is None else weight.new_zeros(len(x), *weight.shape)
    maps = of_x if kind == AVERAGE else x, y, grad, of_x
    layouts = layout_of(of_x), layout_of(grad)
    launch(_spread, torch.get_num_threads(), *maps, weight, of_weight, kind, *layouts, g)
    return of_x, None if of_weight is None else of_weight.sum(0)


@jit
def _spread(
    part: int,
    parts: int,
    source: Address,
    result: Address,
    grads: Address,
    of_source: Address,
    weight: Address,
    of_weight: Address,
    kind: int,
    x: Layout,
    y: Layout,
    g: Geometry,
) -> None:
    first, last = share(x.images, 1, part, parts)  # Windows overlap, so an image has one thread.
    windows, taps, zero = table(TABLE), g.rows * g.columns, zeros(_WIDTH)
    block, row_length = min(_BLOCK, TABLE // taps), x.width * x.channels
    for image in range(first, last):
        cleared, totals = 0, of_weight + image * taps * x.channels
        for row in range(y.height):  # The input's rows are cleared just before they are needed.
            reach = row * g.stride - g.top + (g.rows - 1) * g.rate + 1
            reach = x.height if row == y.height - 1 else max(min(reach, x.height), cleared)
            copy(
                0,
                of_source + (image * x.height + cleared) * row_length,
                (reach - cleared) * row_length,
            )
            cleared, end = reach, (image * y.height + row + 1) * y.width
            for pixel in range(end - y.width, end, block):
                locate(windows, source, x, g, pixel, min(block, end - pixel), 0)
                for n in range(min(block, end - pixel)):
                    start = n * taps
                    scale = _share_of_each(windows, start, start + taps) if kind == AVERAGE else 1.0
                    for c in range(0, x.channels, _WIDTH):
                        count, peak = x.channels - c, zero
                        grad = load(grads + (pixel + n) * y.pitch + c, zero, count) * scale
                        if kind == MAXIMUM:
                            peak = load(result + (pixel + n) * x.channels + c, zero, count)
                        for tap in range(taps):
                            address = windows[start + tap]
                            if not address:
                                continue
                            own, place = grad, tap * x.channels + c
                            if kind == DEPTHWISE:
                                own = grad * load(weight + place, zero, count)
                                term = grad * load(address + c, zero, count)
                                store(
                                    totals + place, load(totals + place, zero, count) + term, count
                                )
                            elif kind == MAXIMUM:  # The first tap that is the maximum takes it all.
                                value = load(address + c, zero, count)
                                own, grad = (
                                    where_less(value, peak, zero, grad),
                                    where_less(value, peak, grad, zero),
                                )
                            address += of_source - source + c
                            store(address, load(address, zero, count) + own, count)
