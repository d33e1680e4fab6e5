"""Runs an exported model beside PyTorch."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from tqdm import tqdm

from torchslim.data import ImageDataset
from torchslim.errors import DataError
from torchslim.export import samples
from torchslim.export.settings import ExportSettings
from torchslim.export.target import LOGITS, OUTPUT, PROBABILITIES, Loaded, Outputs, Subject
from torchslim.train.classes import Classes, label_map, require_labels
from torchslim.train.devices import for_inference

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Accuracy:
    """Of PyTorch in float32, and of the exported model. None where the images have no labels."""

    count: int
    before: float | None
    after: float | None
    agreement: float
    """The share of images on which both give the same top class."""


def largest_difference(subject: Subject, loaded: Loaded, images: np.ndarray) -> float:
    worst = _compare(subject, _in_batches(loaded.run, images, subject), images)
    if loaded.run_encoded:
        how: Any = subject.model.transform
        files = samples.generated_files(len(images), how)
        outputs = _in_batches(loaded.run_encoded, files, subject)
        worst = max(worst, _compare(subject, outputs, np.stack([how(file) for file in files])))
    return worst


def _compare(subject: Subject, actual: Outputs, images: np.ndarray) -> float:
    result = subject.model(torch.from_numpy(images))
    # Where the logits are there to compare, the softmax is judged on them, and not a second time
    # for their rounding, which it magnifies.
    expected = {LOGITS: result, OUTPUT: result}
    if PROBABILITIES in actual:
        expected[PROBABILITIES] = torch.tensor(actual.get(LOGITS, result.numpy())).softmax(1)
    return max(samples.difference(actual[role], expected[role].numpy()) for role in actual)


def _in_batches(run: Callable[[Any], Outputs], inputs: Any, subject: Subject) -> Outputs:
    """A model of any batch size gets two sizes, to show that it is one."""
    count = len(inputs)
    batches = [part for part in (range(1), range(1, count)) if part]
    if size := subject.batch_size:
        batches = [range(start, start + size) for start in range(0, count, size)]
    gather: Any = np.stack if isinstance(inputs, np.ndarray) else list
    parts = [run(gather([inputs[n % count] for n in batch])) for batch in batches]
    return {role: np.concatenate([part[role] for part in parts])[:count] for role in parts[0]}


def accuracy_on(
    dataset: ImageDataset, subject: Subject, loaded: Loaded, classes: Classes, s: ExportSettings
) -> Accuracy:
    indices, step = samples.spread(dataset, s.scored_images), subject.batch_size or 16
    model = for_inference(subject.model, len(indices), torch.device("cpu"))
    before, after = list[int](), list[int]()
    for start in tqdm(range(0, len(indices), step), "Scoring", leave=False, disable=None):
        images = samples.inputs_from(dataset, indices[start : start + step], subject.model)
        before += model(torch.from_numpy(images)).argmax(1).tolist()
        after += next(iter(_in_batches(loaded.run, images, subject).values())).argmax(1).tolist()

    def share(these: Sequence[int], those: Any) -> float:
        return float(np.mean(np.equal(these, those)))

    try:
        require_labels(dataset)
        labels = label_map(dataset, classes, s.labels_offset)[dataset.labels[indices]]
    except DataError as error:
        log.warning("Accuracy cannot be taken. %s", error)
        return Accuracy(len(indices), None, None, share(before, after))
    return Accuracy(len(indices), share(before, labels), share(after, labels), share(before, after))
