"""One view of any dataset, ours or a user's, so that no later code asks which it is."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from torchslim.data.dataset import ImageDataset
from torchslim.errors import UsageError


@dataclass(frozen=True)
class AdaptedDataset:
    """A map-style dataset of (input, target), with what is known about it."""

    items: Any
    name: str
    split: str = ""
    class_names: Sequence[str] | None = None
    images: ImageDataset | None = None  # The same dataset, if it is one of ours.
    origin: Callable[[int], str] = str  # Names an item in a message or a report.

    def __len__(self) -> int:
        return len(self.items)

    @property
    def labels(self) -> np.ndarray | None:
        """Every item's stored label, where that is known without reading the items."""
        return None if self.images is None else self.images.labels


def adapt_dataset(dataset: Any) -> AdaptedDataset:
    """Wraps one of our datasets, or any map-style one."""
    if isinstance(dataset, ImageDataset):
        return AdaptedDataset(
            dataset, dataset.name, dataset.split, dataset.class_names, dataset, dataset.origin
        )
    if not (hasattr(dataset, "__getitem__") and hasattr(dataset, "__len__") and len(dataset)):
        raise UsageError("The data must be a path, or a map-style dataset that is not empty.")
    name = str(getattr(dataset, "name", type(dataset).__name__))
    names = [str(each) for each in getattr(dataset, "classes", ())]  # As torchvision's have.
    return AdaptedDataset(dataset, name, class_names=names or None)
