"""Batch norm in training, with its clamp: two passes over the map each way, where PyTorch has five.

The first pass sums each segment of the batch's pixels, and the second writes the result.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchslim.fast import joining
from torchslim.fast.cpu import serves
from torchslim.fast.cpu.launch import Address, as_pixels, launch, layout_of
from torchslim.fast.cpu.product import share
from torchslim.fast.cpu.simd import (
    LANES,
    Vector,
    clamp,
    floats,
    inline,
    jit,
    load,
    store,
    where_less,
    zeros,
)
from torchslim.fast.rewriting import Pending, finish_and_join

_SEGMENT = 1024  # Pixels. Longer sums in float32 would lose digits.


class Rows(NamedTuple):
    """A map as a row of channels for each pixel."""

    start: Address
    pitch: int


class Affine(NamedTuple):
    """The output is `clamp((x - mean) * slope + beta, low, high)`."""

    mean: Address
    slope: Address
    beta: Address
    low: float
    high: float


def normalise_and_join(parts: Sequence[Pending]) -> Tensor:
    """Normalises and clamps each map that has a norm, and joins all along the channels."""
    if all(serves(part.map) and (part.plus is None or serves(part.plus)) for part in parts):
        return joining.normalise_and_join(_launch, parts)
    return finish_and_join(parts)


def _rows(x: Tensor) -> Any:
    return x, layout_of(x).pitch


def _launch(part: Pending, out: Tensor, saved: tuple[Tensor, Tensor] | None = None) -> Tensor:
    norm: Any = part.norm
    x, parts = as_pixels(part.map), torch.get_num_threads()
    for each in norm.weight, norm.bias, norm.running_mean, norm.running_var:
        if (each.shape, each.stride(), each.dtype) != (
            x.shape[1:2],
            (1,),
            x.dtype,
        ) or not each.is_cpu:
            raise RuntimeError(f"The batch norm does not fit {x.shape[1]} channels in float32.")
    pixels, channels = size = x.numel() // x.shape[1], x.shape[1]
    segments = min(-(-pixels // (_SEGMENT * parts)) * parts, pixels)
    sums = x.new_zeros(segments, 2, channels)
    if saved is None:
        launch(_moments, segments, _rows(x), *size, sums)
        stats = x.new_empty(3, channels)
        layer = norm.weight, norm.running_mean, norm.running_var, norm.momentum or 0.0, norm.eps
        launch(_statistics, 1, sums, segments, *size, *layer, stats)
        affine = stats, stats[2], norm.bias, *part.bounds
        plus = (None, 0) if part.plus is None else _rows(as_pixels(part.plus))
        launch(_normalise, parts, _rows(x), plus, _rows(out), *size, affine)
        return stats
    stats, grad, totals = saved[0], as_pixels(saved[1]), x.new_empty(2, channels)
    affine, means = (stats, stats[2], norm.bias, *part.bounds), x.new_empty(2, channels)
    launch(_sum_gradients, segments, _rows(x), _rows(grad), *size, affine, sums)
    launch(_total_gradients, 1, sums, segments, *size, stats, totals, means)
    launch(_pass_gradient, parts, _rows(x), _rows(grad), _rows(out), *size, affine, means)
    return totals


@jit
def _statistics(
    part: int,
    parts: int,
    moments: Address,
    segments: int,
    pixels: int,
    channels: int,
    gamma: Address,
    running_mean: Address,
    running_var: Address,
    momentum: float,
    epsilon: float,
    stats: Address,
) -> None:
    """Writes rows of the mean, 1 / deviation and slope, and moves the running statistics."""
    for c in range(channels):
        mean = squares = 0.0  # In float64.
        for n in range(segments):
            (first, last), own = share(pixels, 1, n, segments), floats(moments + 2 * n * channels)
            step = own[c] - mean
            mean += step * (last - first) / last
            squares += own[channels + c] + step * (own[c] - mean) * (last - first)
        scale, variance = (squares / pixels + epsilon) ** -0.5, squares / max(pixels - 1, 1)
        floats(stats)[c], floats(stats)[channels + c] = mean, scale
        floats(stats)[2 * channels + c] = scale * floats(gamma)[c]
        floats(running_mean)[c] += momentum * (mean - floats(running_mean)[c])
        floats(running_var)[c] += momentum * (variance - floats(running_var)[c])


@jit
def _total_gradients(
    part: int,
    parts: int,
    sums: Address,
    segments: int,
    pixels: int,
    channels: int,
    stats: Address,
    totals: Address,
    means: Address,
) -> None:
    """Writes beta's and gamma's gradients, and the two terms that the input's takes from them."""
    for c in range(channels):
        beta, gamma, scale = 0.0, 0.0, floats(stats)[channels + c]
        for n in range(segments):
            own = floats(sums + 2 * n * channels)
            beta, gamma = beta + own[c], gamma + own[channels + c] * scale
        floats(totals)[c], floats(totals)[channels + c] = beta, gamma
        floats(means)[c], floats(means)[channels + c] = beta / pixels, gamma * scale / pixels


@inline
def _at(rows: Rows, pixel: int, channel: int, count: int) -> Vector:
    return load(rows.start + pixel * rows.pitch + channel, zeros(LANES), count)


@inline
def _passed(grad: Vector, centred: Vector, a: Affine, channel: int, count: int) -> Vector:
    """The gradient, where the clamp lets it through."""
    y = centred * load(a.slope + channel, grad, count) + load(a.beta + channel, grad, count)
    return where_less(a.low, y, where_less(y, a.high, grad, 0), 0)


@jit
def _moments(part: int, parts: int, x: Rows, pixels: int, channels: int, sums: Address) -> None:
    """Welford's running mean and sum of squared deviations."""
    (first, last), means = share(pixels, 1, part, parts), sums + 2 * part * channels
    for pixel in range(first, last):
        weight = 1 / (pixel - first + 1)
        for c in range(0, channels, LANES):
            count, squares = channels - c, means + channels + c
            value = _at(x, pixel, c, count)
            old = load(means + c, value, count)
            new = old + (value - old) * weight
            store(means + c, new, count)
            store(squares, load(squares, value, count) + (value - old) * (value - new), count)


@jit
def _normalise(
    part: int, parts: int, x: Rows, plus: Rows, y: Rows, pixels: int, channels: int, a: Affine
) -> None:
    first, last = share(pixels, 1, part, parts)
    for pixel in range(first, last):
        for c in range(0, channels, LANES):
            count = channels - c
            value = _at(x, pixel, c, count)
            value -= load(a.mean + c, value, count)
            value = value * load(a.slope + c, value, count) + load(a.beta + c, value, count)
            if plus.start:
                value += _at(plus, pixel, c, count)
            store(y.start + pixel * y.pitch + c, clamp(value, a.low, a.high), count)


@jit
def _sum_gradients(
    part: int,
    parts: int,
    x: Rows,
    grads: Rows,
    pixels: int,
    channels: int,
    a: Affine,
    sums: Address,
) -> None:
    (first, last), plain = share(pixels, 1, part, parts), sums + 2 * part * channels
    for pixel in range(first, last):
        for c in range(0, channels, LANES):
            count, weighted = channels - c, plain + channels + c
            centred = _at(x, pixel, c, count) - load(a.mean + c, zeros(LANES), count)
            grad = _passed(_at(grads, pixel, c, count), centred, a, c, count)
            store(plain + c, load(plain + c, grad, count) + grad, count)
            store(weighted, load(weighted, grad, count) + grad * centred, count)


@jit
def _pass_gradient(
    part: int,
    parts: int,
    x: Rows,
    grads: Rows,
    out: Rows,
    pixels: int,
    channels: int,
    a: Affine,
    means: Address,
) -> None:
    first, last = share(pixels, 1, part, parts)
    for pixel in range(first, last):
        for c in range(0, channels, LANES):
            count = channels - c
            centred = _at(x, pixel, c, count) - load(a.mean + c, zeros(LANES), count)
            grad = _passed(_at(grads, pixel, c, count), centred, a, c, count)
            grad = (
                grad
                - load(means + c, grad, count)
                - centred * load(means + channels + c, grad, count)
            )
            store(out.start + pixel * out.pitch + c, grad * load(a.slope + c, grad, count), count)
