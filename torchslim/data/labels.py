"""Settles which of a model's outputs each of a dataset's labels means."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from torchslim.data.adapter import AdaptedDataset
from torchslim.data.class_names import BACKGROUND, ids_by_key, name_key
from torchslim.data.dataset import ImageDataset
from torchslim.errors import DataError, listing

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Classes:
    """A model's outputs."""

    count: int
    names: Sequence[str] | None = None
    offset: int | None = None  # What is subtracted from stored labels, once that is settled.

    def widened(self, count: int) -> "Classes":
        """For a head of another size. Labels past a narrower one are refused later."""
        names = self.names and [*self.names, *[""] * (count - self.count)]
        return Classes(count, names if count >= self.count else None, self.offset)


def require_labels(dataset: ImageDataset) -> None:
    if dataset.is_detection:
        raise DataError(f"{dataset.name} has boxes, not image labels. Pass --crop_boxes.")
    if dataset.labels.min() < 0:
        place = dataset.origin(int(dataset.labels.argmin()))
        raise DataError(f"There is no label in {place}. Choose another split or --label_key.")


def classes_for_training(
    dataset: ImageDataset,
    offset: int | None,
    known: Classes | None,
    as_slim: bool,
    resuming: bool = False,
) -> Classes:
    """`known`, if that head serves this dataset; else the classes of a new head."""
    count, names = dataset.num_classes + dataset.labels_offset, dataset.class_names
    arranged = _keys if offset is None else lambda names: [*map(name_key, names)]  # Then ids rule.
    if offset is None and resuming and known and known.offset:
        offset = known.offset
    if offset is None:
        offset = dataset.labels_offset or _offset_for(dataset, known.count if known else 0, as_slim)
        if offset:
            direction = "start at 1" if offset > 0 else "lack the checkpoint's background class"
            log.info("The labels %s, so --labels_offset is %d", direction, offset)
    padded = [*["background"] * -offset, *names, *[""] * (count - len(names))] if names else None
    ours = Classes(count - offset, padded and padded[max(offset, 0) :], offset)
    if ours.count == 1:
        log.warning("The data has only one class, so there is nothing to learn")
    if known and known.count == ours.count and known.names:
        same = not ours.names or arranged(ours.names) == arranged(known.names)
        return Classes(known.count, known.names, offset) if same else ours
    return ours


def same_classes(new: Classes, known: Classes | None) -> bool:
    return known is not None and known.count == new.count and known.names in (None, new.names)


def _keys(names: Sequence[str]) -> list[str]:
    return sorted(map(name_key, names))


def _offset_for(dataset: ImageDataset, known_count: int, as_slim: bool) -> int:
    count, names = dataset.num_classes + dataset.labels_offset, dataset.class_names
    if (count, known_count) == (1000, 1001):
        return -1
    first_name = name_key(names[0]) if names else ""
    if dataset.labels.min() == 0 or first_name not in BACKGROUND or known_count == count:
        return 0
    # A class 0 that the dataset names is kept, so that ids stay those of its labels.txt.
    return int(known_count == count - 1 or not (first_name or as_slim))


def label_map(dataset: ImageDataset, model: Classes, offset: int | None) -> np.ndarray:
    """For each stored label, the model's output. Names decide where both sides have them."""
    used = np.unique(dataset.labels)
    outputs = None
    if dataset.class_names and model.names and offset is None:
        outputs = by_name(dataset.class_names, used, model.names)
    if outputs is None:
        offset = dataset.labels_offset or model.offset if offset is None else offset
        offset = _offset_by_count(dataset, model.count) if offset is None else offset
        outputs = np.arange(used[-1] + 1) - offset
    for label in used[(outputs[used] < 0) | (outputs[used] >= model.count)][-1:]:
        raise DataError(
            f"The label {label} in {dataset.origin(int(np.argmax(dataset.labels == label)))} is "
            f"outside the model's {model.count} classes (labels_offset {offset}). Check that the "
            "checkpoint was trained on this dataset, or pass --labels_offset."
        )
    return outputs


def _offset_by_count(dataset: ImageDataset, model_count: int) -> int:
    count = dataset.num_classes + dataset.labels_offset
    offset = _offset_for(dataset, model_count, as_slim=True)
    if offset:
        log.info("The data has %d classes and the model %d: offset %d", count, model_count, offset)
    elif count < model_count and dataset.class_names:
        raise DataError(
            f"{dataset.name} has {count} classes and the model has {model_count}. Fine-tune it on "
            "this dataset first or, if the ids do agree, pass --labels_offset=0."
        )
    elif count < model_count:
        log.warning("The data's labels cover %d of the model's %d classes", count, model_count)
    return offset


def by_name(stored: Sequence[str], used: np.ndarray, names: Sequence[str]) -> np.ndarray | None:
    """None unless every label that is used has a name."""
    theirs, count = [name_key(name) for name in stored], len(names)
    ours = [name_key(name) for name in names]
    if used[-1] >= len(theirs) or not all(theirs[label] for label in used):
        return None
    for shift in 0, 1, -1:  # In order, two classes may share a name, as ImageNet's cranes do.
        if all(0 <= n - shift < count and ours[n - shift] == theirs[n] for n in used):
            return np.arange(len(theirs)) - shift
    output_of = ids_by_key(names)
    if unknown := [theirs[label] for label in used if theirs[label] not in output_of]:
        raise DataError(
            f"The model does not know the classes {listing(unknown, 5)}; it has "
            f"{listing(names, 5)}. To match by id instead, pass --labels_offset=0."
        )
    log.info("The classes are in another order than the model's, and are matched by name")
    return np.array([output_of.get(name, -1) for name in theirs])


def outputs_for(dataset: AdaptedDataset, model: Classes, offset: int | None) -> np.ndarray | None:
    """For each stored label, the model's output. None where the labels are not known ahead."""
    if dataset.images:
        require_labels(dataset.images)
        return label_map(dataset.images, model, offset)
    if dataset.class_names and model.names and offset is None:
        return by_name(dataset.class_names, np.arange(len(dataset.class_names)), model.names)
    return None


def named_after(dataset: AdaptedDataset, model: Classes, offset: int | None) -> Classes:
    """Gives a model with no class names those of the dataset that it is scored on."""
    if model.names or not (dataset.images and dataset.class_names):
        return model
    outputs = label_map(dataset.images, model, offset)
    names = dict(zip(outputs.tolist(), dataset.class_names, strict=False))
    return Classes(model.count, [names.get(n, "") for n in range(model.count)], -int(outputs[0]))
