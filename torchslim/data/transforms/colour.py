"""TensorFlow's colour adjustments, on channel-first floats. None of them clips its result."""

import numpy as np

_TINY = np.float32(1e-12)


def grey(planes: np.ndarray) -> np.ndarray:
    red, green, blue = planes.astype(np.float32, copy=False)
    return (0.2989 * red + 0.587 * green + 0.114 * blue)[None]


def brightness(planes: np.ndarray, delta: float) -> np.ndarray:
    return planes + delta


def contrast(planes: np.ndarray, factor: float) -> np.ndarray:
    mean = planes.mean((1, 2), keepdims=True)
    return (planes - mean) * factor + mean


def saturation(planes: np.ndarray, factor: float) -> np.ndarray:
    """Scaling HSV's S moves each channel away from the largest, until the smallest is zero."""
    if len(planes) != 3:
        return planes
    value = planes.max(0)
    room = value / np.maximum(value - planes.min(0), _TINY)
    return value - (value - planes) * room.clip(0, factor)


def hue(planes: np.ndarray, delta: float) -> np.ndarray:
    if len(planes) != 3:
        return planes
    red, green, blue = planes
    value = planes.max(0)
    chroma = value - planes.min(0)
    sixths = np.select(
        [value == red, value == green],
        [green - blue, blue - red + 2 * chroma],
        red - green + 4 * chroma,
    ) / np.maximum(chroma, _TINY)
    place = (sixths + 6 * delta + np.array([5, 3, 1], np.float32)[:, None, None]) % 6
    return value - chroma * np.minimum(place, 4 - place).clip(0, 1)
