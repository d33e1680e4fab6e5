"""The matrix product under every convolution, with its bias, sum and clamp.

A tile of the result, six rows by one panel of columns, stays in registers while it is summed. The
left matrix is a table of addresses, so the windows of a convolution are never copied out.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from torchslim.fast.cpu.launch import Address, launch
from torchslim.fast.cpu.simd import (
    LANES,
    Table,
    Vector,
    clamp,
    copy,
    floats,
    given_or,
    inline,
    jit,
    load,
    multiply_add,
    prefetch,
    store,
    table,
    width_of,
    zeros,
)

ROWS = 6
PANEL = 64 if LANES == 16 else 16  # A tile takes 24 of AVX-512's registers, or 12 of AVX2's.
_LINE = 16  # Floats in a line of the cache.
_LONGEST = 1024  # Longer sums are made in pieces, which stay in the cache and round less.
_MOST_ROWS = 384
_TWO, _THREE = 2 * LANES, 3 * LANES


class Left(NamedTuple):
    """Each row is `taps` runs of `depth` floats, which start at the table's addresses + `shift`."""

    table: Table
    shift: int
    rows: int
    taps: int
    depth: int
    step: int | None  # From one float of a run to the next, or None if they are side by side.


class Right(NamedTuple):
    start: Address
    pitch: int | None  # From row to row, or None for a matrix from `pack`.
    bias: Address


class Result(NamedTuple):
    start: Address
    pitch: int
    plus: Address  # A matrix that is added before the clamp. It may be the result itself.
    plus_pitch: int
    low: float
    high: float


@inline
def rounded_up(count: int, unit: int) -> int:
    return (count + unit - 1) // unit * unit


@inline
def share(count: int, unit: int, part: int, parts: int) -> tuple[int, int]:
    """The start and the end of one of `parts` nearly equal shares, cut at multiples of `unit`."""
    units = (count + unit - 1) // unit
    return units * part // parts * unit, min(units * (part + 1) // parts * unit, count)


def column_groups(rows: int, columns: int, parts: int, repeated: float) -> int:
    """Among how many groups of threads to share the columns. Each group shares out the rows.

    Every thread reads its part of the right matrix from memory, which costs as much as some rows
    more. It also prepares its part of the left one, which costs as much as `repeated` columns.
    """

    def cost(groups: int) -> float:
        most_rows = max(b - a for a, b in _shares(rows, ROWS, parts // groups))
        most_columns = max(b - a for a, b in _shares(columns, PANEL, groups))
        return (most_rows + 16) * (most_columns + repeated)

    return min((n for n in range(1, parts + 1) if parts % n == 0), key=cost)


def row_groups(depth: int, rows: int, parts: int) -> tuple[int, int]:
    """For `multiply_transposed`: how many threads share the rows, and how many the sum's terms.

    The first all prepare the same right matrix, and the second each need a copy of the result.
    """
    counts = (n for n in range(1, parts + 1) if parts % n == 0)
    groups = min(counts, key=lambda n: n * depth + 4 * rows * parts / n)
    return groups, min(parts // groups, depth)


def _shares(count: int, unit: int, parts: int) -> list[tuple[int, int]]:
    return [share(count, unit, part, parts) for part in range(parts)]


@jit
def multiply(
    a: Left, b: Right, c: Result, first: int, last: int, paired: bool | None = None
) -> None:
    """Computes the columns from `first`, which starts a panel, up to `last`.

    Unless `paired` is None, each float of `a` and `b` holds two terms in bf16.
    """
    for column in range(first, last, PANEL):
        count = min(last - column, PANEL)
        if count > PANEL - LANES:
            _multiply_panel(a, b, c, column, count, zeros(PANEL), paired)
        elif count > _TWO:
            _multiply_panel(a, b, c, column, count, zeros(_THREE), paired)
        elif count > LANES:
            _multiply_panel(a, b, c, column, count, zeros(_TWO), paired)
        else:
            _multiply_panel(a, b, c, column, count, zeros(LANES), paired)


@jit
def _multiply_panel(
    a: Left, b: Right, c: Result, column: int, count: int, zero: Vector, paired: bool | None
) -> None:
    width, last, length = width_of(zero), a.rows - 1, a.taps * a.depth
    # As constants these need no registers, of which the innermost loop has none to spare.
    step, pitch, is_packed = given_or(a.step, 1), given_or(b.pitch, width), not given_or(b.pitch, 0)
    panel = b.start + (column * length if is_packed else column)
    pieces = (length + _LONGEST - 1) // _LONGEST
    for piece in range(pieces):
        first, stop = share(length, 1, piece, pieces)
        bias = load(b.bias + column, zero, count) if b.bias and not piece else zero
        plus, plus_pitch = (c.start, c.pitch) if piece else (c.plus, c.plus_pitch)
        low, high = (c.low, c.high) if stop == length else (-math.inf, math.inf)
        result = Result(c.start, c.pitch, plus, plus_pitch, low, high)
        # While the first tiles use this piece of a packed matrix, the next one arrives.
        ahead = panel + stop * pitch
        end, start = ahead + (stop - first) * (PANEL - _LINE), divmod(first, a.depth)
        for row in range(0, a.rows, ROWS):
            s0 = s1 = s2 = s3 = s4 = s5 = bias
            weights, ahead, (tap, k), done = panel + first * pitch, min(ahead, end), start, first
            for n in range(row, min(row + ROWS, a.rows) if plus else 0):
                for line in range(0, width, _LINE):
                    prefetch(plus + n * plus_pitch + column + line)
            while done < stop:
                a0, a1 = _run(a, row, tap), _run(a, min(row + 1, last), tap)
                a2, a3 = _run(a, min(row + 2, last), tap), _run(a, min(row + 3, last), tap)
                a4, a5 = _run(a, min(row + 4, last), tap), _run(a, min(row + 5, last), tap)
                steps, k = min(a.depth - k, stop - done), k * step
                for _ in range(steps):
                    w = load(weights, zero, width)
                    s0 = multiply_add(s0, a0[k], w, paired)
                    s1 = multiply_add(s1, a1[k], w, paired)
                    s2 = multiply_add(s2, a2[k], w, paired)
                    s3 = multiply_add(s3, a3[k], w, paired)
                    s4 = multiply_add(s4, a4[k], w, paired)
                    s5 = multiply_add(s5, a5[k], w, paired)
                    if is_packed:
                        prefetch(ahead)
                    k, weights, ahead = k + step, weights + pitch, ahead + _LINE
                tap, k, done = tap + 1, 0, done + steps
            _finish(result, row, last, column, count, s0)
            _finish(result, row + 1, last, column, count, s1)
            _finish(result, row + 2, last, column, count, s2)
            _finish(result, row + 3, last, column, count, s3)
            _finish(result, row + 4, last, column, count, s4)
            _finish(result, row + 5, last, column, count, s5)


@inline
def _run(a: Left, row: int, tap: int) -> Table:
    return floats(a.table[row * a.taps + tap] + a.shift)


@inline
def _finish(c: Result, row: int, last: int, column: int, count: int, total: Vector) -> None:
    if row <= last:
        if c.plus:
            total += load(c.plus + row * c.plus_pitch + column, total, count)
        if c.low > -math.inf:
            total = clamp(total, c.low, c.high)
        store(c.start + row * c.pitch + column, total, count)


@jit
def multiply_transposed(
    a: Address,
    b: Address,
    depth: int,
    pitches: tuple[int, int],
    c: Address,
    rows: int,
    columns: int,
    adds: bool,
) -> None:
    """Sets or adds to the contiguous `c` the product of `a`'s transpose and `b`."""
    starts, blocks = table(_MOST_ROWS), (rows + _MOST_ROWS - 1) // _MOST_ROWS
    for row in range(_MOST_ROWS):
        starts[row] = a + row
    for block in range(blocks):
        first, last = share(rows, ROWS, block, blocks)
        target = c + first * columns
        result = Result(target, columns, target if adds else 0, columns, -math.inf, math.inf)
        multiply(
            Left(starts, first, last - first, 1, depth, pitches[0]),
            Right(b, pitches[1], 0),
            result,
            0,
            columns,
        )


def mixed_rows(small: Tensor, wide: Tensor) -> Tensor:
    """`small @ wide` for contiguous matrices, in full float32 whatever PyTorch is set to."""
    (rows, depth), columns = small.shape, wide.shape[1]
    assert (
        rows <= _MOST_ROWS and depth == len(wide) and small.is_contiguous() and wide.is_contiguous()
    )
    result = wide.new_empty(rows, columns)
    launch(_mix_rows, torch.get_num_threads(), small, wide, result, rows, depth, columns)
    return result


@jit
def _mix_rows(
    part: int, parts: int, a: Address, b: Address, c: Address, rows: int, depth: int, columns: int
) -> None:
    starts, (first, last) = table(_MOST_ROWS), share(columns, PANEL, part, parts)
    for row in range(rows):
        starts[row] = a + row * depth
    result = Result(c, columns, 0, 0, -math.inf, math.inf)
    multiply(Left(starts, 0, rows, 1, depth, None), Right(b, columns, 0), result, first, last)


@inline
def pitch_for(count: int) -> int:
    """An odd number of lines, so that rows do not all compete for one set of the cache."""
    return rounded_up(count, _LINE) | _LINE


def pack(matrices: Tensor, backwards: bool = False) -> Tensor:
    """Lays float32 [matrices, taps, depth, columns] out panel by panel, a row for each matrix.

    `backwards` reverses the order of the matrices and of the taps.
    """
    count, taps, depth, columns = matrices.shape
    packed = matrices.new_empty(count, taps * depth * rounded_up(columns, LANES))
    sizes, steps = _Four(*matrices.shape), _Four(*matrices.stride())
    if backwards:
        matrices, steps = matrices[-1, -1], steps._replace(matrix=-steps.matrix, tap=-steps.tap)
    launch(_pack, torch.get_num_threads(), matrices, packed, sizes, steps)
    return packed


class _Four(NamedTuple):
    matrix: int
    tap: int
    row: int
    column: int


@jit
def _pack(part: int, parts: int, source: Address, target: Address, n: _Four, step: _Four) -> None:
    padded, panels = rounded_up(n.column, LANES), rounded_up(n.column, PANEL) // PANEL
    first, last = share(panels * n.matrix * n.tap, 1, part, parts)
    for task in range(first, last):
        column, matrix, tap = (
            task // (n.matrix * n.tap) * PANEL,
            task // n.tap % n.matrix,
            task % n.tap,
        )
        width, count = min(padded - column, PANEL), min(n.column - column, PANEL)
        old = source + matrix * step.matrix + tap * step.tap + column * step.column
        new = target + ((matrix * padded + column) * n.tap + tap * width) * n.row
        if step.column == 1:
            for i in range(n.row):
                copy(old + i * step.row, new + i * width, count)
                copy(0, new + i * width + count, width - count)
            continue
        for top in range(0, n.row, _LINE):  # Whole lines are read.
            for j in range(width):
                line, step_down = floats(old + min(j, count - 1) * step.column), step.row
                for i in range(top, min(top + _LINE, n.row)):
                    floats(new + j)[i * width] = line[i * step_down]
