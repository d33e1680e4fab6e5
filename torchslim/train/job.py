"""Turns settings into a job: the data, the model, its folder, and what is to be trained."""

import logging
import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from torchslim.data import ImageDataset
from torchslim.data.opening import DataSource
from torchslim.data.splits import held_out
from torchslim.errors import CheckpointError, TrainingError, UsageError, listing
from torchslim.nets.net import AUX, Net
from torchslim.nets.registry import canonical_name
from torchslim.options import DataOptions
from torchslim.train import warm_start
from torchslim.train.batches import Examples
from torchslim.train.classes import Classes
from torchslim.train.inputs import examples_for, output_width, preprocessing_for, sample_batch
from torchslim.train.ranks import Ranks
from torchslim.train.resuming import position_of
from torchslim.train.run_folder import RunFolder
from torchslim.train.settings import TrainSettings
from torchslim.train.state import Position
from torchslim.train.warm_start import Start
from torchslim.weights.card import Card
from torchslim.weights.filling import in_scopes, match, without
from torchslim.weights.flatten import find_flattens
from torchslim.weights.naming import Variable, variables_of
from torchslim.weights.restoring import restore
from torchslim.weights.saving import card_of, top_scope, unwrapped
from torchslim.weights.source import Source, open_source

log = logging.getLogger(__name__)


@dataclass
class Job:
    settings: TrainSettings
    start: Start
    folder: RunFolder
    resumed: Source | None
    position: Position
    training: Examples
    validation: Examples | None
    flatten: dict[str, int]
    trainable: set[str]  # Keys of the state dict, statistics among them.
    uses_aux: bool
    classifies: bool  # Whether the loss is our cross-entropy.
    card: Card

    @property
    def model(self) -> nn.Module:
        return self.start.model

    @property
    def trains_body(self) -> bool:
        """Whether more than a net's heads is trained."""
        net = self.model
        body = net.stage_names[: net.body_length] if isinstance(net, Net) else None
        return body is None or any(key.split(".")[0] in body for key in self.trainable)


@contextmanager
def prepared(
    model: nn.Module | None,
    data: Any,
    validation: Any,
    settings: TrainSettings,
    ranks: Ranks,
    classifies: bool,
) -> Iterator[Job]:
    """Holds the run's folder for as long as the job is in use."""
    with ExitStack() as held:
        with ranks.chief_first():
            data, validation = _open_data(data, validation, settings)
            torch.default_generator.manual_seed(settings.seed)
            if model is None:
                folder, resumed, start = _zoo_start(settings, data, ranks, held)
            else:
                folder, resumed, start = _own_start(unwrapped(model), settings, data, ranks, held)
            job = _complete(start, folder, resumed, data, validation, settings, classifies)
        if len(set(ranks.gather(resumed and resumed.global_step))) > 1:
            raise TrainingError(f"The machines see different files in {folder.path}. Share it.")
        yield job


def _open_data(data: Any, validation: Any, settings: TrainSettings) -> tuple[Any, Any]:
    options = DataOptions(**settings.only(DataOptions))
    wants_scores = settings.eval_every_n_steps != 0
    if validation is None and settings.validation_data and wants_scores:
        validation = DataSource(settings.validation_data, options).open(None)
    if data is None:
        source = DataSource(settings.data or "", options)
        data = source.open(settings.dataset_split_name or "train")
        others = [split for split in source.splits if split != data.split]
        if validation is None and wants_scores and (split := held_out(others)):
            validation = source.open(split)
            if validation.labels.max() < 0:
                log.info("The %s split has no labels, so it is not scored", split)
                validation = None
    for each in filter(lambda each: isinstance(each, ImageDataset), (data, validation)):
        log.info("%s, %s: %d images (%s)", each.name, each.split, len(each), each.layout)
    if not hasattr(data, "__getitem__") or not len(data):
        raise UsageError("Training needs a map-style dataset that is not empty.")
    return data, validation if wants_scores else None


def _claim(
    name: str, settings: TrainSettings, data: Any, ranks: Ranks, held: ExitStack
) -> tuple[RunFolder, Source | None]:
    dataset = re.sub(r"[^\w.-]+", "_", str(getattr(data, "name", type(data).__name__)))
    folder = RunFolder(Path(settings.train_dir or f"runs/{name}-{dataset}").expanduser())
    if ranks.is_chief:
        held.enter_context(folder.claimed())
    else:
        folder.read_ledger()
    if resumed := folder.newest_whole():
        elsewhere = settings.ckpt and not resumed.title.startswith(str(Path(settings.ckpt)))
        unused = f", not from {settings.ckpt}" if elsewhere else ""
        log.warning(
            "Resuming from %s%s. To start anew, pass another --train_dir", resumed.title, unused
        )
    return folder, resumed


def _zoo_start(
    settings: TrainSettings, data: Any, ranks: Ranks, held: ExitStack
) -> tuple[RunFolder, Source | None, Start]:
    source = plan = None
    try:
        source = open_source(settings.ckpt) if settings.ckpt else None
    except CheckpointError:
        if not (settings.train_dir and RunFolder(Path(settings.train_dir).expanduser()).steps()):
            raise  # A run that resumes does not need it any more.
    asked = settings.model_name and canonical_name(settings.model_name)
    if source:
        plan = warm_start.plan_from(source, settings)
        asked = plan.net
    folder, resumed = _claim(asked or "inception_v3", settings, data, ranks, held)
    if resumed:
        plan = warm_start.plan_from(resumed, replace(settings, model_name=None, scope=None))
        if asked not in (None, plan.net):
            raise TrainingError(
                f"{folder.path} is a run of {plan.net}, not of {asked}. Pass another --train_dir."
            )
        return folder, resumed, warm_start.from_run(resumed, plan, settings, data)
    if source and plan:
        raw = settings.strict_slim and settings.weights == "auto"
        source = source.choosing("raw" if raw else settings.weights)
        return folder, None, warm_start.from_checkpoint(source, plan, settings, data)
    return folder, None, warm_start.from_scratch(asked or "inception_v3", settings, data)


def _own_start(
    model: nn.Module, settings: TrainSettings, data: Any, ranks: Ranks, held: ExitStack
) -> tuple[RunFolder, Source | None, Start]:
    name = model.name if isinstance(model, Net) else type(model).__name__
    folder, resumed = _claim(name, settings, data, ranks, held)
    if isinstance(model, Net):
        return folder, resumed, warm_start.from_net(model, settings, data)
    return folder, resumed, Start(model, given=True, pretrained=bool(settings.ckpt))


def _complete(
    start: Start,
    folder: RunFolder,
    resumed: Source | None,
    data: Any,
    validation: Any,
    settings: TrainSettings,
    classifies: bool,
) -> Job:
    model, flatten, input_shape = start.model, {}, None
    preprocessing = preprocessing_for(model, settings)
    augmenting = preprocessing and replace(
        preprocessing, training=True, fast_mode=settings.fast_mode, use_boxes=settings.use_boxes
    )
    if not isinstance(model, Net):
        images = sample_batch(data, augmenting, model)
        input_shape = list(images.shape[1:]) if isinstance(images, Tensor) else None
        flatten = _flattens(model, input_shape)
        if classifies:
            known = Classes(output_width(model, images))
            start.classes = warm_start.classes_of(data, settings, known).widened(known.count)
    if start.given:
        _fill_own(start, resumed, flatten, settings)
    position = position_of(start, resumed, data, settings)
    card = replace(card_of(model), input_shape=input_shape)
    if classes := start.classes:
        card.labels, card.labels_offset = list(classes.names or ()) or None, classes.offset or 0
        if isinstance(model, Net):
            model.labels, model.labels_offset = card.labels, card.labels_offset
    if preprocessing:
        card.preprocessing, card.image_size = preprocessing.name, preprocessing.size
    size = preprocessing.size if preprocessing else getattr(model, "image_size", 0)
    uses_aux = isinstance(model, Net) and model.aux_fits(size, size)
    trainable = _trainable(start, position, uses_aux, settings)
    offset = settings.labels_offset
    training = examples_for(data, augmenting, classes, offset)
    training.seed, training.may_hurry = settings.seed, not settings.strict_slim
    scoring = (
        None if validation is None else examples_for(validation, preprocessing, classes, offset)
    )
    return Job(
        settings,
        start,
        folder,
        resumed,
        position,
        training,
        scoring,
        flatten,
        trainable,
        uses_aux,
        classifies,
        card,
    )


def _flattens(model: nn.Module, input_shape: list[int] | None) -> dict[str, int]:
    try:
        return find_flattens(model, input_shape) if input_shape else {}
    except UsageError:
        log.warning("Dense kernels are saved in PyTorch's order: the flatten order is unclear")
        return {}


def _fill_own(
    start: Start, resumed: Source | None, flatten: dict[str, int], settings: TrainSettings
) -> None:
    model, start.prefix = start.model, top_scope(start.model)
    if resumed:
        if start.classes and resumed.card and resumed.card.labels:
            known = Classes(len(resumed.card.labels), resumed.card.labels)
            warm_start.require_same_classes(start.classes, known, resumed)
        matching = match(variables_of(model, flatten), resumed, start.prefix)
        matching.fill(type(model).__name__, "Pass another train_dir.")
    elif settings.ckpt:
        scope, exclude = settings.scope, settings.checkpoint_exclude_scopes
        restore(model, settings.ckpt, scope, exclude, weights=settings.weights, flatten=flatten)


def _trainable(
    start: Start, position: Position, uses_aux: bool, settings: TrainSettings
) -> set[str]:
    model, scopes = start.model, (settings.trainable_scopes or "").strip(", ")
    frozen_by_user = {p for p in model.parameters() if not p.requires_grad}
    chosen = candidates = [v for v in variables_of(model) if v.tensor not in frozen_by_user]
    position.new_scopes = None if scopes else position.new_scopes
    if position.new_scopes:
        chosen = [v for v in candidates if v.key.split(".")[0] in position.new_scopes]
        log.info("Training only the new layers; --trainable_scopes=all trains every layer")
    elif scopes and scopes.lower() != "all":
        chosen = in_scopes(candidates, scopes, top_scope(model), "--trainable_scopes", regex=True)
    idle: list[Variable] = []
    if isinstance(model, Net) and model.aux_source and not uses_aux:
        log.info("The auxiliary head does not fit this image size, and is not trained")
        idle = [variable for variable in candidates if variable.path.startswith(AUX)]
    chosen = without(chosen, idle)
    if not any(variable.tensor.requires_grad for variable in chosen):
        raise UsageError("There is nothing to train. Check --trainable_scopes.")
    random = [v for v in without(start.untrained, chosen + idle) if v.tensor.requires_grad]
    if layers := dict.fromkeys(variable.key.split(".")[0] for variable in random):
        log.warning("Neither restored nor trained, so left at random values: %s", listing(layers))
    return {variable.key for variable in chosen}
