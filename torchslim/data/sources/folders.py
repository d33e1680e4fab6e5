"""One folder of images for each class."""

import logging
import os
from collections.abc import Iterator, Sequence
from pathlib import Path

from torchslim.data.sources.items import Item
from torchslim.data.transforms.images import SUFFIXES
from torchslim.errors import DataError, listing

log = logging.getLogger(__name__)

_UNSUPPORTED = ".heic", ".heif", ".avif", ".jxl", ".jp2", ".dcm", ".svg", ".psd"


def images_under(folder: Path) -> Iterator[str]:
    """In the same order on every file system. Hidden and stray files are passed over."""

    def refuse(error: OSError) -> None:
        raise DataError(f"Cannot read {error.filename}: {error.strerror}.") from error

    seen = set()
    for parent, children, names in os.walk(folder.absolute(), onerror=refuse, followlinks=True):
        if (real := os.path.realpath(parent)) in seen:  # A link back up.
            children.clear()
            continue
        seen.add(real)
        children[:] = sorted(child for child in children if not child.startswith("."))
        for name in sorted(names):
            # A format that cannot be decoded is listed too, so that it is reported and not lost.
            if name.lower().endswith(SUFFIXES + _UNSUPPORTED) and not name.startswith("."):
                yield f"{parent}{os.sep}{name}"


def read_class_folders(folders: Sequence[Path], split: str) -> list[Item]:
    items = [Item(path, f.name, split=split) for f in folders for path in images_under(f)]
    filled = {item.label for item in items}
    if items and (empty := [folder for folder in folders if folder.name not in filled]):
        log.warning("Leaving out class folders with no images: %s", listing(empty))
    return items
