"""Finds the images in folders, and reads one folder of them for each class."""

import logging
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from torchslim.data.sources.items import Item
from torchslim.data.transforms.images import SUFFIXES, is_encoded
from torchslim.errors import DataError, listing, plural

log = logging.getLogger(__name__)

# These cannot be decoded. They are listed all the same, so that they are named and not lost.
_UNSUPPORTED = ".heic", ".heif", ".jxl", ".jp2", ".dcm", ".svg", ".psd", ".exr"
_CLUTTER_FOLDER = re.compile(
    r"\..*|@eadir|[#@$]recycle(\.bin)?|@recently-snapshot|#snapshot|__macosx|__pycache__"
    r"|system volume information|lost\+found|[_@]*thumbnails|[_@]+thumbs?",
    re.IGNORECASE,
)
_CLUTTER_FILE = re.compile(r"\..*|e?h?thumbs\.db|desktop\.ini|(licen[cs]e|readme).*", re.IGNORECASE)
_OUR_OUTPUT = re.compile(r"events\.out\.tfevents\..*|.*\.torchslim\.json|\.torchslim\.lock")
_REPORT = re.compile(r"confusion-\d+\.png")


def is_clutter(folder: Path) -> bool:
    """Whether a folder is one that a system or a storage box made, such as for thumbnails."""
    return bool(_CLUTTER_FOLDER.fullmatch(folder.name))


def walk(folder: Path) -> Iterator[tuple[str, list[str]]]:
    """Yields each folder with its files' names, in the same order on every file system."""

    def refuse(error: OSError) -> None:
        raise DataError(f"Cannot read {error.filename}: {error.strerror}.") from error

    seen = set()
    for parent, children, names in os.walk(folder.absolute(), onerror=refuse, followlinks=True):
        real = os.path.realpath(parent)
        if real in seen:  # A link back up.
            children.clear()
            continue
        seen.add(real)
        if any(map(_OUR_OUTPUT.fullmatch, names)):
            names = [
                name for name in names if has_image_suffix(name) and not _REPORT.fullmatch(name)
            ]
        children[:] = sorted(child for child in children if not _CLUTTER_FOLDER.fullmatch(child))
        yield (
            parent,
            sorted(
                name
                for name in names
                if not _CLUTTER_FILE.fullmatch(name) or has_image_suffix(name)
            ),
        )


def has_image_suffix(name: str) -> bool:
    return name.lower().endswith(SUFFIXES + _UNSUPPORTED) and not name.startswith(".")


def is_image(path: str | Path) -> bool:
    """Whether a file is an image by its suffix or, under any other, by its first bytes."""
    if has_image_suffix(os.path.basename(path)):  # noqa: PTH119 (this runs for every file)
        return True
    if not os.path.isfile(path):  # noqa: PTH113 (opening a pipe would wait for ever)
        return False
    try:
        with open(path, "rb") as file:  # noqa: PTH123
            return is_encoded(file.read(16))
    except OSError:
        return False


def images_under(*folders: Path) -> list[list[str]]:
    """Lists the images anywhere under each folder, and says how many other files there are."""
    found: list[list[str]] = []
    others: list[str] = []
    for folder in folders:
        found.append([])
        for parent, names in walk(folder):
            for path in (f"{parent}{os.sep}{name}" for name in names):
                (found[-1] if is_image(path) else others).append(path)
    if others and any(found):
        log.info(
            "Leaving out %s that are not images: %s",
            plural(len(others), "file"),
            listing(others, 3),
        )
    return found


def read_class_folders(folders: Sequence[Path]) -> list[Item]:
    paths = dict(zip(folders, images_under(*folders), strict=True))
    items = [Item(path, folder.name) for folder in folders for path in paths[folder]]
    if items and (empty := [folder for folder in folders if not paths[folder]]):
        log.warning("Leaving out folders with no images: %s", listing(empty))
    return items
