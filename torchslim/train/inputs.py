"""Fits a dataset to a model: its preprocessing and its labels."""

from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from torchslim.data import ImageDataset, Preprocessing
from torchslim.errors import UsageError
from torchslim.train.batches import Examples, to_device
from torchslim.train.classes import Classes, by_name, label_map, require_labels
from torchslim.train.devices import evaluating
from torchslim.train.settings import ModelSettings


def preprocessing_for(model: nn.Module, settings: ModelSettings) -> Preprocessing | None:
    """For evaluation. None leaves it to the dataset's own transform."""
    name, size = settings.preprocessing_name, settings.image_size
    own = getattr(model, "transform", None)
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
) -> Examples:
    if isinstance(dataset, ImageDataset):
        require_labels(dataset)
        classes = classes or Classes(dataset.num_classes, offset=dataset.labels_offset)
        return Examples(dataset, preprocessing, label_map(dataset, classes, labels_offset))
    names = getattr(dataset, "classes", None)  # As torchvision's datasets have.
    if names and classes and classes.names and labels_offset is None:
        outputs = by_name([str(name) for name in names], np.arange(len(names)), classes.names)
        return Examples(dataset, preprocessing, outputs)
    return Examples(dataset, preprocessing, labels_offset=labels_offset or 0)


def sample_batch(dataset: Any, preprocessing: Preprocessing | None, model: nn.Module) -> Any:
    images, _ = Examples(dataset, preprocessing).load([(0, 0), (0, 1)])
    return to_device(images, _home(model), torch.preserve_format)


def output_width(model: nn.Module, images: Any) -> int:
    with evaluating(model):
        logits = model(images)
    if not isinstance(logits, Tensor) or logits.ndim != 2:
        raise UsageError("The model must return logits shaped [batch, classes], or pass a loss.")
    return logits.shape[1]


def _home(model: nn.Module) -> torch.device:
    return next((parameter.device for parameter in model.parameters()), torch.device("cpu"))
