"""Works out how bare pixels are stored: their dtype, their shape, their order and their range."""

import io
import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from google.protobuf.message import DecodeError

from torchslim.data.transforms.images import SUFFIXES
from torchslim.data.transforms.pixel_range import (
    Range,
    extremes,
    parse_numbers,
    parse_range,
    require_within,
    scaled,
    usual_range,
)
from torchslim.errors import DataError
from torchslim.io import protos
from torchslim.io.dtypes import DTYPE_OF_NUMBER
from torchslim.io.example import Features, kind_of, numbers_of, values_of
from torchslim.io.records import BadRecord
from torchslim.settings.data import DataSettings

_SIZE_WORDS = {
    "height": ("height", "rows", "h"),
    "width": ("width", "cols", "columns", "w"),
    "channels": ("depth", "channels", "channel", "c"),
    "shape": ("shape",),
}
_PATH = re.compile(rf"[^\0-\x1f]*({'|'.join(map(re.escape, SUFFIXES))})|\w+://[!-~]+", re.I)
_BASE64_STARTS = b"/9j/", b"_9j_", b"iVBORw0K", b"data:image/"
_CLEARLY_SMOOTHER = 0.75


@dataclass(frozen=True)
class RawPixels:
    """How a feature's values make an image."""

    key: str
    dtype: str
    size_keys: dict[str, str]  # Where each record states its own size.
    shape: tuple[int, ...] | None = None  # Else the shape of all. -1 channels means what is left.
    layout: str = "stated"  # Or `planes`, or `swapped`.
    pixel_range: Range = (0, 255)
    is_array: bool = False  # Whether each value is a serialised array, with its own shape.

    def stored(self, features: Features) -> np.ndarray:
        """A record's values, shaped only if they are a serialised array."""
        stored = values_of(features, self.key)
        if kind_of(features, self.key) != "bytes_list":
            return np.array(stored, self.dtype)
        if self.is_array and len(stored) == 1 and (array := parse_array(stored[0])) is not None:
            return array
        if self.is_array or len(stored) != 1 or len(stored[0]) % np.dtype(self.dtype).itemsize:
            raise BadRecord(f"{self.key} does not hold {self.dtype} pixels")
        return np.frombuffer(stored[0], self.dtype)

    def arranged(self, features: Features) -> np.ndarray:
        """A record's values as [height, width, channels]."""
        values = self.stored(features)
        own = values.shape if values.ndim > 1 else None
        shape = _height_first(self.shape or own or _stated_shape(features, self.size_keys))
        if not _holds(shape, values.size):
            raise BadRecord(
                f"{values.size} {self.dtype} values do not make a {_words(shape)} image"
            )
        height, width, _ = shape
        if self.layout == "planes":
            return values.reshape(-1, height, width).transpose(1, 2, 0)
        return values.reshape(
            *((width, height) if self.layout == "swapped" else (height, width)), -1
        )

    def pixels(self, features: Features) -> np.ndarray:
        """A record's image: uint8, or floats from 0 to 1."""
        values, (low, high) = self.arranged(features), self.pixel_range
        if (values.dtype, low, high) == (np.uint8, 0, 255):
            return values
        margin = (high - low) / 100
        if not (values.min() > low - margin and values.max() < high + margin):
            raise BadRecord(f"its pixels leave the range {low:g} to {high:g} (see --pixel_range)")
        return scaled(values, self.pixel_range)

    def __str__(self) -> str:
        stated = "sized by " + (", ".join(self.size_keys.values()) or "each array")
        low, high = self.pixel_range
        size = _words(self.shape) if self.shape else stated
        return f"raw {self.dtype} pixels from {low:g} to {high:g}, {size}"


def size_keys_of(features: Features) -> dict[str, str]:
    """The features that state a record's height, width, channels or shape."""
    found: dict[str, str] = {}
    for key in sorted(features, key=lambda key: (not key.startswith("image"), len(key), key)):
        word = re.split(r"[/_ ]", key.lower())[-1]
        for role, words in _SIZE_WORDS.items():
            if word in words and kind_of(features, key) == "int64_list":
                found.setdefault(role, key)
    return found


def parse_array(blob: bytes) -> np.ndarray | None:
    """Reads what `tf.io.serialize_tensor` or `numpy.save` made of numbers. None for other bytes."""
    try:
        if blob.startswith(b"\x93NUMPY\1\0"):
            stream = io.BytesIO(blob[8:])
            shape, by_column, dtype = np.lib.format.read_array_header_1_0(stream)
            array = np.frombuffer(stream.read(), dtype).reshape(
                shape, order="F" if by_column else "C"
            )
        elif blob[:1] == b"\x08" and blob[2:3] == b"\x12":  # The fields `dtype` and `tensor_shape`.
            tensor = protos.Tensor.FromString(blob)
            shape = tuple(dim.size for dim in tensor.tensor_shape.dim)
            array = np.frombuffer(tensor.tensor_content, DTYPE_OF_NUMBER[tensor.dtype]).reshape(
                shape
            )
        else:
            return None
    except (DecodeError, KeyError, ValueError, TypeError, OverflowError):
        return None
    return array if array.dtype.kind in "iuf" and array.size else None


def infer_raw_pixels(samples: Sequence[Features], key: str, options: DataSettings) -> RawPixels:
    """Reads the flags, then what the records state, then the values. The range is left open."""
    samples = [each for each in samples if kind_of(each, key) == kind_of(samples[0], key)]
    if not all(values_of(each, key) for each in samples):
        raise BadRecord(f"its {key} is empty")
    first = values_of(samples[0], key)[0]
    _refuse_text(first, key)
    given = tuple(map(int, parse_numbers(options.image_shape, "--image_shape", (2, 3))))
    array = parse_array(first) if isinstance(first, bytes) else None
    size_keys = size_keys_of(samples[0])
    if given or not ("shape" in size_keys or {"height", "width"} <= size_keys.keys()):
        size_keys = {}
    own = array.shape if array is not None and array.ndim > 1 else None
    stated = given or own or (_stated_shape(samples[0], size_keys) if size_keys else None)
    shape = _height_first(stated) if stated else None
    dtype = (
        options.image_dtype or _infer_dtype(samples, key, shape)
        if array is None
        else array.dtype.name
    )
    layout = options.image_layout or ("planes" if stated and _is_planar(stated) else "stated")
    raw = RawPixels(key, dtype, size_keys, given or None, layout, is_array=array is not None)
    values = [raw.stored(each).ravel() for each in samples]
    if shape is None:
        return replace(raw, shape=_infer_square(values, key, options.image_layout))
    if not _holds(shape, values[0].size):
        raise DataError(
            f"{key} holds {values[0].size} {dtype} values, which do not make a {_words(shape)} "
            "image. Pass --image_shape and --image_dtype."
        )
    if not (given or options.image_layout):
        _refuse_scrambled(raw, samples)
    return raw


def with_range(
    raw: RawPixels, samples: Sequence[Features], options: DataSettings, known: Range | None
) -> RawPixels:
    """Settles black and white: by the flag, else as the model knows them, else from `samples`."""
    if given := parse_range(options.pixel_range):
        return replace(raw, pixel_range=given)
    if raw.dtype == "uint8":
        return raw
    ends = np.array([extremes(raw.stored(each)) for each in samples if values_of(each, raw.key)])
    least, most = ends[:, 0].min(), ends[:, 1].max()
    if known:
        return replace(raw, pixel_range=require_within(known, least, most, raw.key))
    if usual := usual_range(least, most, raw.dtype.startswith("float")):
        return replace(raw, pixel_range=usual)
    raise DataError(
        f"The pixels in {raw.key} run from {least:g} to {most:g}, which is no usual range. "
        "Pass --pixel_range=LOW,HIGH."
    )


def _refuse_text(value: object, key: str) -> None:
    if not isinstance(value, bytes):
        return
    if _PATH.fullmatch(text := value[:1000].decode(errors="replace")):
        raise DataError(
            f"{key} holds paths such as {text!r}, not images. Put the paths and labels in a CSV "
            "file and pass that, or name another feature with --image_key."
        )
    if value.startswith(_BASE64_STARTS):
        raise DataError(f"{key} holds images as base64 text. Store their bytes instead.")


def _refuse_scrambled(raw: RawPixels, samples: Sequence[Features]) -> None:
    """Stops where the values make a far smoother picture in another order than the stated one."""
    whole = [each for each in samples[:16] if _is_whole(raw, each)]
    readings = {
        layout: [replace(raw, layout=layout).arranged(each) for each in whole]
        for layout in ("stated", "planes", "swapped")
    }
    roughness = {layout: sum(map(_roughness, images)) for layout, images in readings.items()}
    best = min(roughness, key=roughness.__getitem__)
    if not roughness[best] < _CLEARLY_SMOOTHER * roughness[raw.layout]:
        return
    cure = f"--image_layout={best}"
    if len({image.shape for image in readings[best]}) == 1:
        height, width, channels = readings[best][0].shape
        sizes = (channels, height, width) if best == "planes" else (height, width, channels)
        if _is_planar(sizes) == (best == "planes"):
            cure += f" (or --image_shape={','.join(map(str, sizes))})"
    seeming = {"planes": "one channel after another", "swapped": "with height and width swapped"}
    raise DataError(
        f"The pixels in {raw.key} seem to be stored {seeming.get(best, 'channels last')}. Pass "
        f"{cure}, or --image_layout={raw.layout} if they are not."
    )


def _is_whole(raw: RawPixels, features: Features) -> bool:
    try:
        return raw.arranged(features).size > 0
    except BadRecord:  # It is named when it is read.
        return False


def _roughness(image: np.ndarray) -> float:
    """The mean step between neighbouring pixels, down plus across."""
    values = np.nan_to_num(image[:256, :256].astype(np.float64))
    steps = (np.abs(np.diff(values, axis=axis)) for axis in (0, 1))
    return sum(float(each.mean()) for each in steps if each.size)


def _stated_shape(features: Features, size_keys: dict[str, str]) -> tuple[int, ...]:
    roles = ["shape"] if "shape" in size_keys else ["height", "width", "channels"]
    stated = (numbers_of(features, size_keys[role]) for role in roles if role in size_keys)
    sizes = [size for values in stated for size in values]
    if len(sizes) not in (2, 3) or not all(isinstance(size, int) for size in sizes):
        raise BadRecord(f"its size, {sizes[:5]}, is not a height, a width and perhaps channels")
    return tuple(sizes)


def _is_planar(shape: tuple[int, ...]) -> bool:
    return len(shape) == 3 and shape[0] <= 4 < shape[2]


def _height_first(shape: tuple[int, ...]) -> tuple[int, ...]:
    """Height, width and channels, out of a shape that may lack the channels or start with them."""
    shape = shape[1:] if len(shape) == 4 and shape[0] == 1 else shape  # A batch of one.
    if _is_planar(shape):
        return *shape[1:], shape[0]
    return (*shape, -1) if len(shape) == 2 else shape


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


def _infer_square(values: list[np.ndarray], key: str, layout: str | None) -> tuple[int, ...]:
    count = values[0].size
    shapes = [(side, side, c) for c in (1, 3) if (side := math.isqrt(count // c)) ** 2 * c == count]
    if shapes and count > 1 and all(image.size == count for image in values):
        if layout:
            return shapes[0]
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
