"""Decodes an image file as a viewer shows it: upright, over white, and at its full depth."""

import os
import re
from typing import Any, cast

import numpy as np
from PIL import Image

from torchslim.data.transforms import images
from torchslim.data.transforms.images import BadImage
from torchslim.data.transforms.pixel_range import (
    Range,
    extremes,
    range_of_files,
    require_within,
    scaled,
)
from torchslim.errors import DataError
from torchslim.io.files import PathLike, local_path

Picture = PathLike | bytes | Image.Image | np.ndarray

UPRIGHT = 1
_ORIENTATION_TAG = 0x0112
# For each EXIF orientation: whether to transpose, and then to reverse the rows and the columns.
_TURNS = {
    1: (False, False, False),
    2: (False, False, True),
    3: (False, True, True),
    4: (False, True, False),
    5: (True, False, False),
    6: (True, False, True),
    7: (True, True, True),
    8: (True, True, False),
}
_DEEP_COLOUR = re.compile(r"(RGB[AX]?;16)([BLN])")  # Pillow keeps only the high byte of these.


def to_pixels(
    picture: Picture, pixel_range: Range | None = None, as_tensorflow: bool = False
) -> np.ndarray:
    """Makes [height, width, channels] out of any picture: uint8, or floats from 0 to 1.

    `pixel_range` is for deep images. Without one, each is scaled by its own values.
    """
    if isinstance(picture, str | os.PathLike):
        try:
            return to_pixels(images.read_file(local_path(picture)), pixel_range, as_tensorflow)
        except BadImage as error:
            raise DataError(f"Cannot use {picture}: {error}.") from error
    if isinstance(picture, bytes | bytearray | Image.Image):
        if isinstance(picture, Image.Image):
            pixels = (images.from_pillow if as_tensorflow else _from_pillow)(picture)
        else:
            pixels = (images.decode if as_tensorflow else decode)(bytes(picture))
        if pixel_range and pixels.dtype != np.uint8:
            require_within(pixel_range, *extremes(pixels), "the image")
        return in_range(pixels, pixel_range)
    if not isinstance(picture, np.ndarray) or picture.ndim not in (2, 3) or not picture.size:
        raise DataError(
            "An image is a path, bytes, a PIL image, or a height x width x channel array."
        )
    if picture.dtype != np.uint8 and not (picture.min() >= 0 and picture.max() <= 1):
        raise DataError("An image array holds uint8 values, or floats from 0 to 1.")
    return np.atleast_3d(picture)


def decode(data: bytes, least_side: int | None = None) -> np.ndarray:
    """Decodes to upright [height, width, channels]. A deep image keeps its stored values."""
    if images.format_of(data) == "jpg":
        return _upright(images.decode(data, least_side), orientation_of(data))
    image = images.open_with_pillow(data)
    if _has_deep_colour(image):
        return _upright(_deep_colour(data), _orientation(image))
    return _from_pillow(images.loaded(image))


def in_range(pixels: np.ndarray, pixel_range: Range | None) -> np.ndarray:
    """Leaves 8-bit pixels as they are, and scales deep ones to floats from 0 to 1."""
    if pixels.dtype == np.uint8:
        return pixels
    return scaled(
        pixels, pixel_range or range_of_files(*extremes(pixels), pixels.dtype.kind == "f")
    )


def is_deep(image: Image.Image) -> bool:
    """Whether an image has floats, or more than 8 bits a channel. Its header is enough."""
    return image.mode.startswith(("I", "F")) or _has_deep_colour(image)


def looks_otherwise(data: bytes) -> bool:
    """Whether TensorFlow would decode a JPEG or a PNG to another picture than a viewer shows."""
    if orientation_of(data) != UPRIGHT:
        return True
    if images.format_of(data) == "jpg":
        return False
    image = images.open_with_pillow(data)
    return is_deep(image) or (image.has_transparency_data and _is_translucent(image))


def orientation_of(data: bytes) -> int:
    """The EXIF orientation that `decode` undoes."""
    if images.format_of(data) == "jpg" and data.find(b"Exif\0\0", 0, 1 << 20) < 0:
        return UPRIGHT
    try:
        image = images.open_with_pillow(data)
    except BadImage:  # A JPEG that libjpeg takes, with a header that Pillow does not.
        return UPRIGHT
    return _orientation(image)


def is_sideways(orientation: int) -> bool:
    return _TURNS[orientation][0]


def turned_boxes(boxes: np.ndarray, orientation: int) -> np.ndarray:
    """Turns boxes of xmin, ymin, xmax, ymax from 0 to 1, as their image is turned."""
    transpose, reverse_rows, reverse_columns = _TURNS[orientation]
    left, top, right, bottom = boxes.T[[1, 0, 3, 2]] if transpose else boxes.T
    top, bottom = (1 - bottom, 1 - top) if reverse_rows else (top, bottom)
    left, right = (1 - right, 1 - left) if reverse_columns else (left, right)
    return np.stack([left, top, right, bottom], 1)


def _orientation(image: Image.Image) -> int:
    if image.format == "TIFF":  # Pillow turns these itself.
        return UPRIGHT
    try:
        value = image.getexif().get(_ORIENTATION_TAG)
    except images.PILLOW_ERRORS:  # Viewers pass over damaged EXIF too.
        return UPRIGHT
    return value if isinstance(value, int) and value in _TURNS else UPRIGHT


def _upright(pixels: np.ndarray, orientation: int) -> np.ndarray:
    transpose, reverse_rows, reverse_columns = _TURNS[orientation]
    pixels = pixels.transpose(1, 0, 2) if transpose else pixels
    return pixels[:: -1 if reverse_rows else 1, :: -1 if reverse_columns else 1]


def _from_pillow(image: Image.Image) -> np.ndarray:
    if image.mode.startswith(("I", "F")):
        pixels = np.asarray(image)[..., None]
    elif image.has_transparency_data and _is_translucent(image):
        on_white = Image.alpha_composite(
            Image.new("RGBA", image.size, "white"), image.convert("RGBA")
        )
        pixels = images.from_pillow(on_white.convert("L" if image.mode in ("L", "LA") else "RGB"))
    else:
        pixels = images.from_pillow(image)
    return _upright(pixels, _orientation(image))


def _is_translucent(image: Image.Image) -> bool:
    return image.convert("RGBA").getchannel("A").getextrema() != (255, 255)


def _raw_mode(tile: Any) -> str:
    return str(tile[3][0] if isinstance(tile[3], tuple) else tile[3])


def _has_deep_colour(image: Any) -> bool:
    return any(_DEEP_COLOUR.fullmatch(_raw_mode(tile)) for tile in getattr(image, "tile", [])[:1])


def _deep_colour(data: bytes) -> np.ndarray:
    """Decodes 16-bit colour twice: the second time in the other byte order, for the low bytes."""
    high, low = images.open_with_pillow(data), images.open_with_pillow(data)
    for number, tile in enumerate(tiles := cast(Any, low).tile):
        mode = _DEEP_COLOUR.sub(lambda m: m[1] + ("L" if m[2] == "B" else "B"), _raw_mode(tile))
        arguments = (mode, *tile[3][1:]) if isinstance(tile[3], tuple) else mode
        tiles[number] = tile._replace(args=arguments)
    pixels = np.asarray(images.loaded(high), np.uint16) << 8 | np.asarray(images.loaded(low))
    colours = pixels[..., :3]
    if high.mode != "RGBA":
        return colours
    opacity = pixels[..., 3:] / np.float32(65535)
    return np.rint(colours * opacity + 65535 * (1 - opacity)).astype(np.uint16)
