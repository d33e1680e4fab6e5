"""Scores a checkpoint or a module on a dataset."""

import logging
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from torch import nn

from torchslim.data import ImageDataset
from torchslim.data.opening import DataSource
from torchslim.errors import UsageError
from torchslim.io.events import EventWriter
from torchslim.io.files import PathLike
from torchslim.io.locate import spare_inputs
from torchslim.nets.net import Net
from torchslim.options import DataOptions
from torchslim.train import devices, reports
from torchslim.train.classes import Classes
from torchslim.train.clones import run_on_clones
from torchslim.train.inputs import examples_for, output_width, preprocessing_for, sample_batch
from torchslim.train.ranks import Ranks
from torchslim.train.recipe import Loss
from torchslim.train.scores import Scores, score
from torchslim.train.settings import EvalSettings, ModelSettings, paths_as_settings
from torchslim.weights.loading import load
from torchslim.weights.saving import unwrapped

log = logging.getLogger(__name__)


def evaluate(
    model: nn.Module | PathLike | None = None,
    data: Any = None,
    *,
    loss: Loss | None = None,
    **settings: Any,
) -> Scores:
    """Scores `model`, or the checkpoint `ckpt=`, on a path or any map-style dataset.

    `settings` are the flags of `torchslim eval`. With `loss`, its mean is reported too.
    """
    module, data = paths_as_settings(settings, ckpt=model, data=data)
    chosen = EvalSettings.from_keywords(**settings)
    for output in chosen.predictions, chosen.confusion_matrix:
        spare_inputs(output, chosen.data, chosen.ckpt)
    if (module is None) == (chosen.ckpt is None):
        raise UsageError("Give one thing to score: --ckpt, or from Python a model.")
    if data is None and chosen.data is None:
        raise UsageError("Give the images to score with --data.")
    if chosen.moving_average_decay and chosen.weights == "auto":
        chosen = replace(chosen, weights="ema")
    return run_on_clones(partial(_evaluate, module, data, loss, chosen), chosen)


def load_model(settings: ModelSettings, **options: Any) -> Net:
    return load(
        settings.ckpt or "",
        settings.model_name,
        weights=settings.weights,
        preprocessing=settings.preprocessing_name,
        scope=settings.scope,
        image_size=settings.image_size,
        in_channels=1 if settings.use_grayscale else None,
        **options,
    )


def _evaluate(
    model: nn.Module | None, data: Any, loss: Loss | None, s: EvalSettings, ranks: Ranks
) -> Scores:
    with ranks.chief_first():
        model = load_model(s) if model is None else unwrapped(model)
        if data is None:
            data = DataSource(s.data or "", DataOptions(**s.only(DataOptions))).open(
                s.dataset_split_name
            )
            log.info(
                "Scoring the %s split of %s: %d images (%s)",
                data.split,
                data.name,
                len(data),
                data.layout,
            )
    preprocessing, classes = preprocessing_for(model, s), None
    if isinstance(model, Net):
        classes = Classes(model.num_classes, model.labels, model.labels_offset or None)
        if not model.num_classes and loss is None:
            raise UsageError(f"This {model.name} has no classifier to score. Fine-tune it first.")
    elif loss is None:
        classes = Classes(output_width(model, sample_batch(data, preprocessing, model)))
    examples = examples_for(data, preprocessing, classes, s.labels_offset)
    names = None
    if classes:
        names = classes.names or _names_from_data(data, examples.outputs, classes.count)
    with devices.explaining_memory("Lower --batch_size."), ExitStack() as stack:
        for module in (each for each in (model, loss) if isinstance(each, nn.Module)):
            stack.enter_context(devices.placed(module, ranks.device))
        scores = score(model, examples, names, s, ranks, loss)
    if ranks.is_chief:
        _write_reports(scores, data, getattr(model, "global_step", 0), s)
    return scores


def _names_from_data(data: Any, outputs: Any, count: int) -> list[str] | None:
    if not isinstance(data, ImageDataset) or not data.class_names:
        return None
    names = dict(zip(outputs.tolist(), data.class_names, strict=False))
    return [names.get(output, "") for output in range(count)]


def _write_reports(scores: Scores, data: Any, step: int, settings: EvalSettings) -> None:
    predictions, confusion = settings.predictions, settings.confusion_matrix
    if settings.eval_dir:
        folder = Path(settings.eval_dir).expanduser()
        EventWriter(folder).scalars(step, scores.summaries())
        predictions = predictions or str(folder / f"predictions-{step}.csv")
        confusion = confusion or str(folder / f"confusion-{step}.png")
    if predictions and len(scores.labels):
        origin = data.origin if isinstance(data, ImageDataset) else str
        reports.write_predictions(Path(predictions).expanduser(), scores, origin)
        log.info("Wrote %s", predictions)
    if confusion and len(scores.labels):
        reports.write_confusion(Path(confusion).expanduser(), scores)
        log.info("Wrote %s", confusion)
