"""What every dataset offers, whatever it is stored in."""

import copy
import logging
from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from itertools import islice
from typing import Any, Self

import numpy as np
import torch
from tqdm import tqdm

from torchslim.data.class_names import label_text
from torchslim.data.targets import TargetTable
from torchslim.data.transforms import images, viewing
from torchslim.data.transforms.crops import box_region
from torchslim.data.transforms.images import BadImage, to_pillow
from torchslim.data.transforms.pixel_range import Range
from torchslim.data.transforms.preprocessing import Preprocessing
from torchslim.errors import DataError, listing
from torchslim.io.records import BadRecord
from torchslim.runtime.resources import core_count
from torchslim.tasks import CLASSIFICATION, REGRESSION

log = logging.getLogger(__name__)

NO_LABEL = -1
WHOLE_IMAGE = -1
SKIP_HINT = "Replace it, or pass --skip_bad_records to go on without it."
# One row per item: the file, the record's number and place in it, the box to crop, and the label.
ROW = np.dtype(
    [("file", "<i4"), ("record", "<i4"), ("offset", "<i8"), ("box", "<i4"), ("label", "<i4")]
)


@dataclass
class Sample:
    """One item, with its image still encoded until `ImageDataset.decode` has seen it."""

    image: bytes | np.ndarray
    boxes: np.ndarray = field(default_factory=lambda: np.zeros((0, 4), np.float32))
    """xmin, ymin, xmax, ymax, from 0 to 1."""
    box_labels: np.ndarray = field(default_factory=lambda: np.zeros(0, np.int64))
    is_file: bool = False
    """A file is decoded as a viewer shows it, and a record's bytes as TensorFlow does."""
    pixel_range: Range | None = None
    """Black and white, if the file turns out to be deep."""
    had_integers: bool = False
    """Whether its floats come from a file of deep integers."""

    @property
    def pixels(self) -> np.ndarray:
        """Height, width, channels: uint8, or floats from 0 to 1."""
        return self.decode()

    def decode(self, least_side: int | None = None, as_tensorflow: bool = False) -> np.ndarray:
        """Decodes the image in place, unless that has been done, and returns its pixels."""
        if isinstance(self.image, bytes) and self.is_file and not as_tensorflow:
            stored = viewing.decode(self.image, least_side)
            self.had_integers = stored.dtype.kind != "f"
            self.image = viewing.in_range(stored, self.pixel_range)
        elif isinstance(self.image, bytes):
            self.image = images.decode(self.image, least_side)
        return self.image


class ImageDataset(torch.utils.data.Dataset):
    """Pairs of an image and a label.

    Without a transform the image is a PIL image in RGB, or an array if its pixels are floats or
    have other than 1 or 3 channels. In a detection set the label is a dict of `boxes` and `labels`.
    In a multi-label set it is a multi-hot float tensor, and for regression a tensor of numbers.
    """

    name: str
    split: str
    layout: str
    """How the data was found to be stored, in words."""
    rows: np.ndarray
    class_names: list[str] | None = None
    """By label, before `labels_offset`. A label with no name has an empty one."""
    is_detection: bool = False
    box_counts: dict[int, int]
    """In a detection set, how many boxes have each label."""
    transform: Callable[[Any], Any] | None = None
    labels_offset: int = 0
    pixel_range: Range | None = None
    """Black and white in its images, if they are deep."""
    said_to_be_imagenet: bool = False
    numbered_by_name: bool = False
    """Whether its owner gave only names, and its labels are their places in order."""
    table: TargetTable | None = None
    """Unless each image has one class, the targets that its labels stand for."""
    skipped: list[str]
    """The bad records and images that `skip_bad_records` left out."""

    @abstractmethod
    def _read(self, row: np.void) -> Sample: ...

    @abstractmethod
    def origin(self, index: int) -> str:
        """The file of this item and, for a record, its number there."""

    @abstractmethod
    def stamp(self) -> object:
        """A value that changes whenever the dataset's files do."""

    def item_name(self, index: int) -> str:
        """What the data's owner calls an item: its file, or its record's own id."""
        return self.origin(index)

    @property
    def labels(self) -> np.ndarray:
        """Every item's label as it is stored; -1 where there is none."""
        return self.rows["label"]

    @property
    def task(self) -> str:
        """`classification`, `multilabel` or `regression`."""
        return self.table.task if self.table else CLASSIFICATION

    def strata(self) -> list[int]:
        """For each item, the group of which a split should take a fair share."""
        labels = self.labels.tolist()
        return self.table.strata(labels) if self.table else labels

    @property
    def num_classes(self) -> int:
        """The number of classes: by the labels that occur, or by the names if there are more."""
        counted = self.table.width if self.table else int(self.counted_labels().max(initial=-1)) + 1
        return max(counted, len(self.class_names or ())) - self.labels_offset

    def counted_labels(self) -> np.ndarray:
        """The labels that there are: of the images or, in a detection set, of the boxes."""
        if self.is_detection:
            return np.repeat(list(self.box_counts), list(self.box_counts.values())).astype(int)
        labels = self.labels[self.labels != NO_LABEL]
        return self.table.class_ids(labels) if self.table else labels

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: int) -> tuple[Any, Any]:
        as_tensorflow = getattr(self.transform, "as_tensorflow", False)
        sample = self.decode(index, self.read(index), None, as_tensorflow)
        image = self.transformed(sample, self.transform)
        if self.is_detection:
            labels = torch.from_numpy(sample.box_labels - self.labels_offset)
            return image, {"boxes": torch.tensor(sample.boxes), "labels": labels}
        if self.table:
            return image, torch.from_numpy(self.target_vectors([self.labels[index]])[0])
        return image, int(self.labels[index]) - self.labels_offset

    def target_vectors(self, labels: Sequence[int]) -> np.ndarray:
        """In a multi-label or regression set, the float32 rows that these labels stand for."""
        assert self.table is not None
        return self.table.vectors(labels, max(self.table.width, len(self.class_names or ())))

    def label_text(self, index: int) -> str:
        """An item's class, classes or numbers, in words."""
        label = int(self.labels[index])
        if self.task == REGRESSION and self.table:
            return ", ".join(f"{value:g}" for value in self.table.entries[label])
        ids = self.table.entries[label] if self.table else [label]
        return ", ".join(label_text(self.class_names, each) for each in ids)

    def sample(self, index: int) -> Sample:
        """An item's pixels and boxes, before any transform."""
        return self.decode(index, self.read(index))

    def read(self, index: int) -> Sample:
        """An item as it is stored."""
        try:
            return self._cropped(index)
        except (BadImage, BadRecord) as fault:
            raise self._unusable(index, fault) from fault

    def decode(
        self, index: int, sample: Sample, least_side: int | None = None, as_tensorflow: bool = False
    ) -> Sample:
        """Decodes what `read` gave, in place. `least_side` lets a large JPEG come out smaller."""
        try:
            sample.decode(least_side, as_tensorflow)
        except BadImage as fault:
            raise self._unusable(index, fault) from fault
        return sample

    def content(self, index: int) -> bytes:
        """The bytes of an item's whole image as it is stored, which tell it from any other."""
        try:
            image = self._stored_image(self.rows[index])
        except (BadImage, BadRecord) as fault:
            raise self._unusable(index, fault) from fault
        return image if isinstance(image, bytes) else image.tobytes()

    def _stored_image(self, row: np.void) -> bytes | np.ndarray:
        return self._read(row).image

    def _unusable(self, index: int, fault: Exception) -> DataError:
        return DataError(f"Cannot use {self.origin(index)}: {fault}. {SKIP_HINT}")

    @staticmethod
    def transformed(sample: Sample, transform: Callable[[Any], Any] | None) -> Any:
        """The sample's image, in the form that `transform` takes, put through it."""
        if isinstance(transform, Preprocessing):
            return transform(sample.pixels, sample.boxes)
        image: Any = sample.pixels
        if (image.dtype == np.uint8 or sample.had_integers) and image.shape[2] in (1, 3):
            image = to_pillow(image).convert("RGB")
        return image if transform is None else transform(image)

    def subset(self, indices: Sequence[int] | np.ndarray) -> Self:
        """The items at `indices`, as a dataset with the same classes and transform."""
        part = copy.copy(self)
        part.rows = self.rows[np.asarray(indices, int)]
        return part

    def find_bad_items(self) -> dict[int, str]:
        """Decodes every item, and says what is wrong with each that fails."""

        def fault_of(index: int) -> str | None:
            try:
                _ = self._cropped(index).pixels
            except (BadImage, BadRecord) as fault:
                return f"{self.origin(index)}: {fault}"
            return None

        faults = in_threads(fault_of, len(self), f"Checking {self.split}")
        return {index: fault for index, fault in enumerate(faults) if fault}

    def drop_bad_items(self) -> None:
        """Leaves out what `find_bad_items` finds, and notes it in `skipped`."""
        bad = self.find_bad_items()
        self.skipped += bad.values()
        self.rows = np.delete(self.rows, list(bad))

    def report_skipped(self) -> None:
        """Logs the first few of `skipped`."""
        if self.skipped:
            faults = listing(self.skipped, 5, "\n  ")
            log.warning("Skipped %d bad in %s:\n  %s", len(self.skipped), self.split, faults)

    def _cropped(self, index: int) -> Sample:
        row = self.rows[index]
        sample = self._read(row)
        if row["box"] == WHOLE_IMAGE:
            return sample
        height, width, _ = sample.pixels.shape
        region = box_region(height, width, sample.boxes[row["box"]])
        crop = sample.pixels[region].copy()  # A view would keep the whole image alive.
        return Sample(crop, had_integers=sample.had_integers)

    def __repr__(self) -> str:
        return f"<{self.name}, {self.split}: {len(self)} images, {self.num_classes} classes>"


def in_threads[Result](work: Callable[[int], Result], count: int, title: str) -> Iterator[Result]:
    """Yields `work` of each number below `count`, in order, from threads and under a bar."""
    workers = min(core_count(), 16)
    with ThreadPoolExecutor(workers) as pool:
        futures = (pool.submit(work, number) for number in range(count))
        ahead = list(islice(futures, 4 * workers))  # Bounds the results held in memory.
        for _ in tqdm(range(count), title, unit="image", leave=False, disable=None, delay=0.5):
            ahead += islice(futures, 1)
            yield ahead.pop(0).result()
