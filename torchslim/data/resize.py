"""TensorFlow 1's resizing: no half-pixel shift and no antialiasing. PyTorch has no such mode."""

import functools
from collections.abc import Callable

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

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
    mirror: bool = False,
) -> np.ndarray:
    """Channel-first pixels to float32 at `size`. Only the part `keep` is computed."""
    channels, height, width = planes.shape
    rows, down = _taps(height, size[0], method, keep[0].indices(size[0]))
    columns, across = _taps(width, size[1], method, keep[1].indices(size[1]))
    if mirror:
        columns, across = columns.flip(0), across.flip(0)
    pixels = planes.transpose(1, 2, 0)  # The order that decoders give, so this copies nothing.
    if height > rows.numel():
        pixels, rows = pixels[rows.flatten().numpy()], torch.arange(rows.numel()).view_as(rows)
    table = torch.from_numpy(pixels.astype(np.float32, order="C")).flatten(1)
    # `embedding_bag` sums weighted rows in one pass, and alike on any number of threads.
    table = F.embedding_bag(rows, table, mode="sum", per_sample_weights=down)
    table = F.embedding_bag(
        columns, _transposed(table).view(width, -1), mode="sum", per_sample_weights=across
    )
    return _transposed(table).view(channels, len(rows), len(columns)).numpy()


@functools.lru_cache(maxsize=4096)
def _taps(
    inputs: int, outputs: int, method: Method, part: tuple[int, int, int]
) -> tuple[Tensor, Tensor]:
    step = np.float32(inputs) / np.float32(outputs)
    indices, weights = method(np.arange(*part, dtype=np.float32) * step, step)
    indices = indices.clip(0, inputs - 1).T.astype(np.int64, order="C")
    return torch.from_numpy(indices), torch.from_numpy(weights.T.astype(np.float32, order="C"))


def _transposed(table: Tensor) -> Tensor:
    """A channel shuffle of one pixel is a transpose, and has PyTorch's only vectorised one."""
    pixel = table.view(1, 1, 1, -1).permute(0, 3, 1, 2)
    return F.channel_shuffle(pixel, len(table)).reshape(table.shape[1], -1)
