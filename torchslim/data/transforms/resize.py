"""TensorFlow 1's resizing: no half-pixel shift and no antialiasing. PyTorch has no such mode."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

Taps = tuple[np.ndarray, np.ndarray]  # Weights indices and their weights, each [taps, outputs].
# From each output's source position and the step.
Method = Callable[[np.ndarray, np.float32], Taps]


def bilinear(source: np.ndarray, step: np.float32) -> Taps:
    floor = np.floor(source)
    return floor + np.array([[0], [1]]), np.stack([1 - (source - floor), source - floor])


def nearest(source: np.ndarray, step: np.float32) -> Taps:
    return np.floor(source)[None], np.ones((1, len(source)))


def bicubic(source: np.ndarray, step: np.float32) -> Taps:
    floor, offsets, a = np.floor(source), np.arange(-1, 3)[:, None], -0.75
    # TensorFlow's table has 1024 rows.
    d = np.abs(offsets - np.rint((source - floor) * 1024) / 1024)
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
    """Resizes channel-first pixels to float32 at `size`. Only the part `keep` is computed."""
    columns = resize_to_columns(planes.transpose(1, 2, 0), size, method, keep, mirror)
    width, channels, height = columns.shape
    return transposed(columns.view(width, -1)).view(channels, height, width).numpy()


def resize_to_columns(
    pixels: np.ndarray,
    size: tuple[int, int],
    method: Method,
    keep: tuple[slice, slice],
    mirror: bool,
) -> Tensor:
    """Resizes [height, width, channels] to float32 [width, channels, height].

    That is the order in which the work ends, and one transpose leads from it to either layout.
    """
    height, width, channels = pixels.shape
    down, across = taps_of(pixels, size, method, keep, mirror)
    if height > len(down.sources):  # Most rows are not read, and need not be converted.
        pixels = pixels[down.sources.numpy()]
        down = down._replace(sources=torch.arange(len(pixels)))
    table = torch.from_numpy(pixels.astype(np.float32, order="C").reshape(len(pixels), -1))
    table = across.mix(transposed(down.mix(table)).view(width, -1))
    return table.view(len(table), channels, -1)


def taps_of(
    pixels: np.ndarray,
    size: tuple[int, int],
    method: Method,
    keep: tuple[slice, slice],
    mirror: bool,
) -> tuple["_Mix", "_Mix"]:
    """What each output row, and then each output column, is a weighted sum of."""
    return (
        _taps(pixels.shape[0], size[0], method, keep[0].indices(size[0]), False),
        _taps(pixels.shape[1], size[1], method, keep[1].indices(size[1]), mirror),
    )


class _Mix(NamedTuple):
    """For each output row, the rows that it is a weighted sum of."""

    sources: Tensor
    starts: Tensor
    weights: Tensor

    def mix(self, table: Tensor) -> Tensor:
        # `embedding_bag` sums weighted rows in one pass, and alike on any number of threads.
        return torch.embedding_bag(
            table, self.sources, self.starts, per_sample_weights=self.weights
        )[0]


@functools.lru_cache(maxsize=4096)
def _taps(
    inputs: int, outputs: int, method: Method, part: tuple[int, int, int], mirror: bool
) -> _Mix:
    step, places = np.float32(inputs) / np.float32(outputs), np.arange(*part, dtype=np.float32)
    indices, weights = method((places[::-1] if mirror else places) * step, step)
    sources = indices.clip(0, inputs - 1).T.astype(np.int64).ravel()
    starts = np.arange(0, len(sources), len(indices))
    return _Mix(*map(torch.from_numpy, (sources, starts, weights.T.astype(np.float32).ravel())))


def transposed(table: Tensor) -> Tensor:
    """Transposes a matrix. A channel shuffle of one pixel is PyTorch's only vectorised way."""
    pixel = table.view(1, 1, 1, -1).permute(0, 3, 1, 2)
    return F.channel_shuffle(pixel, len(table)).reshape(table.shape[1], -1)
