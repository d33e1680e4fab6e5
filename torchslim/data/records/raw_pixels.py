"""Works out how bare pixels are stored: their dtype, their shape and their range."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from torchslim.errors import DataError, UsageError
from torchslim.io.example import Features, kind_of, numbers_of, values_of
from torchslim.io.records import BadRecord
from torchslim.settings.data import DataSettings

_USUAL_RANGES = (0.0, 1.0), (-0.5, 0.5), (-1.0, 1.0), (0.0, 255.0)
_SIZE_WORDS = {
    "height": ("height", "rows", "h"),
    "width": ("width", "cols", "columns", "w"),
    "channels": ("depth", "channels", "channel", "c"),
    "shape": ("shape",),
}


@dataclass(frozen=True)
class RawPixels:
    key: str
    dtype: str
    size_keys: dict[str, str]  # Where each record states its own size.
    shape: tuple[int, ...] | None  # Else the shape of all. -1 channels means what is left.
    channels_first: bool = False
    pixel_range: tuple[float, float] = (0, 255)

    def values(self, features: Features) -> np.ndarray:
        stored = values_of(features, self.key)
        if kind_of(features, self.key) != "bytes_list":
            return np.array(stored, self.dtype)
        if len(stored) != 1 or len(stored[0]) % np.dtype(self.dtype).itemsize:
            raise BadRecord(f"{self.key} does not hold {self.dtype} pixels")
        return np.frombuffer(stored[0], self.dtype)

    def pixels(self, features: Features) -> np.ndarray:
        values, shape = self.values(features), self.shape or _stated_shape(features, self.size_keys)
        if not _holds(shape, values.size):
            raise BadRecord(
                f"{values.size} {self.dtype} values do not make a {_words(shape)} image"
            )
        pixels = values.reshape(shape)
        pixels = pixels.transpose(1, 2, 0) if self.channels_first else pixels
        low, high = self.pixel_range
        if (self.dtype, low, high) == ("uint8", 0, 255):
            return pixels
        scaled = (pixels.astype(np.float32) - low) / (high - low)
        if not (scaled.min() > -0.01 and scaled.max() < 1.01):
            raise BadRecord(f"its pixels leave the range {low:g} to {high:g} (see --pixel_range)")
        return scaled.clip(0, 1)

    def __str__(self) -> str:
        size = (
            _words(self.shape) if self.shape else "sized by " + ", ".join(self.size_keys.values())
        )
        low, high = self.pixel_range
        return f"raw {self.dtype} pixels from {low:g} to {high:g}, {size}"


def size_keys_of(features: Features) -> dict[str, str]:
    found: dict[str, str] = {}
    for key in sorted(features, key=lambda key: (not key.startswith("image"), len(key), key)):
        word = re.split(r"[/_ ]", key.lower())[-1]
        for role, words in _SIZE_WORDS.items():
            if word in words and kind_of(features, key) == "int64_list":
                found.setdefault(role, key)
    return found


def infer_raw_pixels(samples: Sequence[Features], key: str, options: DataSettings) -> RawPixels:
    samples = [each for each in samples if kind_of(each, key) == kind_of(samples[0], key)]
    if not all(values_of(each, key) for each in samples):
        raise BadRecord(f"its {key} is empty")
    size_keys = size_keys_of(samples[0])
    given = parse_numbers(options.image_shape, "--image_shape", (2, 3))
    shape = (*map(int, given), -1)[:3] if given else None
    if not shape and "shape" not in size_keys and not {"height", "width"} <= size_keys.keys():
        size_keys = {}
    stated = shape or (_stated_shape(samples[0], size_keys) if size_keys else None)
    dtype = options.image_dtype or _infer_dtype(samples, key, stated)
    values = [RawPixels(key, dtype, {}, None).values(features) for features in samples]
    if stated is None:
        shape = _infer_square(values, key)
    elif not _holds(stated, values[0].size):
        raise DataError(
            f"{key} holds {values[0].size} {dtype} values, which do not make a {_words(stated)} "
            "image. Pass --image_shape and --image_dtype."
        )
    channels_first = bool(given and len(given) == 3 and given[0] <= 4 < given[2])
    return RawPixels(key, dtype, size_keys, shape, channels_first, _range(values, key, options))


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


def _stated_shape(features: Features, size_keys: dict[str, str]) -> tuple[int, ...]:
    roles = ["shape"] if "shape" in size_keys else ["height", "width", "channels"]
    stated = (numbers_of(features, size_keys[role]) for role in roles if role in size_keys)
    sizes = [size for values in stated for size in values]
    if len(sizes) not in (2, 3) or not all(isinstance(size, int) for size in sizes):
        raise BadRecord(f"its size, {sizes[:5]}, is not a height, a width and perhaps channels")
    return (*sizes, -1)[:3]


def _holds(shape: tuple[int, ...], count: int) -> bool:
    if len(shape) != 3 or min(shape[:2]) < 1 or not count:
        return False
    return count % (shape[0] * shape[1]) == 0 if shape[2] == -1 else count == math.prod(shape)


def _words(shape: tuple[int, ...]) -> str:
    return "x".join(str(size) for size in shape if size != -1)


def _infer_dtype(samples: Sequence[Features], key: str, shape: tuple[int, ...] | None) -> str:
    kind = kind_of(samples[0], key)
    if kind != "bytes_list":
        return "float32" if kind == "float_list" else "int64"
    blobs = [blob for features in samples for blob in values_of(features, key)[:1]]
    for dtype in "int64", "int32", "float32", "float64":
        width = np.dtype(dtype).itemsize
        if any(len(blob) % width for blob in blobs):
            continue
        if shape is None or _holds(shape, len(blobs[0]) // width):
            if _plausible(np.concatenate([np.frombuffer(blob, dtype) for blob in blobs])):
                return dtype
            if shape and shape[2] > 0 and dtype.startswith("float"):
                return dtype  # The sizes leave no other reading.
    if shape and shape[2] == -1 and len(blobs[0]) == 2 * shape[0] * shape[1]:
        raise DataError(f"{key} has two bytes a pixel. Pass --image_dtype or --image_shape.")
    return "uint8"


def _plausible(values: np.ndarray) -> bool:
    """Bytes read as the wrong type make huge, tiny or non-finite numbers."""
    with np.errstate(invalid="ignore"):
        sizes = np.abs(values[values != 0])
    if not sizes.size:
        return False
    if values.dtype.kind == "i":
        return bool(values.min() >= 0 and values.max() <= 255)
    if values.dtype == np.float32 and not values[::2].view(np.uint32).any():
        return False  # Whole numbers in float64 look like this.
    return bool(np.all(sizes < 1e6) and np.mean(sizes < 1e-9) < 0.001)


def _infer_square(values: list[np.ndarray], key: str) -> tuple[int, ...]:
    count = values[0].size
    shapes = [(side, side, c) for c in (1, 3) if (side := math.isqrt(count // c)) ** 2 * c == count]
    if shapes and all(image.size == count for image in values):
        # Neighbouring rows are alike, so the true row length gives the smallest differences.
        images = np.stack(values[:16]).astype(np.float32)
        row = shapes[0][1] * shapes[0][2]
        rivals = [n for n in range(max(row // 4, 5), row * 4) if count % n == 0 and n < count]
        roughness = {n: np.abs(images[:, n:] - images[:, :-n]).mean() for n in [row, *rivals]}
        if min(roughness.values()) >= 0.8 * roughness[row]:
            return shapes[0]
    raise DataError(
        f"{key} holds {count} {values[0].dtype} values with no size beside them, and they do not "
        "look like a square image. Pass --image_shape=HEIGHT,WIDTH,CHANNELS."
    )


def _range(values: list[np.ndarray], key: str, options: DataSettings) -> tuple[float, float]:
    if given := parse_numbers(options.pixel_range, "--pixel_range", (2,)):
        if given[0] >= given[1]:
            raise UsageError("--pixel_range is LOW,HIGH with LOW below HIGH.")
        return given[0], given[1]
    if values[0].dtype == np.uint8:
        return 0, 255
    least, most = min(v.min() for v in values), max(v.max() for v in values)
    for low, high in _USUAL_RANGES if values[0].dtype.kind == "f" else _USUAL_RANGES[-1:]:
        if low - 0.005 <= least and (high - low) / 8 + low <= most <= high + 0.005:
            return low, high
    raise DataError(
        f"The pixels in {key} run from {least:g} to {most:g}, which is no usual range. "
        "Pass --pixel_range=LOW,HIGH."
    )
