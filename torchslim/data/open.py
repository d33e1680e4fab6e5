"""From a path to its splits, and from a split to a dataset."""

import glob
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from torchslim.data import sources
from torchslim.data.builder.committing import finish_pending
from torchslim.data.class_names import as_list, names_beside, names_by_id
from torchslim.data.dataset import ImageDataset
from torchslim.data.records import shards
from torchslim.data.records.dataset import RecordDataset
from torchslim.data.sources.dataset import FileDataset
from torchslim.data.sources.items import number_classes
from torchslim.data.splits import TRAINING, UNSPLIT, choose_split, split_in
from torchslim.data.transforms.images import SUFFIXES
from torchslim.errors import DataError
from torchslim.io.files import PathLike, reading
from torchslim.settings.data import DataSettings


def open_dataset(
    path: PathLike,
    split: str | None = "train",
    transform: Callable[[Any], Any] | None = None,
    labels_offset: int = 0,
    **options: Any,
) -> ImageDataset:
    """A map-style dataset of (image, label), with its layout worked out from the files.

    `path` is a folder, a file or a glob pattern. A file named on its own is read whole.
    `split=None` takes the validation split, else the test split, else the only one.
    `options` are the flags that settle an ambiguous layout, such as `image_key`.
    """
    dataset = DataSource(path, DataSettings.from_keywords(**options)).open(split)
    dataset.transform, dataset.labels_offset = transform, labels_offset
    return dataset


def list_splits(path: PathLike, **options: Any) -> list[str]:
    """The names of the splits at `path`."""
    return DataSource(path, DataSettings.from_keywords(**options)).splits


class DataSource:
    """The splits at a path. Nothing is indexed until one is opened."""

    def __init__(self, given: PathLike, options: DataSettings) -> None:
        self.path, self._options = Path(given).expanduser(), options
        with reading(self.path, DataError):
            self._find_splits()

    def _find_splits(self) -> None:
        self._folder = self.path if self.path.is_dir() else self.path.parent
        self.name = self.path.resolve().name if self.path.is_dir() else self.path.name.split(".")[0]
        self._records: dict[str, list[Path]] = {}
        self._items: dict[str, list[sources.Item]] = {}
        if files := self._record_files():
            self._records = shards.by_split(files, self._folder)
            if self.path.is_dir():
                shards.require_one_dataset(files)
            if self.path.is_file():
                self._records = {split_in(self.path.name) or UNSPLIT: files}
            self.name = shards.dataset_name_of(files[0]) or files[0].resolve().parent.name
        else:
            found = sources.read_items(self.path, self._options.label_key)
            items, self._class_names = number_classes(found, self._folder)
            for item in items:
                self._items.setdefault(item.split, []).append(item)
        self.splits = list(self._records or self._items)

    def _record_files(self) -> list[Path]:
        if self.path.is_dir():
            files = shards.records_under(self.path)
            wanted = (self._options.dataset_name or "").lower()
            return [f for f in files if shards.dataset_name_of(f).lower() == wanted != ""] or files
        finish_pending(self._folder)
        if self.path.exists():
            if self.path.name.lower().endswith(SUFFIXES):
                raise DataError(
                    f"{self.path} is one image. Pass the folder above its class folder."
                )
            is_list = sources.is_listing(self.path) and shards.record_compression(self.path) is None
            return [] if is_list else [self.path]
        matches = map(Path, sorted(glob.glob(str(self.path), recursive=True)))  # noqa: PTH207
        if files := list(filter(shards.is_record_file, matches)):
            return files
        problem = (
            "No record file matches" if glob.has_magic(str(self.path)) else "There is nothing at"
        )
        raise DataError(f"{problem} {self.path}. Check the path.")

    def open(self, wanted: str | None, labelled: bool = True) -> ImageDataset:
        """Records that are opened only for their images need no label, or no clear one."""
        alone = len(self.splits) == 1 and not self.path.is_dir()
        split = self.splits[0] if alone else choose_split(self.splits, wanted, self.path)
        dataset: ImageDataset
        if self._records:
            with reading(self.path, DataError):
                dataset = self._open_records(split, labelled)
                dataset.class_names = self._names_of(dataset) if labelled else None
        else:
            dataset = FileDataset(self._items[split], split, self._options)
            dataset.class_names = self._class_names
        dataset.name = self.name
        dataset.report_skipped()
        if not len(dataset):
            raise DataError(f"The {split} split of {self.path} has no usable images.")
        return dataset

    def _open_records(self, split: str, labelled: bool = True) -> RecordDataset:
        files = self._records[split]
        if self.path.is_dir():
            shards.require_one_complete_set(files, split)
        return RecordDataset(files, split, self._options, labelled)

    def _names_of(self, dataset: RecordDataset) -> list[str] | None:
        def training_labels() -> np.ndarray:
            split = next((split for split in self.splits if split in TRAINING), None)
            return (self._open_records(split) if split else dataset).counted_labels()

        folder = dataset.files[0].parent
        folders = [folder, folder.parent] if split_in(folder.name) else [folder]
        if dataset.labels_are_names:  # Every split must number them alike.
            listed = next((f / "labels.txt" for f in folders if (f / "labels.txt").exists()), None)
            split = next((split for split in self.splits if split in TRAINING), dataset.split)
            known = self._open_records(split).names_in_records
            return dataset.renumber(names_by_id(listed) if listed else as_list(known) or [])
        label_key = None if self._options.crop_boxes else dataset.features.label_key
        labels = dataset.counted_labels()
        return names_beside(folders, label_key, labels, dataset.names_in_records, training_labels)
