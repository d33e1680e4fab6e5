"""Which values are black and white in images of more than 8 bits, or of floats."""

import math
import re

import numpy as np

from torchslim.errors import DataError, UsageError

Range = tuple[float, float]

_OF_FLOATS = (0.0, 1.0), (-0.5, 0.5), (-1.0, 1.0)
_OF_INTEGERS = tuple((0.0, 2.0**bits - 1) for bits in (8, 10, 12, 14, 16))


def usual_range(least: float, most: float, of_floats: bool) -> Range | None:
    """The narrowest of the usual ranges that holds these values, if they reach well into it."""
    for low, high in (*_OF_FLOATS, *_OF_INTEGERS) if of_floats else _OF_INTEGERS:
        if low - 0.005 <= least and (high - low) / 8 + low <= most <= high + 0.005:
            return low, high
    return None


def range_of_files(least: float, most: float, of_floats: bool) -> Range:
    """A usual range, unless the values fill so little of it that they would have no contrast."""
    usual = usual_range(least, most, of_floats)
    if usual and (most == least or most - least >= (usual[1] - usual[0]) / 8):
        return usual
    return (least, most) if most > least else (min(least, 0), max(most, 1))


def require_within(stored: Range, least: float, most: float, what: object) -> Range:
    """Refuses values that plainly are not on the scale that a model was trained on."""
    low, high = stored
    margin = (high - low) / 2
    if least < low - margin or most > high + margin or (0 < most <= 1 and high >= 255):
        raise DataError(
            f"The pixels of {what} run from {least:g} to {most:g}, and the model was trained on "
            f"{low:g} to {high:g}. Say what is black and white here with --pixel_range=LOW,HIGH."
        )
    return stored


def extremes(values: np.ndarray) -> Range:
    """The least and the greatest finite value."""
    finite = values[np.isfinite(values)] if values.dtype.kind == "f" else values
    return (float(finite.min()), float(finite.max())) if finite.size else (0, 0)


def scaled(values: np.ndarray, pixel_range: Range) -> np.ndarray:
    """Takes values to float32 from 0 to 1. A NaN, which marks a missing value, becomes black."""
    low, high = pixel_range
    return np.nan_to_num((values.astype(np.float32) - low) / (high - low)).clip(0, 1)


def parse_range(text: str | None) -> Range | None:
    """Reads `--pixel_range`."""
    if not (given := parse_numbers(text, "--pixel_range", (2,))):
        return None
    if given[0] >= given[1]:
        raise UsageError("--pixel_range is LOW,HIGH with LOW below HIGH.")
    return given[0], given[1]


def parse_numbers(text: str | None, flag: str, counts: tuple[int, ...]) -> list[float]:
    if text is None:
        return []
    try:
        numbers = [float(part) for part in re.split(r"[x,;\s]+", text.strip("()[] ").lower())]
    except ValueError:
        numbers = []
    if len(numbers) not in counts or not all(map(math.isfinite, numbers)):
        how_many = " or ".join(map(str, counts))
        raise UsageError(f"{flag} takes {how_many} numbers with commas between, not {text!r}.")
    return numbers
