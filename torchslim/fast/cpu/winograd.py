"""Winograd convolution: a quarter of the multiplications for a 3x3 kernel.

Tiles of the input and the kernel are transformed to a few points. At each point the convolution is
one matrix product. A block of tiles goes there and back while it is in the cache.
"""

import functools
import math
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from torchslim.fast.cpu import tiles
from torchslim.fast.cpu.geometry import Geometry
from torchslim.fast.cpu.launch import Address, Layout, bind, launch, layout_of, scratch
from torchslim.fast.cpu.product import (
    PANEL,
    ROWS,
    Left,
    Result,
    Right,
    column_groups,
    mixed_rows,
    multiply,
    multiply_transposed,
    pack,
    pitch_for,
    rounded_up,
    row_groups,
    share,
)
from torchslim.fast.cpu.simd import LANES, inline, jit, table
from torchslim.fast.cpu.tiles import Axis, Points, from_points, strip_pixels, to_points
from torchslim.fast.rewriting import Bounds

_KERNELS = (3, 3), (5, 5), (3, 1), (5, 1), (7, 1)
_LEAST_WIDTH, _LEAST_FOR_A_LINE = 12, 30
_LEAST_PIXELS, _LEAST_IN_TRAINING = 192, 1500  # In a batch. Training transforms kernels anew.
_BLOCK = 96  # Tiles. The weight is read anew for each block.


def pays(x: Layout, outputs: int, g: Geometry, training: bool = False) -> bool:
    """Whether a convolution gains.

    Transforms cost in proportion to its inputs + outputs, and the saving to their product. Few
    tiles do not repay reading the larger kernel.
    """
    size = max(g.rows, g.columns), min(g.rows, g.columns)
    if size not in _KERNELS or g.stride != 1 or g.rate != 1 or min(g.height, g.width) < 4:
        return False
    least = _LEAST_WIDTH if g.rows == g.columns else _LEAST_FOR_A_LINE
    is_wide = x.channels * outputs / (x.channels + outputs) >= least
    return is_wide and x.images * g.height * g.width >= (
        _LEAST_IN_TRAINING if training else _LEAST_PIXELS
    )


@functools.cache
def _kernel_transform(rows: int, columns: int) -> Tensor:
    """The transform of a kernel, from its taps to its points."""
    return torch.from_numpy(np.kron(tiles.matrices(rows)[1], tiles.matrices(columns)[1])).float()


def packed(weight: Tensor, flipped: bool = False) -> Tensor:
    taps = pack(weight.permute(2, 3, 1, 0).flatten(0, 1)[:, None], flipped)
    return mixed_rows(_kernel_transform(*weight.shape[2:]), taps)


def _cut(
    x: Layout, y: Layout, g: Geometry, kind: int
) -> tuple[Layout, Axis, Axis, Layout, Axis, Axis]:
    """Each map with its two axes. A kernel of one row becomes a column over transposed maps."""
    if g.rows == 1:
        x, y = (
            m._replace(height=m.width, width=m.height, row_step=m.pitch, pitch=m.row_step)
            for m in (x, y)
        )
        g = Geometry(g.columns, 1, 1, 1, g.left, g.top, g.width, g.height)
    down, across = (g.rows, g.height), (g.columns, g.width)
    inward = tiles.axis(tiles.INPUT, *down, g.top), tiles.axis(tiles.INPUT, *across, g.left)
    return x, *inward, y, tiles.axis(kind, *down), tiles.axis(kind, *across)


@inline
def _room(channels: int, down: Axis, across: Axis) -> int:
    """The floats that `_points` takes."""
    pitch = pitch_for(channels)
    return (
        down.points * across.points * pitch_for(_BLOCK * pitch) + strip_pixels(down, across) * pitch
    )


@inline
def _points(start: Address, channels: int, down: Axis, across: Axis) -> Points:
    pitch = pitch_for(channels)
    step = pitch_for(_BLOCK * pitch)
    return Points(start, step, pitch, start + down.points * across.points * step)


@inline
def _narrowed(y: Layout, channels: int) -> Layout:
    return Layout(y.images, channels, y.height, y.width, y.image_step, y.row_step, y.pitch)


def planned(
    weight: Tensor, bias: Tensor | None, x: Layout, y: Layout, g: Geometry, bounds: Bounds
) -> Callable[..., None]:
    """Makes `run(x, y, None)` for a weight from `packed`."""
    cut, parts = _cut(x, y, g, tiles.OUTPUT), torch.get_num_threads()
    _, down, across, *_ = cut
    groups = column_groups(x.images * down.tiles * across.tiles, y.channels, parts, 32)
    size = _room(x.channels, down, across) + _room(y.channels, down, across)
    bias = weight.new_zeros(y.channels) if bias is None else bias
    run = bind(_convolve, parts, weight, bias, *cut, *bounds, groups, size)
    return lambda x, y, _: run(x, y, scratch(parts * size))


@jit
def _convolve(
    part: int,
    parts: int,
    source: Address,
    target: Address,
    room: Address,
    weight: Address,
    bias: Address,
    x: Layout,
    down: Axis,
    across: Axis,
    y: Layout,
    y_down: Axis,
    y_across: Axis,
    low: float,
    high: float,
    groups: int,
    size: int,
) -> None:
    first, last = share(x.images * down.tiles * across.tiles, ROWS, part // groups, parts // groups)
    left, right = share(y.channels, PANEL, part % groups, groups)
    inputs = _points(room + part * size, x.channels, down, across)
    after = inputs.start + _room(x.channels, down, across)
    outputs, rows = _points(after, right - left, down, across), table(_BLOCK)
    for row in range(_BLOCK):
        rows[row] = inputs.start + row * inputs.pitch
    blocks, matrix = (
        (last - first + _BLOCK - 1) // _BLOCK,
        x.channels * rounded_up(y.channels, LANES),
    )
    for number in range(blocks if left < right else 0):
        start, stop = share(last - first, ROWS, number, blocks)
        to_points(source, x, down, across, first + start, first + stop, inputs)
        for point in range(down.points * across.points):
            multiply(
                Left(rows, point * inputs.step, stop - start, 1, x.channels, None),
                Right(weight + point * matrix, None, 0),
                Result(
                    outputs.start + point * outputs.step - left,
                    outputs.pitch,
                    0,
                    0,
                    -math.inf,
                    math.inf,
                ),
                left,
                right,
            )
        own, finish = _narrowed(y, right - left), (bias + left, low, high)
        from_points(
            target + left, own, y_down, y_across, first + start, first + stop, outputs, finish
        )


def gradient_of_weight(x: Tensor, grad: Tensor, g: Geometry) -> Tensor:
    """Both maps are from `as_pixels`."""
    cut, transform = (
        _cut(layout_of(x), layout_of(grad), g, tiles.GRADIENT),
        _kernel_transform(g.rows, g.columns),
    )
    (_, down, across, *_), inputs, outputs = cut, x.shape[1], grad.shape[1]
    groups, copies = row_groups(
        len(x) * down.tiles * across.tiles, outputs, torch.get_num_threads()
    )
    size = _room(inputs, down, across) + _room(outputs, down, across)
    totals, room = (
        x.new_empty(copies, len(transform), outputs * inputs),
        scratch(groups * copies * size),
    )
    launch(_sum_products, groups * copies, x, grad, room, totals, *cut, groups, size)
    taps = mixed_rows(transform.T.repeat(1, copies), totals.flatten(0, 1))
    return taps.view(g.rows, g.columns, outputs, inputs).permute(2, 3, 0, 1)


@jit
def _sum_products(
    part: int,
    parts: int,
    source: Address,
    grads: Address,
    room: Address,
    totals: Address,
    x: Layout,
    down: Axis,
    across: Axis,
    y: Layout,
    y_down: Axis,
    y_across: Axis,
    groups: int,
    size: int,
) -> None:
    first, last = share(x.images * down.tiles * across.tiles, 1, part // groups, parts // groups)
    top, bottom = share(y.channels, ROWS, part % groups, groups)
    inputs = _points(room + part * size, x.channels, down, across)
    after = inputs.start + _room(x.channels, down, across)
    outputs, own = _points(after, bottom - top, down, across), _narrowed(y, bottom - top)
    blocks, points = (last - first + _BLOCK - 1) // _BLOCK, down.points * across.points
    for number in range(blocks):
        start, stop = share(last - first, 1, number, blocks)
        to_points(source, x, down, across, first + start, first + stop, inputs)
        to_points(grads + top, own, y_down, y_across, first + start, first + stop, outputs)
        for point in range(points):
            a, b = outputs.start + point * outputs.step, inputs.start + point * inputs.step
            total = totals + ((part // groups * points + point) * y.channels + top) * x.channels
            pitches = outputs.pitch, inputs.pitch
            multiply_transposed(
                a, b, stop - start, pitches, total, bottom - top, x.channels, number > 0
            )
