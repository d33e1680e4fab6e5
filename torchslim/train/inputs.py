"""Fits a dataset to a model: its preprocessing and its labels."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from torchslim.data import ImageDataset, Preprocessing
from torchslim.errors import TorchslimError, UsageError
from torchslim.train.batches import Examples, to_device
from torchslim.train.classes import Classes, label_map, require_labels
from torchslim.train.devices import evaluating
from torchslim.train.settings import ModelSettings


def preprocessing_for(model: nn.Module, settings: ModelSettings) -> Preprocessing | None:
    """For evaluation. None leaves it to the dataset's own transform."""
    own, name, size = (
        getattr(model, "transform", None),
        settings.preprocessing_name,
        settings.image_size,
    )
    if isinstance(own, Preprocessing):
        return replace(own, name=name or own.name, size=size or own.size)
    if name and not size:
        raise UsageError("preprocessing_name needs image_size with a module of your own.")
    return Preprocessing(name, size, 1 if settings.use_grayscale else 3) if name and size else None


def examples_for(
    dataset: Any,
    preprocessing: Preprocessing | None,
    classes: Classes | None,
    labels_offset: int | None,
    seed: int = 0,
    trained_on: bool = False,
) -> Examples:
    if not isinstance(dataset, ImageDataset):
        return Examples(dataset, preprocessing, None, labels_offset or 0, seed)
    require_labels(dataset)
    if classes is None:
        classes, labels_offset = (
            Classes(dataset.num_classes),
            labels_offset or dataset.labels_offset,
        )
    elif trained_on and not classes.names:  # Its offset is settled, even if it is zero.
        labels_offset = classes.offset
    return Examples(dataset, preprocessing, label_map(dataset, classes, labels_offset), 0, seed)


def sample_batch(dataset: Any, preprocessing: Preprocessing | None, model: nn.Module) -> Any:
    batch = Examples(dataset, preprocessing)[[(0, 0), (0, 1)]]
    if isinstance(batch, TorchslimError):
        raise batch
    return to_device(batch[0], _home(model), torch.preserve_format)


def output_width(model: nn.Module, images: Any) -> int:
    with evaluating(model):
        logits = model(images)
    if not isinstance(logits, Tensor) or logits.ndim != 2:
        raise UsageError("The model must return logits shaped [batch, classes], or pass a loss.")
    return logits.shape[1]


def _home(model: nn.Module) -> torch.device:
    return next((parameter.device for parameter in model.parameters()), torch.device("cpu"))
