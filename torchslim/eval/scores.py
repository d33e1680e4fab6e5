"""How a model did on a dataset."""

import math
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from torchslim.data.splits import UNSPLIT
from torchslim.errors import plural


@dataclass
class Scores:
    """What `evaluate` returns.

    The arrays have one entry an image, in the dataset's order. They are empty where the model is
    no classifier, and only `loss` is known.
    """

    count: int
    loss: float | None
    class_names: list[str] = field(repr=False)
    labels: np.ndarray = field(repr=False)
    predictions: np.ndarray = field(repr=False)
    confidences: np.ndarray = field(repr=False)
    ranks: np.ndarray = field(repr=False)
    """How many classes scored above the true one."""
    split: str = ""
    class_ids: list[int] = field(default_factory=list, repr=False)
    """The owner's id for each class. `labels` and `predictions` count the model's outputs."""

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
        """The number by which checkpoints are ranked: the accuracy, or else minus the loss."""
        return self.accuracy if len(self.labels) else -(self.loss or 0)

    def per_class(self) -> list[dict[str, Any]]:
        """Lists each class's name, id, count, precision and recall. A ratio of nothing is None."""
        ids = self.class_ids or range(len(self.class_names))
        hits = self.labels[self.labels == self.predictions]
        columns = (
            np.bincount(each, minlength=len(self.class_names)).tolist()
            for each in (self.labels, self.predictions, hits)
        )
        return [
            {
                "class": name,
                "id": label,
                "count": true,
                "precision": right / predicted if predicted else None,
                "recall": right / true if true else None,
            }
            for name, label, true, predicted, right in zip(
                self.class_names, ids, *columns, strict=True
            )
        ]

    def confusion(self, group: int = 1) -> np.ndarray:
        """Counts true classes (rows) against predicted ones, `group` classes to a cell."""
        side = math.ceil(len(self.class_names) / group)
        cells = self.labels // group * side + self.predictions // group
        return np.bincount(cells, minlength=side * side).reshape(side, side)

    def summaries(self) -> dict[str, float]:
        """The scores under slim's TensorBoard tags."""
        values = {"eval/Accuracy": self.accuracy, "eval/Recall_5": self.recall_5}
        loss = {} if self.loss is None else {"eval/Loss": self.loss}
        return values | loss if len(self.labels) else loss

    def __str__(self) -> str:
        images = f"on {plural(self.count, 'image')}"
        images += f" of the {self.split} split" if self.split not in ("", UNSPLIT) else ""
        if not len(self.labels):
            return f"loss {self.loss:.4f} {images}"
        return f"accuracy {self.accuracy:.4f}, recall at 5 {self.recall_5:.4f} {images}"
