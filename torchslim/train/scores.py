"""Runs a model over a dataset, each image once, and sums up how it did."""

import math
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from tqdm import tqdm

from torchslim.data import ImageDataset
from torchslim.data.class_names import label_text
from torchslim.data.splits import UNSPLIT
from torchslim.errors import DataError, plural
from torchslim.train import batches, devices
from torchslim.train.batches import Examples
from torchslim.train.ranks import Ranks
from torchslim.train.settings import EvalSettings, TrainSettings


@dataclass
class Scores:
    """The arrays have one entry an image, in the dataset's order. They are empty where the model
    is no classifier, and only `loss` is known."""

    count: int
    loss: float | None
    class_names: list[str] = field(repr=False)
    labels: np.ndarray = field(repr=False)
    predictions: np.ndarray = field(repr=False)
    confidences: np.ndarray = field(repr=False)
    ranks: np.ndarray = field(repr=False)
    """How many classes scored above the true one."""
    split: str = ""

    @property
    def accuracy(self) -> float:
        """The share of images whose top class is the true one."""
        return float(np.mean(self.labels == self.predictions)) if len(self.labels) else math.nan

    @property
    def recall_5(self) -> float:
        """The share of images whose true class is among the top five."""
        return float(np.mean(self.ranks < 5)) if len(self.labels) else math.nan

    @property
    def merit(self) -> float:
        """What the best checkpoint has most of."""
        return self.accuracy if len(self.labels) else -(self.loss or 0)

    def per_class(self) -> list[dict[str, Any]]:
        """Name, count, precision and recall; None for a ratio of nothing."""
        hits = self.labels[self.labels == self.predictions]
        columns = (
            np.bincount(each, minlength=len(self.class_names)).tolist()
            for each in (self.labels, self.predictions, hits)
        )
        return [
            {
                "class": name,
                "count": true,
                "precision": right / predicted if predicted else None,
                "recall": right / true if true else None,
            }
            for name, true, predicted, right in zip(self.class_names, *columns, strict=True)
        ]

    def confusion(self, group: int = 1) -> np.ndarray:
        """Rows are true classes and columns predicted ones, `group` classes to a cell."""
        side = math.ceil(len(self.class_names) / group)
        cells = self.labels // group * side + self.predictions // group
        return np.bincount(cells, minlength=side * side).reshape(side, side)

    def summaries(self) -> dict[str, float]:
        """Under slim's TensorBoard tags."""
        values = {"eval/Accuracy": self.accuracy, "eval/Recall_5": self.recall_5}
        loss = {} if self.loss is None else {"eval/Loss": self.loss}
        return values | loss if len(self.labels) else loss

    def __str__(self) -> str:
        images = f"on {plural(self.count, 'image')}"
        images += f" of the {self.split} split" if self.split not in ("", UNSPLIT) else ""
        if not len(self.labels):
            return f"loss {self.loss:.4f} {images}"
        return f"accuracy {self.accuracy:.4f}, recall at 5 {self.recall_5:.4f} {images}"


def score(
    model: nn.Module,
    examples: Examples,
    class_names: Sequence[str] | None,
    settings: TrainSettings | EvalSettings,
    ranks: Ranks,
    loss: Callable[[Any, Any], Tensor] | None = None,
    as_written: bool = False,
) -> Scores:
    """Each rank takes one stretch of the dataset, so none is padded and none counts twice."""
    batch_size, most_batches = settings.batch_size, getattr(settings, "max_num_batches", None)
    count = min(len(examples), (most_batches or len(examples)) * batch_size)
    share = range(count * ranks.rank // ranks.count, count * (ranks.rank + 1) // ranks.count)
    starts = range(0, len(share), batch_size)
    draws = batches.ordered_draws(share, batch_size)
    rows, loss_sum, width = [torch.zeros(0, 4, dtype=torch.float64)], 0.0, 0
    stream = batches.batches(examples, draws, settings.num_workers, ranks)
    bar = tqdm(
        starts, "Scoring", unit="batch", leave=False, disable=None if ranks.is_chief else True
    )
    fast = model if as_written else devices.for_inference(model, len(share), ranks.device)
    with devices.evaluating(model), closing(stream):
        for start, batch in zip(bar, stream, strict=True):
            images, labels = batches.to_device(batch, ranks.device, devices.memory_format(model))
            logits = fast(images)
            if loss:
                loss_sum += float(loss(logits, labels)) * len(share[start : start + batch_size])
            if not loss or _is_classification(logits, labels):
                rows.append(_outcomes(logits, labels))
                width = logits.shape[1]
    parts, loss_sums, widths = zip(
        *ranks.gather((torch.cat(rows).numpy(), loss_sum, width)), strict=True
    )
    labels, predictions, confidences, places = np.concatenate(parts).T
    names = [label_text(class_names, n) for n in range(max(widths))]
    return Scores(
        count,
        sum(loss_sums) / count if loss else None,
        names,
        labels.astype(int),
        predictions.astype(int),
        confidences,
        places.astype(int),
        examples.dataset.split if isinstance(examples.dataset, ImageDataset) else "",
    )


def _is_classification(logits: Any, labels: Any) -> bool:
    if not isinstance(logits, Tensor) or not isinstance(labels, Tensor):
        return False
    shaped = logits.ndim == 2 and labels.ndim == 1 and labels.dtype == torch.int64
    return shaped and bool(labels.min() >= 0 and labels.max() < logits.shape[1])


def _outcomes(logits: Tensor, labels: Tensor) -> Tensor:
    if not _is_classification(logits, labels):
        raise DataError(
            "Scoring needs logits shaped [batch, classes] and labels within those classes. Check "
            "that the model has a head for this dataset."
        )
    if logits.isnan().any():
        raise DataError("The model's logits are NaN. Check its weights and its preprocessing.")
    confidences, predictions = logits.float().softmax(1).max(1)[0], logits.argmax(1)
    places = (logits > logits.gather(1, labels[:, None])).sum(1)
    return torch.stack(
        [each.cpu().double() for each in (labels, predictions, confidences, places)], 1
    )
