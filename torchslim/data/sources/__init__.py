"""Datasets that are not records. Each reader gives a list of items."""

import logging
from pathlib import Path

from torchslim.data.sources import annotations, binary, folders, lists
from torchslim.data.sources.items import Item
from torchslim.data.splits import UNSPLIT, WORDS, split_in
from torchslim.errors import DataError, listing
from torchslim.io.files import visible

__all__ = ["Item", "is_listing", "read_items"]

log = logging.getLogger(__name__)

_LIST_SUFFIXES = ".csv", ".tsv", ".txt", ".lst", ".list"
_YAML_SUFFIXES = ".yaml", ".yml"


def is_listing(path: Path) -> bool:
    return path.suffix.lower() in (*_LIST_SUFFIXES, *_YAML_SUFFIXES, ".xml")


def read_items(path: Path, label_column: str | None = None) -> list[Item]:
    """Everything in a list file, an annotation file, or a folder of any of the known kinds."""
    items = _in_folder(path, label_column) if path.is_dir() else _in_file(path, label_column)
    if not items:
        raise DataError(
            f"Found no labelled images in {path}. Pass TFRecords, a folder with one folder of "
            "images for each class, or a list of path and label."
        )
    return items


def _in_file(path: Path, label_column: str | None) -> list[Item]:
    if path.suffix.lower() in _YAML_SUFFIXES:
        return annotations.read_bosch(path)
    if path.suffix.lower() == ".xml":
        return annotations.read_voc([path])
    return lists.read_list(path, label_column)


def _in_folder(folder: Path, label_column: str | None) -> list[Item]:
    entries = visible(folder)
    if items := binary.read_mnist(entries) or binary.read_cifar10(entries):
        return items
    if items := annotations.read_voc_folder(folder, entries):
        return items
    # A list beside class folders is taken only if it names a split: a licence lists images too.
    files = [entry for entry in entries if entry.is_file() and is_listing(entry)]
    items = [
        item._replace(split=split)
        for file in files
        if (split := split_in(file.stem))
        for item in _in_file(file, label_column)
    ]
    children = [entry for entry in entries if entry.is_dir()]
    parts = [
        c
        for c in children
        if c.name.lower() in WORDS or (split_in(c.name) and _has_subfolders([c]))
    ]
    if not items and (len(parts) > 1 or _has_subfolders(parts)):
        found = {
            child: _in_folder(child, label_column) if child in parts else [] for child in children
        }
        items = [i._replace(split=split_in(c.name) or UNSPLIT) for c in found for i in found[c]]
        if items and (idle := [child for child in found if not found[child]]):
            log.warning(
                "Leaving out folders that are no split of labelled images: %s", listing(idle)
            )
    if not items and len(children) < 2:
        items = [item for file in files for item in _in_file(file, label_column)]
    if not items and len(children) == 1 and _has_subfolders(children):
        return _in_folder(children[0], label_column)  # As an unpacked archive has.
    return items or folders.read_class_folders(children, UNSPLIT)


def _has_subfolders(parents: list[Path]) -> bool:
    """Tells a `train` split from a class of railway trains."""
    inside = [entry for parent in parents for entry in visible(parent)]
    return any(entry.is_dir() or entry.suffix in (".xml", ".bin") for entry in inside)
