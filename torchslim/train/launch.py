"""`fit`, the one function that trains."""

import logging
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from torch import nn

from torchslim.errors import UsageError
from torchslim.io.files import PathLike
from torchslim.nets.net import Net
from torchslim.train.clones import run_on_clones
from torchslim.train.job import prepared
from torchslim.train.loop import train
from torchslim.train.ranks import Ranks
from torchslim.train.recipe import Loss
from torchslim.train.scores import Scores
from torchslim.train.settings import TrainSettings, paths_as_settings
from torchslim.weights.saving import unwrapped

log = logging.getLogger(__name__)


@dataclass
class Trained:
    """What `fit` returns."""

    model: nn.Module
    """In eval mode, with the weights that were scored."""
    checkpoint: Path
    step: int
    scores: Scores | None
    """On the validation data, if there is any."""
    best_checkpoint: Path | None


def fit(
    model: nn.Module | PathLike | None = None,
    data: Any = None,
    validation: Any = None,
    *,
    loss: Loss | None = None,
    **settings: Any,
) -> Trained:
    """Trains any module, or the net of `ckpt=` or `model_name=`, and saves TensorFlow checkpoints.

    `data` and `validation` are paths or map-style datasets of (input, target). `loss(output,
    target)` replaces the cross-entropy. `settings` are the flags of `torchslim train`.
    The run resumes if `train_dir` holds one.
    """
    module, data, validation = paths_as_settings(
        settings, ckpt=model, data=data, validation_data=validation
    )
    chosen = TrainSettings.from_keywords(**settings)
    if data is None and chosen.data is None:
        raise UsageError("Give the images to train on with --data.")
    if loss and (chosen.class_weights or chosen.label_smoothing):
        raise UsageError("class_weights and label_smoothing belong to the default loss, not yours.")
    trained = run_on_clones(partial(_train, module, data, validation, loss, chosen), chosen)
    if module is not None and trained.model is not unwrapped(module):  # The clones trained copies.
        _take_over(unwrapped(module), trained.model)
        trained.model = unwrapped(module).eval()
    return trained


def _train(
    model: nn.Module | None,
    data: Any,
    validation: Any,
    loss: Loss | None,
    settings: TrainSettings,
    ranks: Ranks,
) -> Trained:
    with prepared(model, data, validation, settings, ranks, classifies=loss is None) as job:
        step, scores = train(job, loss, ranks)
    if isinstance(job.model, Net):
        job.model.global_step = step
    best = job.folder.best and job.folder.prefix(job.folder.best[0])
    return Trained(job.model.eval(), job.folder.prefix(step), step, scores, best)


def _take_over(model: nn.Module, trained: nn.Module) -> None:
    if isinstance(model, Net) and isinstance(trained, Net):
        if model.num_classes != trained.num_classes:
            model.reset_classifier(trained.num_classes)
        model.labels, model.labels_offset = trained.labels, trained.labels_offset
        model.global_step = trained.global_step
    model.load_state_dict(trained.state_dict())
