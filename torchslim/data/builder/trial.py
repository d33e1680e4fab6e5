"""A small generated image set, for trying the trainer without any data."""

from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw

from torchslim.data.builder.building import build_from_items
from torchslim.data.sources import Item
from torchslim.settings.data import BuildSettings

_CORNERS = {"circle": 64, "square": 4, "triangle": 3}
_PER_CLASS, _SIDE = 40, 128


def write_trial_dataset(folder: Path) -> None:
    rng = np.random.default_rng(0)
    items = [
        Item(f"{shape} {number}", shape, pixels=_draw(corners, rng))
        for shape, corners in _CORNERS.items()
        for number in range(_PER_CLASS)
    ]
    build_from_items(items, None, folder, "shapes", BuildSettings(), fraction=0.25)


def _draw(corners: int, rng: np.random.Generator) -> np.ndarray:
    """Several bright copies of the shape on a dark ground, so that any crop shows one."""
    picture = Image.new("RGB", (2 * _SIDE, 2 * _SIDE), tuple(rng.integers(0, 90, 3).tolist()))
    pen, cell = ImageDraw.Draw(picture), 2 * _SIDE / 3
    for row, column in np.ndindex(3, 3):
        x, y = (np.array([column, row]) + rng.uniform(0.44, 0.56, 2)) * cell
        circle = x, y, rng.uniform(0.3, 0.43) * cell
        colour = tuple(rng.integers(130, 256, 3).tolist())
        pen.regular_polygon(circle, corners, rng.uniform(0, 360), colour)
    return np.asarray(picture.reduce(2))
