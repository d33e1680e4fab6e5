"""One image of a dataset that is not yet in records, and how its class gets an id."""

import logging
import os
import unicodedata
from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path, PureWindowsPath
from typing import NamedTuple

import numpy as np

from torchslim.data.class_names import as_list, ids_by_key, name_key, names_beside, names_by_id
from torchslim.data.splits import UNSPLIT
from torchslim.errors import DataError, listing

log = logging.getLogger(__name__)

Label = int | str  # An id, or a class name that is yet to get one.


class Box(NamedTuple):
    label: Label
    edges: tuple[float, ...]  # xmin, ymin, xmax, ymax in pixels.
    occluded: bool = False
    difficult: bool = False
    truncated: bool = False


class Item(NamedTuple):
    name: str  # The file's path, or the place in a binary file.
    label: Label | None = None
    boxes: tuple[Box, ...] | None = None  # None outside detection sets.
    split: str = UNSPLIT
    pixels: np.ndarray | None = None  # Where there is no file.
    class_name: str = ""  # Where the source fixes both the id and the name.


class ImageFinder:
    """Finds listed images from their list's folder, even by a path written on another machine."""

    def __init__(self, listing_file: Path) -> None:
        folder = listing_file.absolute().parent
        stem = listing_file.stem
        nearby = ["", "images", stem, "../JPEGImages", "../images", ".."]
        self._roots = [os.path.normpath(folder / name) for name in nearby] + [str(Path.cwd())]

    def __call__(self, written: str) -> str:
        path = PureWindowsPath(written)
        parts = path.parts[bool(path.anchor) :]
        tails = [parts[n:] for n in range(len(parts))] if path.anchor else [parts]
        candidates = [Path(written)] if Path(written).is_absolute() else []
        candidates += [Path(root, *tail) for tail in tails for root in self._roots]
        return str(
            next(filter(os.path.isfile, candidates), candidates[0] if candidates else written)
        )


def number_classes(
    items: Sequence[Item], folder: Path | None, pinned: Path | None = None
) -> tuple[list[Item], list[str] | None]:
    """The items with ids for labels, and the names by id.

    Ids come from `pinned`, else a labels.txt in `folder`, else the sorted names.
    """
    detection = items[0].boxes is not None
    used = Counter(label for item in items for label in labels_of(item))
    if fixed := {item.label: item.class_name for item in items if item.class_name}:
        if pinned is None:
            return list(items), as_list(fixed)  # type: ignore[arg-type]
        items = [item._replace(label=item.class_name) for item in items]
        used = Counter(fixed.values())
    if used and all(isinstance(label, int) for label in used):
        ids = np.array(list(used))
        if pinned is None:
            return list(items), names_beside(
                [folder] if folder else [], "label", ids, {}, lambda: ids
            )
        return list(items), names_by_id(pinned, int(ids.min() > 0 and detection))
    if pinned is None and folder and (folder / "labels.txt").exists():
        pinned = folder / "labels.txt"
    names = names_by_id(pinned, detection) if pinned else [""] * detection + _sorted_names(used)
    by_key = ids_by_key(names)
    if unknown := sorted(str(label) for label in used if name_key(str(label)) not in by_key):
        raise DataError(f"{pinned} does not list the classes {listing(unknown)}. Add them to it.")
    id_of = {label: by_key[name_key(str(label))] for label in used}

    def numbered(item: Item) -> Item:
        if item.boxes is None:
            return item._replace(label=None if item.label is None else id_of[item.label])
        return item._replace(boxes=tuple(b._replace(label=id_of[b.label]) for b in item.boxes))

    return list(map(numbered, items)), names


def labels_of(item: Item) -> Iterable[Label]:
    if item.boxes is not None:
        return (box.label for box in item.boxes)
    return () if item.label is None else (item.label,)


def _sorted_names(used: Counter[Label]) -> list[str]:
    spellings: dict[str, str] = {}
    for label, _ in used.most_common():
        name = unicodedata.normalize("NFC", str(label))
        if (chosen := spellings.setdefault(name_key(name), name)) != name:
            log.warning("Taking the class %r to be %r", name, chosen)
    numeric = all(
        name.isdecimal() and len(name) < 19 for name in spellings.values()
    )  # Else 10 would come before 2.
    return sorted(spellings.values(), key=int if numeric else str)
