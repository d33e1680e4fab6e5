"""What a model's outputs mean: its targets, its loss and its metrics."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from torchslim.data.adapter import AdaptedDataset
from torchslim.data.dataset import ImageDataset
from torchslim.data.labels import Classes, outputs_for, require_labels, table_outputs
from torchslim.errors import DataError
from torchslim.eval.scores import ClassScores, Scores

Loss = Callable[[Any, Any], Tensor]


class Task(nn.Module):
    """The interface that training and scoring use. It moves with `.to(device)`."""

    classes: Classes | None = None
    reports_loss = False  # Whether scoring sums the loss too.
    has_groups = True  # Whether `groups` can tell which targets are alike.

    def target_encoder(self, dataset: AdaptedDataset) -> Callable[[Any], Any]:
        """Makes the function that turns a batch of stored targets into the loss's, on the host."""
        raise NotImplementedError

    def loss(self, outputs: Any, targets: Any) -> Tensor:
        """The mean loss of a batch."""
        raise NotImplementedError

    def units(self) -> tuple[Tensor, Tensor] | None:
        """The centre and the spread of each output, if they are not those of logits."""
        return None

    def groups(self, targets: Any) -> list[np.ndarray]:
        """Lists the places, among some targets, of those that are alike."""
        raise NotImplementedError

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

    def groups(self, targets: Tensor) -> list[np.ndarray]:
        return places_by_value(targets.cpu().numpy())

    def step_metrics(self, outputs: Tensor, targets: Tensor) -> dict[str, Tensor]:
        return {"train/Accuracy": (outputs.argmax(1) == targets).float().mean()}

    def outcomes(self, outputs: Any, targets: Any) -> Tensor:
        if not _are_logits(outputs):
            raise DataError("Scoring needs logits shaped [batch, classes]. Check the model's head.")
        return _class_outcomes(outputs, targets)

    def scores(self, outcomes: np.ndarray, count: int, loss: float | None, split: str) -> Scores:
        scores = _class_scores(outcomes, self.classes, count, loss, split)
        if self.class_weights is not None:
            scores.class_weights = self.class_weights.cpu().numpy().astype(float)
        return scores

    def captions(self, targets: Tensor) -> list[str]:
        return [self.classes.text_of(output) for output in targets.tolist()]


class VectorTask(Task):
    """A task whose target is a row of floats, with one for each of the model's outputs."""

    classes: Classes

    def __init__(self, classes: Classes) -> None:
        super().__init__()
        self.classes = classes

    def target_encoder(self, dataset: AdaptedDataset) -> Callable[[Any], Any]:
        if dataset.images is None:
            return self._checked
        return partial(self._looked_up, dataset.images, table_outputs(dataset.images, self.classes))

    def _looked_up(self, dataset: ImageDataset, outputs: np.ndarray, labels: Tensor) -> Tensor:
        stored, used = dataset.target_vectors(labels.tolist()), np.flatnonzero(outputs >= 0)
        used = used[outputs[used] < self.classes.count]
        targets = np.zeros((len(stored), self.classes.count), np.float32)
        targets[:, outputs[used]] = stored[:, used]
        return torch.from_numpy(targets)

    def _checked(self, targets: Any) -> Tensor:
        count = self.classes.count
        if not isinstance(targets, Tensor) or targets[0].numel() != count:
            raise DataError(f"For {self.classes.task}, each target must be {count} numbers.")
        return targets.reshape(-1, count).float()

    def outcomes(self, outputs: Any, targets: Any) -> Tensor:
        if not _are_logits(outputs):
            raise DataError("Scoring needs outputs shaped [batch, count]. Check the model's head.")
        return torch.cat([outputs.float(), targets], 1)

    @staticmethod
    def halves(outcomes: np.ndarray) -> list[np.ndarray]:
        """The outputs and the targets in a dataset's outcomes."""
        _require_numbers(outcomes)
        return np.split(outcomes, 2, axis=1)


class CustomLoss(Task):
    """A user's loss. Accuracy is scored too where outputs and targets look like a classifier's."""

    reports_loss, has_groups = True, False

    def __init__(self, loss: Loss, classes: Classes | None, labels_offset: int | None) -> None:
        super().__init__()
        self.function, self.classes, self.labels_offset = loss, classes, labels_offset

    def target_encoder(self, dataset: AdaptedDataset) -> Callable[[Any], Any]:
        offset = self.labels_offset
        if ours := dataset.images:
            require_labels(ours)
            if ours.table:
                return lambda labels: torch.from_numpy(ours.target_vectors(labels.tolist()))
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
        if len(outcomes) != count:
            return Scores(count, loss, split)
        return _class_scores(outcomes, self.classes or Classes(0), count, loss, split)


def _are_logits(outputs: Any) -> bool:
    return isinstance(outputs, Tensor) and outputs.ndim == 2


def _class_outcomes(logits: Tensor, labels: Tensor) -> Tensor:
    """The label, the top class, its probability, the label's rank, the margin and the width."""
    # Softmax would wake all of PyTorch's threads, which then spin on the cores that decode.
    confidences = 1 / (logits.float() - logits.amax(1, keepdim=True)).exp().sum(1)
    predictions = logits.argmax(1)
    ranks = (logits > logits.gather(1, labels[:, None])).sum(1)
    margins, widths = logits[:, -1] - logits[:, 0], torch.full_like(labels, logits.shape[1])
    columns = labels, predictions, confidences, ranks, margins.nan_to_num(), widths
    return torch.stack([column.float() for column in columns], 1)


def _class_scores(
    outcomes: np.ndarray, classes: Classes, count: int, loss: float | None, split: str
) -> ClassScores:
    _require_numbers(outcomes)
    labels, predictions, ranks, widths = outcomes.T[[0, 1, 3, 5]].astype(int)
    outputs = range(widths.max(initial=0))
    names, ids = list(map(classes.text_of, outputs)), list(map(classes.id_of, outputs))
    confidences = outcomes[:, 2].astype(float)
    arrays = labels, predictions, confidences, ranks
    return ClassScores(count, loss, split, names, *arrays, ids, outcomes[:, 4])


def _require_numbers(outcomes: np.ndarray) -> None:
    if np.isnan(outcomes).any():
        raise DataError("The model's logits are NaN. Check its weights and its preprocessing.")


def places_by_value(values: np.ndarray) -> list[np.ndarray]:
    """For each distinct value, the places that hold it."""
    order = np.argsort(values, kind="stable")
    return np.split(order, np.flatnonzero(np.diff(values[order])) + 1)
