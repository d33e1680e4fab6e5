"""What a model's outputs mean: its targets, its loss, its activation and its metrics."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from torchslim.data.adapter import AdaptedDataset
from torchslim.data.labels import Classes, outputs_for, require_labels
from torchslim.errors import DataError, UsageError
from torchslim.eval.scores import Scores

Loss = Callable[[Any, Any], Tensor]


class Task(nn.Module):
    """The interface that training, scoring and prediction use. It moves with `.to(device)`."""

    classes: Classes | None = None
    reports_loss = False  # Whether scoring sums the loss too.

    def target_encoder(self, dataset: AdaptedDataset) -> Callable[[Any], Any]:
        """Makes the function that turns a batch of stored targets into the loss's, on the host."""
        raise NotImplementedError

    def loss(self, outputs: Any, targets: Any) -> Tensor:
        """The mean loss of a batch."""
        raise NotImplementedError

    def activation(self, outputs: Any) -> Any:
        """Turns the model's outputs into predictions."""
        return outputs

    def step_metrics(self, outputs: Any, targets: Any) -> dict[str, Tensor]:
        """What a training step reports beside its loss. It must not wait for the device."""
        return {}

    def outcomes(self, outputs: Any, targets: Any) -> Tensor | None:
        """A row for each image, holding what `scores` needs; None if there is only a loss."""
        return None

    def scores(self, outcomes: np.ndarray, count: int, loss: float | None, split: str) -> Scores:
        """Sums up the outcomes of a whole dataset."""
        raise NotImplementedError

    def captions(self, targets: Any) -> list[str]:
        """A batch's targets in words, where they can be put so."""
        return []


class Classification(Task):
    """One class for each image, under a softmax cross-entropy."""

    classes: Classes
    class_weights: Tensor | None

    def __init__(
        self,
        classes: Classes,
        labels_offset: int | None = None,
        label_smoothing: float = 0.0,
        class_weights: Tensor | None = None,
    ) -> None:
        super().__init__()
        self.classes, self.labels_offset = classes, labels_offset
        self.label_smoothing = label_smoothing
        self.register_buffer("class_weights", class_weights)

    def target_encoder(self, dataset: AdaptedDataset) -> Callable[[Any], Any]:
        return partial(self._encode, outputs_for(dataset, self.classes, self.labels_offset))

    def _encode(self, outputs: np.ndarray | None, labels: Any) -> Tensor:
        if not isinstance(labels, Tensor) or labels.ndim != 1 or labels.dtype != torch.int64:
            raise DataError("Labels must be whole numbers, one an image. Or pass a loss.")
        if outputs is not None:
            return torch.from_numpy(outputs)[labels.cpu()]
        labels = labels - (self.labels_offset or 0)
        if outside := labels[(labels < 0) | (labels >= self.classes.count)].tolist():
            raise DataError(
                f"The label {outside[0]} is outside the model's {self.classes.count} classes."
            )
        return labels

    def loss(self, outputs: Tensor, targets: Tensor) -> Tensor:
        smoothing, weights = self.label_smoothing, self.class_weights
        each = F.cross_entropy(
            outputs.float(), targets, reduction="none", label_smoothing=smoothing
        )
        # Not divided by the batch's total weight, so that it is the same however it is shared out.
        return (each if weights is None else each * weights[targets]).mean()

    def activation(self, outputs: Tensor) -> Tensor:
        return outputs.float().softmax(1)

    def step_metrics(self, outputs: Tensor, targets: Tensor) -> dict[str, Tensor]:
        return {"train/Accuracy": (outputs.argmax(1) == targets).float().mean()}

    def outcomes(self, outputs: Any, targets: Any) -> Tensor:
        if not _are_logits(outputs):
            raise DataError("Scoring needs logits shaped [batch, classes]. Check the model's head.")
        return _class_outcomes(outputs, targets)

    def scores(self, outcomes: np.ndarray, count: int, loss: float | None, split: str) -> Scores:
        return _class_scores(outcomes, self.classes, count, loss, split)

    def captions(self, targets: Tensor) -> list[str]:
        return [self.classes.text_of(output) for output in targets.tolist()]


class CustomLoss(Task):
    """A user's loss. Accuracy is scored too where outputs and targets look like a classifier's."""

    reports_loss = True

    def __init__(self, loss: Loss, classes: Classes | None, labels_offset: int | None) -> None:
        super().__init__()
        self.function, self.classes, self.labels_offset = loss, classes, labels_offset

    def target_encoder(self, dataset: AdaptedDataset) -> Callable[[Any], Any]:
        offset = self.labels_offset
        if ours := dataset.images:
            require_labels(ours)
            offset = ours.labels_offset if offset is None else offset
        return lambda targets: targets - offset if offset else targets

    def loss(self, outputs: Any, targets: Any) -> Tensor:
        return self.function(outputs, targets)

    def outcomes(self, outputs: Any, targets: Any) -> Tensor | None:
        are_ids = isinstance(targets, Tensor) and targets.ndim == 1 and targets.dtype == torch.int64
        if (
            are_ids
            and _are_logits(outputs)
            and 0 <= targets.min() <= targets.max() < outputs.shape[1]
        ):
            return _class_outcomes(outputs, targets)
        return None

    def scores(self, outcomes: np.ndarray, count: int, loss: float | None, split: str) -> Scores:
        whole = outcomes if len(outcomes) == count else np.zeros((0, 5))
        return _class_scores(whole, self.classes or Classes(0), count, loss, split)


def parse_class_weights(text: str, targets: np.ndarray | None, count: int) -> Tensor:
    """Reads `--class_weights`. `targets` are the training set's, where they are known."""
    if text.strip().lower() == "balanced":
        if targets is None:
            raise UsageError(
                "This dataset does not list its labels. Give class_weights as numbers."
            )
        counts = np.bincount(targets, minlength=count)
        weights = len(targets) / np.count_nonzero(counts) / counts.clip(1)
    else:
        try:
            weights = np.array([float(part) for part in text.split(",") if part.strip()])
        except ValueError:
            weights = np.zeros(0)
        if len(weights) != count or not np.all((weights >= 0) & np.isfinite(weights)):
            raise UsageError(f"--class_weights takes `balanced` or {count} numbers from 0 up.")
    return torch.tensor(weights, dtype=torch.float32)


def _are_logits(outputs: Any) -> bool:
    return isinstance(outputs, Tensor) and outputs.ndim == 2


def _class_outcomes(logits: Tensor, labels: Tensor) -> Tensor:
    """The label, the top class, its probability, the label's rank, and the number of classes."""
    confidences, predictions = logits.float().softmax(1).amax(1), logits.argmax(1)
    ranks = (logits > logits.gather(1, labels[:, None])).sum(1)
    columns = labels, predictions, confidences, ranks, torch.full_like(labels, logits.shape[1])
    return torch.stack([column.float() for column in columns], 1)


def _class_scores(
    outcomes: np.ndarray, classes: Classes, count: int, loss: float | None, split: str
) -> Scores:
    if np.isnan(outcomes).any():
        raise DataError("The model's logits are NaN. Check its weights and its preprocessing.")
    labels, predictions, _, ranks, widths = outcomes.T.astype(int)
    outputs = range(widths.max(initial=0))
    names, ids = list(map(classes.text_of, outputs)), list(map(classes.id_of, outputs))
    confidences = outcomes[:, 2].astype(float)
    return Scores(count, loss, names, labels, predictions, confidences, ranks, split, ids)
