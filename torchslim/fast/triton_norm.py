# mypy: allow-untyped-defs
# Triton reads a kernel's annotations itself, and knows only its own.
"""Training-mode batch norm with its clamp, in Triton, on channels-last maps.

Inputs, outputs and gradients may be channel slices of wider maps, so a block's branches are
normalised straight into their joined output. Sums are added in a fixed order. In the kernels, a
map has M rows of C channels, and a program takes tiles of BM by BC.
"""

from functools import partial
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from torchslim.fast import joining
from torchslim.fast.rewriting import Pending
from torchslim.fast.triton_maps import MOST_PARTS, Tiling, clamp, load_tile, pixel_rows, store_tile

_CHANNELS_TOTALLED = 8


@triton.jit
def _normalise(x, stats, gamma, beta, columns, C):
    """Returns x at mean 0 and variance 1, the norm's output, and that output's slope in x."""
    inside = columns < C
    mean, inverse = tl.load(stats + columns, inside, 0.0), tl.load(stats + C + columns, inside, 0.0)
    scale, shift = tl.load(gamma + columns, inside, 0.0), tl.load(beta + columns, inside, 0.0)
    standard = (x - mean[None, :]) * inverse[None, :]
    return standard, standard * scale[None, :] + shift[None, :], inverse * scale


@triton.jit(do_not_specialize=["M", "P"])
def partial_sums(
    x, x_stride, grad, grad_stride, stats, gamma, beta, low, high, parts, M, C, P,
    BACKWARD: tl.constexpr, BM: tl.constexpr, BC: tl.constexpr,
):  # fmt: skip
    """Makes two sums for each channel, in P parts.

    Forward, they are of d and d * d, where d is x less its first row, which keeps them precise.
    Backward, they are of the gradient and of its product with the standardised x.
    """
    columns, part = tl.program_id(0) * BC + tl.arange(0, BC), tl.program_id(1)
    first, second = tl.zeros((BM, BC), tl.float32), tl.zeros((BM, BC), tl.float32)
    pivot = tl.load(x + columns, columns < C, 0.0).to(tl.float32)
    for start in range(part * BM, M, P * BM):
        rows = start + tl.arange(0, BM)
        mask = (rows < M)[:, None] & (columns < C)[None, :]
        values = load_tile(x, x_stride, rows, columns, mask)
        if BACKWARD:
            factor, y, _ = _normalise(values, stats, gamma, beta, columns, C)
            incoming = load_tile(grad, grad_stride, rows, columns, mask)
            term = tl.where((y > low) & (y < high), incoming, 0.0)
        else:
            term = tl.where(mask, values - pivot[None, :], 0.0)
            factor = term
        first += term
        second += term * factor
    tl.store(parts + part * 2 * C + columns, tl.sum(first, 0), columns < C)
    tl.store(parts + part * 2 * C + C + columns, tl.sum(second, 0), columns < C)


@triton.jit(do_not_specialize=["M", "P"])
def total_sums(
    x, parts, totals, running_mean, running_var, momentum, epsilon, M, C, P,
    BACKWARD: tl.constexpr, BP: tl.constexpr, BC: tl.constexpr,
):  # fmt: skip
    """Adds up the parts. Forward, it makes the mean and 1 / deviation, and updates the layer's."""
    columns, rows = tl.program_id(0) * BC + tl.arange(0, BC), tl.arange(0, BP)
    inside = columns < C
    mask = (rows < P)[:, None] & inside[None, :]
    first = tl.sum(load_tile(parts, 2 * C, rows, columns, mask), 0)
    second = tl.sum(load_tile(parts + C, 2 * C, rows, columns, mask), 0)
    if not BACKWARD:
        offset = first / M
        variance = tl.maximum(second / M - offset * offset, 0.0)
        first = offset + tl.load(x + columns, inside, 0.0).to(tl.float32)
        second = 1 / tl.sqrt(variance + epsilon)
        unbiased = variance * M / tl.maximum(M - 1, 1)
        old = tl.load(running_mean + columns, inside)
        tl.store(running_mean + columns, old + momentum * (first - old), inside)
        old = tl.load(running_var + columns, inside)
        tl.store(running_var + columns, old + momentum * (unbiased - old), inside)
    tl.store(totals + columns, first, inside)
    tl.store(totals + C + columns, second, inside)


@triton.jit(do_not_specialize=["M"])
def apply_sums(
    x, x_stride, other, other_stride, out, out_stride, stats, gamma, beta, low, high, totals, M, C,
    BACKWARD: tl.constexpr, ADDS: tl.constexpr, BM: tl.constexpr, BC: tl.constexpr,
):  # fmt: skip
    """Writes the output, plus `other` if it adds. Backward, `other` is the output's gradient."""
    blocks = tl.cdiv(C, BC)
    columns = tl.program_id(0) % blocks * BC + tl.arange(0, BC)
    rows = tl.program_id(0) // blocks * BM + tl.arange(0, BM)
    mask = (rows < M)[:, None] & (columns < C)[None, :]
    values = load_tile(x, x_stride, rows, columns, mask)
    standard, y, slope = _normalise(values, stats, gamma, beta, columns, C)
    if BACKWARD:
        plain = tl.load(totals + columns, columns < C, 0.0) / M
        weighted = tl.load(totals + C + columns, columns < C, 0.0) / M
        incoming = load_tile(other, other_stride, rows, columns, mask)
        passed = tl.where((y > low) & (y < high), incoming, 0.0)
        result = slope[None, :] * (passed - plain[None, :] - standard * weighted[None, :])
    else:
        if ADDS:
            y += load_tile(other, other_stride, rows, columns, mask)
        result = clamp(y, low, high)
    store_tile(out, out_stride, rows, columns, result, mask)


def _launch(part: Pending, out: Tensor, saved: tuple[Tensor, Tensor] | None = None) -> Tensor:
    """Runs the three kernels, forward or backward, as `joining.Launch` says."""
    norm: Any = part.norm
    x, out, backward = pixel_rows(part.map), pixel_rows(out), saved is not None
    (rows, channels), t, adds = x.shape, Tiling(*x.shape), part.plus is not None
    parts = x.new_empty(t.parts, 2, channels, dtype=torch.float32)
    totals = x.new_empty(2, channels, dtype=torch.float32)
    stats, other = saved or (totals, part.map if part.plus is None else part.plus)
    other = pixel_rows(other)
    maps = x, x.stride(0), other, other.stride(0)
    affine = stats, norm.weight, norm.bias, *part.bounds
    running = norm.running_mean, norm.running_var, float(norm.momentum or 0), norm.eps
    sizes = rows, channels, t.parts, backward
    partial_sums[t.blocks, t.parts](*maps, *affine, parts, *sizes, t.height // 2, t.width)
    total_sums[(triton.cdiv(channels, _CHANNELS_TOTALLED),)](
        x, parts, totals, *running, *sizes, MOST_PARTS, _CHANNELS_TOTALLED
    )
    apply_sums[t.tiles](
        *maps, out, out.stride(0), *affine, totals, *x.shape, backward, adds, t.height, t.width
    )
    return totals


normalise_and_join = partial(joining.normalise_and_join, _launch)
