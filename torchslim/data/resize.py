"""TensorFlow 1's resizing: no half-pixel shift and no antialiasing. PyTorch has no such mode."""

from collections.abc import Callable

import numpy as np

Taps = tuple[np.ndarray, np.ndarray]  # Source indices and their weights, each [taps, outputs].
Method = Callable[
    [np.ndarray, np.float32], Taps
]  # From each output's source position and the step.


def bilinear(source: np.ndarray, step: np.float32) -> Taps:
    floor = np.floor(source)
    return floor + np.array([[0], [1]]), np.stack([1 - (source - floor), source - floor])


def nearest(source: np.ndarray, step: np.float32) -> Taps:
    return np.floor(source)[None], np.ones((1, len(source)))


def bicubic(source: np.ndarray, step: np.float32) -> Taps:
    floor, offsets, a = np.floor(source), np.arange(-1, 3)[:, None], -0.75
    d = np.abs(
        offsets - np.rint((source - floor) * 1024) / 1024
    )  # TensorFlow's table has 1024 rows.
    near, far = ((a + 2) * d - (a + 3)) * d * d + 1, ((a * d - 5 * a) * d + 8 * a) * d - 4 * a
    return floor + offsets, np.where(d <= 1, near, far)


def area(source: np.ndarray, step: np.float32) -> Taps:
    indices = np.floor(source) + np.arange(int(np.ceil(step)) + 1)[:, None]
    covered = np.minimum(indices + 1, source + step) - np.maximum(indices, source)
    return indices, covered.clip(0) / step


METHODS: tuple[Method, ...] = bilinear, nearest, bicubic, area


def resize(
    planes: np.ndarray,
    size: tuple[int, int],
    method: Method = bilinear,
    keep: tuple[slice, slice] = (slice(None), slice(None)),
) -> np.ndarray:
    """Channel-first pixels to float32 at `size`. Only the part `keep` is computed."""
    for axis, length, part in zip((1, 2), size, keep, strict=True):
        step = np.float32(planes.shape[axis]) / np.float32(length)
        positions = np.arange(*part.indices(length), dtype=np.float32) * step
        indices, weights = method(positions, step)
        indices = indices.clip(0, planes.shape[axis] - 1).astype(np.intp)
        weights = weights.astype(np.float32)[..., None] if axis == 1 else weights.astype(np.float32)
        total = planes.take(indices[0], axis) * weights[0]
        for index, weight in zip(indices[1:], weights[1:], strict=True):
            total += planes.take(index, axis) * weight
        planes = total
    return planes
