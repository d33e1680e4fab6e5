"""Reads boxes in the units that people write them in, and places them on their images."""

import math
import re
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np

from torchslim.data.sources.columns import cell_at
from torchslim.data.sources.items import FRACTIONS, Item
from torchslim.data.transforms import viewing
from torchslim.errors import DataError
from torchslim.io.text_table import TextTable

_GROUPED = re.compile(r"-?[1-9]\d{0,2}[.,]\d{3}")  # A thousand and more, or three decimals.


def number_reader(table: TextTable, columns: Sequence[int]) -> Callable[[str], float]:
    """Makes the function that reads a box's edge, once the table shows what its marks mean."""
    cells = {cell_at(row, n) for _, row in table.rows for n in columns} - {""}
    marked = {cell for cell in cells if re.search("[.,]", cell)}
    decimal = {
        m[1]
        for cell in marked
        if not _GROUPED.fullmatch(cell) and (m := re.search(r"([.,])\d*$", cell))
    }
    if not decimal and marked and marked != cells:
        raise DataError(
            f"Is {min(marked)} in {table.path} a thousand and more, or has it three decimals? Save "
            "the file without thousands separators, or with another number of decimals."
        )
    thousands = {".": ",", ",": "."}[min(decimal)] if len(decimal) == 1 else ""

    def read(cell: str) -> float:
        digits = re.sub(rf"(?<=\d)[\s'{thousands}](?=\d{{3}}\b)", "", cell)
        try:
            if math.isfinite(value := float(digits.replace(",", "."))):
                return value
        except ValueError:
            pass
        raise ValueError("has a box edge that is not a number")

    return read


def in_one_unit(items: list[Item], source: Path) -> list[Item]:
    """Marks a file's boxes as fractions if all run from 0 to 1, and refuses a mixture."""
    boxes = [(item, box) for item in items for box in item.boxes or ()]
    if boxes and all(max(box.edges) < 1.1 for _, box in boxes):
        return [item._replace(frame=FRACTIONS) for item in items]
    for item, box in boxes:
        if max(box.edges) <= 1 and not all(edge.is_integer() for edge in box.edges):
            raise DataError(
                f"{source} has boxes in pixels, and on {item.name} one from 0 to 1. Write all in "
                "one way."
            )
    return items


def placed_boxes(item: Item, height: int, width: int, orientation: int) -> np.ndarray:
    """An item's boxes from 0 to 1 on its upright image, which has this size. They are not clipped.

    Boxes count as drawn on the pixels as they are stored, unless their stated frame, or else their
    own extent, fits only the upright picture.
    """
    edges = np.array([box.edges for box in item.boxes or ()], float).reshape(-1, 4)
    upright = width, height
    stored = upright[::-1] if viewing.is_sideways(orientation) else upright
    frame = item.frame if item.frame and min(item.frame) > 0 else None  # Some tools write 0x0.
    if frame is None:
        reach = edges.reshape(-1, 2).max(0, initial=0) - 1
        on_upright = bool((reach > stored).any() and (reach <= upright).all())
    elif frame == FRACTIONS or _has_shape_of(frame, stored):
        on_upright = False
    elif not (on_upright := _has_shape_of(frame, upright)):
        raise DataError(
            f"{item.name} is {width}x{height}, and its boxes were drawn on an image of "
            f"{frame[0]:g}x{frame[1]:g}, which has another shape. Correct the stated size."
        )
    edges = edges / np.tile(frame or (upright if on_upright else stored), 2)
    return edges if on_upright else viewing.turned_boxes(edges, orientation)


def _has_shape_of(frame: tuple[float, float], size: tuple[int, int]) -> bool:
    """Whether `size` is `frame` scaled, give or take rounding."""
    return abs(frame[0] * size[1] - frame[1] * size[0]) <= max(*frame, *size) * 1.5
