"""Winograd's transforms, which take tiles of a map to their values at a few points, and back.

Each is a small matrix that is applied down a strip of tiles, and then across it.
"""

import functools
from typing import NamedTuple

import numpy as np

from torchslim.fast.cpu.launch import Address, Layout
from torchslim.fast.cpu.simd import LANES, Table, copy, inline, jit, linear_maps, table

# For each kernel length: the outputs in a tile, and the interpolation points, each taken with
# both signs, that magnify rounding the least.
SCHEMES = {3: (4, (0, 0.6875, 1.5)), 5: (4, (0, 0.5, 1, 2)), 7: (3, (0.25, 0.6875, 1.125, 2))}
INPUT, OUTPUT, GRADIENT = range(3)  # The gradient's transform is the transpose of the output's.
STRIP = 8  # Tiles.
_MOST_POINTS = 9


@functools.cache
def matrices(length: int) -> tuple[np.ndarray, ...]:
    """Toom-Cook's transforms of the input, the kernel and the output along one axis."""
    if length == 1:
        return (np.ones((1, 1)),) * 3
    outputs, magnitudes = SCHEMES[length]
    points = np.unique([sign * each for each in magnitudes for sign in (1, -1)])

    def values(terms: int) -> np.ndarray:  # Of a polynomial at the points, and at infinity.
        return np.vstack([np.vander(points, terms, increasing=True), np.eye(terms)[-1]])

    into = np.linalg.inv(values(outputs + length - 1)).T.round(12)
    return into, values(length), values(outputs).T


_apply = linear_maps(
    [each for into, _, out in map(matrices, SCHEMES) for each in (into, out, out.T)]
)


class Axis(NamedTuple):
    """How one axis of a map is cut into tiles and transformed."""

    matrix: int
    stride: int  # From tile to tile.
    span: int  # The pixels in a tile.
    points: int
    pad: int
    tiles: int


def axis(kind: int, length: int, outputs: int, pad: int = 0) -> Axis:
    """For a kernel of this length, where the convolution has so many outputs."""
    stride, points = matrices(length)[2].shape
    number = 3 * list(SCHEMES).index(length) + kind if length > 1 else -1
    return Axis(
        number, stride, points if kind == INPUT else stride, points, pad, -(-outputs // stride)
    )


class Points(NamedTuple):
    """For each point, a matrix with a row of channels for each tile."""

    start: Address
    step: int  # From point to point.
    pitch: int
    strip: Address  # Room for one strip between the two passes.


@inline
def strip_pixels(down: Axis, across: Axis) -> int:
    return down.points * (STRIP * across.stride + across.points)


@jit
def _mix(
    matrix: int,
    sources: Table,
    source_pitch: int,
    targets: Table,
    target_pitch: int,
    count: int,
    channels: int,
    finish: tuple[Address, float, float],
) -> None:
    bias, low, high = finish
    for n in range(count):
        for c in range(0, channels, LANES):
            old, new = n * source_pitch + c, n * target_pitch + c
            _apply(
                matrix, sources, old, targets, new, channels - c, bias + c if bias else 0, low, high
            )


@inline
def _strip(tile: int, last: int, down: Axis, across: Axis) -> tuple[int, int, int, int]:
    """The image, the top and the left of a tile, and how many tiles its strip takes from there."""
    line, column = divmod(tile, across.tiles)
    image, row = divmod(line, down.tiles)
    count = min(across.tiles - column, last - tile, STRIP * 4 // across.stride)
    return image, row * down.stride - down.pad, column * across.stride - across.pad, count


@jit
def to_points(
    source: Address, x: Layout, down: Axis, across: Axis, first: int, last: int, p: Points
) -> None:
    """Transforms a run of the batch's tiles."""
    sources, targets, tile, plain = table(_MOST_POINTS), table(_MOST_POINTS), first, (0, 0.0, 0.0)
    while tile < last:
        image, top, left, count = _strip(tile, last, down, across)
        width, row = (count - 1) * across.stride + across.span, p.start + (tile - first) * p.pitch
        start, stop, tile = max(-left, 0), min(width, x.width - left), tile + count
        corner = source + image * x.image_step + top * x.row_step + (left + start) * x.pitch
        for i in range(down.span):
            sources[i] = corner + i * x.row_step if 0 <= top + i < x.height else 0
        for i in range(down.points):
            line = row + i * p.step if across.points == 1 else p.strip + i * width * p.pitch
            targets[i] = line + start * p.pitch
            copy(0, line, start * p.pitch)
            copy(0, line + stop * p.pitch, (width - stop) * p.pitch)
        _mix(down.matrix, sources, x.pitch, targets, p.pitch, stop - start, x.channels, plain)
        for i in range(down.points if across.points > 1 else 0):
            for j in range(across.points):
                sources[j] = p.strip + (i * width + j) * p.pitch
                targets[j] = row + (i * across.points + j) * p.step
            _mix(
                across.matrix,
                sources,
                across.stride * p.pitch,
                targets,
                p.pitch,
                count,
                x.channels,
                plain,
            )


@jit
def from_points(
    target: Address,
    y: Layout,
    down: Axis,
    across: Axis,
    first: int,
    last: int,
    p: Points,
    finish: tuple[Address, float, float],
) -> None:
    """Transforms a run of tiles back into pixels, then adds a bias and clamps."""
    sources, targets, tile, plain = table(_MOST_POINTS), table(_MOST_POINTS), first, (0, 0.0, 0.0)
    while tile < last:
        image, top, left, count = _strip(tile, last, down, across)
        width, row, tile = count * across.stride, p.start + (tile - first) * p.pitch, tile + count
        for i in range(down.points if across.points > 1 else 0):
            for j in range(across.points):
                sources[j] = row + (i * across.points + j) * p.step
                targets[j] = p.strip + (i * width + j) * p.pitch
            _mix(
                across.matrix,
                sources,
                p.pitch,
                targets,
                across.stride * p.pitch,
                count,
                y.channels,
                plain,
            )
        corner = target + image * y.image_step + top * y.row_step + left * y.pitch
        for i in range(down.points):
            sources[i] = row + i * p.step if across.points == 1 else p.strip + i * width * p.pitch
            targets[i] = corner + i * y.row_step if top + i < y.height else 0
        _mix(
            down.matrix,
            sources,
            p.pitch,
            targets,
            y.pitch,
            min(width, y.width - left),
            y.channels,
            finish,
        )
