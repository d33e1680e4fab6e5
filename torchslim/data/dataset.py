"""What every dataset offers, whatever it is stored in."""

import logging
import os
from abc import abstractmethod
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from itertools import islice
from typing import Any, TypeVar

import numpy as np
import torch
from tqdm import tqdm

from torchslim.data.crops import box_region
from torchslim.data.images import BadImage, decode, to_pillow
from torchslim.data.preprocessing import Preprocessing
from torchslim.errors import DataError, listing
from torchslim.io.records import BadRecord

log = logging.getLogger(__name__)

NO_LABEL = -1
WHOLE_IMAGE = -1
SKIP_HINT = "Replace it, or pass --skip_bad_records to go on without it."
# One row per item: the file, the place in it, the box to crop if any, and the label.
ROW = np.dtype([("file", "<i4"), ("offset", "<i8"), ("box", "<i4"), ("label", "<i4")])

Result = TypeVar("Result")


@dataclass
class Sample:
    image: bytes | np.ndarray  # Still encoded, where it can be, so that a crop can decode less.
    boxes: np.ndarray = field(default_factory=lambda: np.zeros((0, 4), np.float32))
    """xmin, ymin, xmax, ymax, from 0 to 1."""
    box_labels: np.ndarray = field(default_factory=lambda: np.zeros(0, np.int64))

    @property
    def pixels(self) -> np.ndarray:
        """Height, width, channels: uint8, or floats from 0 to 1."""
        if isinstance(self.image, bytes):
            self.image = decode(self.image)
        return self.image


class ImageDataset(torch.utils.data.Dataset):
    """Pairs of an image and a label.

    Without a transform the image is a PIL image in RGB, or an array if its pixels are floats or
    have other than 1 or 3 channels. In a detection set the label is a dict of `boxes` and `labels`.
    """

    name: str
    split: str
    layout: str
    """How the data was found to be stored, in words."""
    rows: np.ndarray
    class_names: list[str] | None = None
    """By label, before `labels_offset`. A label with no name has an empty one."""
    is_detection: bool = False
    is_photographic: bool = True
    """Whether every image is uint8, in grey or colour."""
    box_counts: dict[int, int]
    """In a detection set, how many boxes have each label."""
    transform: Callable[[Any], Any] | None = None
    labels_offset: int = 0
    skipped: list[str]
    """The bad records and images that `skip_bad_records` left out."""

    @abstractmethod
    def _read(self, row: np.void) -> Sample: ...

    @abstractmethod
    def origin(self, index: int) -> str:
        """The file of this item and, for a record, its number there."""

    @property
    def labels(self) -> np.ndarray:
        """Every item's label as it is stored; -1 where there is none."""
        return self.rows["label"]

    @property
    def num_classes(self) -> int:
        """Of the labels that occur, or of the class names if there are more."""
        counted = int(self.counted_labels().max(initial=NO_LABEL)) + 1
        return max(counted, len(self.class_names or ())) - self.labels_offset

    def counted_labels(self) -> np.ndarray:
        """The labels that there are: of the images or, in a detection set, of the boxes."""
        if self.is_detection:
            return np.repeat(list(self.box_counts), list(self.box_counts.values())).astype(int)
        return self.labels[self.labels != NO_LABEL]

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: int) -> tuple[Any, Any]:
        sample = self.sample(index)
        image = self.transformed(sample, self.transform)
        if self.is_detection:
            labels = torch.from_numpy(sample.box_labels - self.labels_offset)
            return image, {"boxes": torch.tensor(sample.boxes), "labels": labels}
        return image, int(self.labels[index]) - self.labels_offset

    def sample(self, index: int) -> Sample:
        """The decoded pixels and the boxes, before any transform."""
        return self.using(index, lambda sample: replace(sample, image=sample.pixels))

    def using(self, index: int, use: Callable[[Sample], Result]) -> Result:
        """Names the item if it, or its image as `use` decodes it, turns out to be damaged."""
        try:
            return use(self._cropped(index))
        except (BadImage, BadRecord) as fault:
            raise DataError(f"Cannot use {self.origin(index)}: {fault}. {SKIP_HINT}") from fault

    @staticmethod
    def transformed(
        sample: Sample,
        transform: Callable[[Any], Any] | None,
        rng: np.random.Generator | None = None,
    ) -> Any:
        """The sample's image, in the form that `transform` takes, put through it."""
        if isinstance(transform, Preprocessing):
            return transform(sample.pixels, sample.boxes, rng)
        image: Any = sample.pixels
        if image.dtype == np.uint8 and image.shape[2] in (1, 3):
            image = to_pillow(image).convert("RGB")
        return image if transform is None else transform(image)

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
        return Sample(sample.pixels[box_region(height, width, sample.boxes[row["box"]])])

    def __repr__(self) -> str:
        return f"<{self.name}, {self.split}: {len(self)} images, {self.num_classes} classes>"


def in_threads(work: Callable[[int], Result], count: int, title: str) -> Iterator[Result]:
    """`work` of each number below `count`, in order, with a progress bar. Decoders free the GIL."""
    workers = min(os.cpu_count() or 1, 16)
    with ThreadPoolExecutor(workers) as pool:
        futures = (pool.submit(work, number) for number in range(count))
        ahead = list(islice(futures, 4 * workers))  # Bounds the results held in memory.
        for _ in tqdm(range(count), title, unit="image", leave=False, disable=None, delay=0.5):
            ahead += islice(futures, 1)
            yield ahead.pop(0).result()
