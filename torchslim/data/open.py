"""From a path to its splits, and from a split to a dataset."""

import glob
import logging
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

from torchslim.data import sources
from torchslim.data.class_names import labels_file_in
from torchslim.data.dataset import ImageDataset
from torchslim.data.records import shards
from torchslim.data.records.splits import RecordSplits
from torchslim.data.remote import fetch_dataset
from torchslim.data.sources import folders
from torchslim.data.sources.dataset import FileDataset, find_pixel_range
from torchslim.data.sources.items import Item, labels_of, number_classes
from torchslim.data.splits import choose_split, held_out, split_in, training_split
from torchslim.data.transforms.pixel_range import Range
from torchslim.errors import DataError, LabelError, listing
from torchslim.io import archive
from torchslim.io.committing import PENDING
from torchslim.io.compression import record_compression
from torchslim.io.files import PathLike, exists, reading, visible
from torchslim.settings.data import DataSettings

log = logging.getLogger(__name__)


def open_dataset(
    path: PathLike,
    split: str | None = "train",
    transform: Callable[[Any], Any] | None = None,
    labels_offset: int = 0,
    **options: Any,
) -> ImageDataset:
    """Opens a map-style dataset of (image, label), and works out its layout from the files.

    Args:
        path: A folder, a file, an archive or a glob pattern. A file named alone is read whole.
        split: Its name. None takes the validation split, else the test split, else the only one.
        transform: Applied to each image.
        labels_offset: Subtracted from each label.
        **options: The flags that settle an ambiguous layout, such as `image_key`.
    """
    dataset = DataSource(path, DataSettings.from_keywords(**options)).open(split)
    dataset.transform, dataset.labels_offset = transform, labels_offset
    return dataset


def list_splits(path: PathLike, **options: Any) -> list[str]:
    """Lists the names of a dataset's splits.

    Args:
        path: As in `open_dataset`.
        **options: As in `open_dataset`.
    """
    return DataSource(path, DataSettings.from_keywords(**options)).splits


class DataSource:
    """The splits at a path. Nothing is indexed until one is opened.

    `known_range` is the pixel range of the model that the images are for. Without `labelled`, a
    list needs no labels.
    """

    def __init__(
        self,
        given: PathLike,
        options: DataSettings,
        known_range: Range | None = None,
        labelled: bool = True,
    ) -> None:
        self.path, self._options = fetch_dataset(given), options
        self._splits: RecordSplits | _FileSplits
        with reading(self.path, DataError):
            self.name = (
                self.path.resolve().name if self.path.is_dir() else self.path.name.split(".")[0]
            )
            place = unpacked(self.path)
            if files := _record_files(place, options):
                self._splits = RecordSplits(place, files, options, known_range)
                folder_name = self.name if place != self.path else files[0].resolve().parent.name
                self.name = shards.dataset_name_of(files[0]) or folder_name
            else:
                self._splits = _FileSplits(place, options, known_range, labelled)
        self.splits = self._splits.names

    def open(self, wanted: str | None, labelled: bool = True) -> ImageDataset:
        """Opens a split. One that is wanted only for its images needs no clear labels."""
        alone = len(self.splits) == 1 and not self.path.is_dir()
        split = self.splits[0] if alone else choose_split(self.splits, wanted, self.path)
        with reading(self.path, DataError):
            dataset = self._splits.open(split, labelled)
        dataset.name = self.name
        dataset.said_to_be_imagenet = (self._options.dataset_name or "").lower() == "imagenet"
        dataset.report_skipped()
        if not len(dataset):
            raise DataError(f"The {split} split of {self.path} has no usable images.")
        return dataset

    def open_held_out(self, but: str | None = None) -> ImageDataset | None:
        """Opens the first validation or test split that has labels, other than the split `but`."""
        for split in held_out([each for each in self.splits if each != but]):
            try:
                dataset = self.open(split)
            except LabelError as error:
                if len(self.splits) == 1:
                    raise
                log.warning("The %s split cannot be scored. %s", split, error)
                continue
            if dataset.is_detection or dataset.labels.max() >= 0:
                return dataset
            log.info("The %s split has no labels, so it is not scored", split)
        return None


def unpacked(path: Path) -> Path:
    """The folder that an archive holds, or any other path as it is."""
    if not (path.is_file() and path.name.lower().endswith(archive.SUFFIXES)):
        return path
    folder = archive.unpacked(path, DataError)
    entries = visible(folder)
    # The usual wrapping folder. With only images in it, it is a class.
    wraps = (
        len(entries) == 1
        and entries[0].is_dir()
        and not all(map(folders.is_image, visible(entries[0])))
    )
    return entries[0] if wraps and not split_in(entries[0].name) else folder


class _FileSplits:
    """The splits of a dataset of image files. They share their classes and their pixel range."""

    def __init__(
        self, path: Path, options: DataSettings, known_range: Range | None, labelled: bool
    ) -> None:
        self._options, self._known_range = options, known_range
        folder = path if path.is_dir() else path.parent
        hints = sources.Hints(
            options.label_key,
            options.image_key,
            options.data_format == "folders",
            labelled,
            task=options.task,
        )
        items, self._class_names = number_classes(
            sources.read_items(path, hints), folder, other_key=bool(options.label_key)
        )
        self._is_listed = labels_file_in(folder) is not None
        self._items: dict[str, list[Item]] = defaultdict(list)
        for item in items:
            self._items[item.split].append(item)
        self.names = list(self._items)

    @cached_property
    def _pixel_range(self) -> Range | None:
        items = [item for split in self._items.values() for item in split]
        return find_pixel_range(items, self._options.pixel_range, self._known_range)

    def open(self, split: str, labelled: bool) -> FileDataset:
        items = self._items[split]
        problems = [item.problem for item in items if item.problem and labelled]
        if problems and (len(problems) == len(items) or not self._options.skip_bad_records):
            partly = len(problems) < len(items)
            cure = (
                "\nFill it in, or pass --skip_bad_records to leave such rows out." if partly else ""
            )
            raise (DataError if partly else LabelError)(listing(problems, 3, "\n") + cure)
        usable = [item for item in items if not (labelled and item.problem)]
        dataset = FileDataset(usable, split, self._options, self._pixel_range)
        dataset.skipped += problems
        dataset.class_names = self._names_for(split, usable)
        dataset.numbered_by_name = not self._is_listed
        return dataset

    def _names_for(self, split: str, items: Sequence[Item]) -> list[str] | None:
        """Leaves out of the training split the classes that only other splits have."""
        if (
            self._is_listed
            or not self._class_names
            or split != training_split(self.names)
            or items[0].class_name
            or items[0].outputs
        ):
            return self._class_names
        count = max((int(label) + 1 for item in items for label in labels_of(item)), default=0)
        return self._class_names[:count] or None


def _record_files(path: Path, options: DataSettings) -> list[Path]:
    """The record files at a path; none if it is a dataset of another kind."""
    if path.is_dir():
        files = [] if options.data_format == "folders" else shards.records_under(path)
        if files and options.data_format is None:
            _refuse_stale_records(path, files)
        wanted = (options.dataset_name or "").lower()
        return [
            file for file in files if shards.dataset_name_of(file).lower() == wanted != ""
        ] or files
    if (path.parent / PENDING).is_dir():
        raise DataError(
            f"A build in {path.parent} was cut off. Pass that folder, or build it again."
        )
    if exists(path):
        if folders.is_image(path) and record_compression(path) is None:
            raise DataError(f"{path} is one image. Pass the folder above its class folder.")
        is_list = sources.is_listing(path) and record_compression(path) is None
        return [] if is_list else [path]
    matches = map(Path, sorted(glob.glob(str(path), recursive=True)))  # noqa: PTH207
    if files := list(filter(shards.is_record_file, matches)):
        return files
    problem = "No record file matches" if glob.has_magic(str(path)) else "There is nothing at"
    raise DataError(f"{problem} {path}. Check the path.")


def _refuse_stale_records(folder: Path, records: Sequence[Path]) -> None:
    """Stops where photos were added or changed in the folders beside records since their build."""
    built = max((file.stat().st_mtime for file in records if file.exists()), default=0)
    children = (
        child for child in visible(folder) if child.is_dir() and not folders.is_clutter(child)
    )
    for parent, names in (each for child in children for each in folders.walk(child)):
        photos = [Path(parent, name) for name in names if folders.has_image_suffix(name)]
        if photos and any(each.lstat().st_mtime > built for each in (Path(parent), *photos)):
            raise DataError(
                f"{folder} has records, and in {parent} photos that are newer. Pass "
                "--data_format=folders for the photos or --data_format=records for the records, or "
                "build the records again."
            )
