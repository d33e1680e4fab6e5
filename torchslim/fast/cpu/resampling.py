"""Resizes 8-bit RGB pixels and normalises them in one pass, where PyTorch's operators make six."""

from typing import NamedTuple

import numpy as np
from torch import Tensor

from torchslim.fast.cpu.launch import Address, launch, scratch
from torchslim.fast.cpu.simd import floats, integers, jit, octets


class Taps(NamedTuple):
    """Two sources and two weights for each output along an axis."""

    sources: Address
    weights: Address
    outputs: int


def can_resample(pixels: np.ndarray, out: Tensor) -> bool:
    return (
        pixels.dtype == np.uint8
        and pixels.strides[1:] == (3, 1)
        and pixels.shape[2] == 3
        and out.is_contiguous()
    )


def resample(
    pixels: np.ndarray,
    down: tuple[Tensor, Tensor],
    across: tuple[Tensor, Tensor],
    scale: float,
    offsets: Tensor,
    out: Tensor,
) -> None:
    """Writes `offsets + scale * resized` into `out`, which is float32 [height, width, 3].

    Each axis has its sources, which must lie within the image, and their weights.
    """
    height, width, _ = out.shape
    assert (len(down[0]), len(across[0]), len(offsets)) == (2 * height, 2 * width, 3 * width)
    length, taps = pixels.shape[1] * 3, ((*down, height), (*across, width))
    source = pixels.ctypes.data, pixels.strides[0], length
    launch(_resample, 1, *source, *taps, scale, offsets, scratch(length), out)


@jit
def _resample(
    part: int,
    parts: int,
    source: int,
    row_step: int,
    length: int,
    down: Taps,
    across: Taps,
    scale: float,
    offsets: Address,
    room: Address,
    target: Address,
) -> None:
    rows, row_weights = integers(down.sources), floats(down.weights)
    columns, column_weights = integers(across.sources), floats(across.weights)
    line, shifts, factor = floats(room), floats(offsets), np.float32(scale)
    for i in range(down.outputs):
        upper, lower = (
            octets(source + rows[2 * i] * row_step),
            octets(source + rows[2 * i + 1] * row_step),
        )
        a, b = row_weights[2 * i], row_weights[2 * i + 1]
        for k in range(length):
            line[k] = a * np.float32(upper[k]) + b * np.float32(lower[k])
        out = floats(target + i * across.outputs * 3)
        for j in range(across.outputs):
            near, far = 3 * columns[2 * j], 3 * columns[2 * j + 1]
            a, b = column_weights[2 * j], column_weights[2 * j + 1]
            for c in range(3):
                out[3 * j + c] = shifts[3 * j + c] + factor * (
                    a * line[near + c] + b * line[far + c]
                )
