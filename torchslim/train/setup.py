"""Turns settings into all that a run needs: its data, its folder, its model and its task."""

import logging
import re
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from torchslim.data import Preprocessing
from torchslim.data.adapter import AdaptedDataset, adapt_dataset
from torchslim.data.labels import outputs_for
from torchslim.data.open import DataSource
from torchslim.data.splits import held_out
from torchslim.errors import CheckpointError, TrainingError, UsageError, listing
from torchslim.eval.adapter import SLIMS_LEARNING_RATE, AdaptedModel, adapt_model
from torchslim.eval.task import Classification, CustomLoss, Loss, Task, parse_class_weights
from torchslim.io.locate import run_steps
from torchslim.nets.registry import canonical_name
from torchslim.runtime.distributed import DistContext
from torchslim.settings.data import DataSettings
from torchslim.settings.train import TrainSettings
from torchslim.train import warm_start
from torchslim.train.progress import Progress, progress_of
from torchslim.train.run_folder import RunFolder
from torchslim.train.warm_start import InitialModel
from torchslim.weights.filling import in_scopes, without
from torchslim.weights.metadata import Metadata
from torchslim.weights.naming import Variable, variables_of
from torchslim.weights.saving import metadata_of
from torchslim.weights.source import Weights, open_weights

log = logging.getLogger(__name__)

_DEFAULT_NET = "inception_v3"


@dataclass(frozen=True, kw_only=True)
class Setup:
    """All that is decided before the first step."""

    settings: TrainSettings
    model: AdaptedModel
    task: Task
    training: AdaptedDataset
    validation: AdaptedDataset | None
    preprocessing: Preprocessing | None  # For validation. None leaves it to the datasets.
    trainable: set[str]  # Keys of the state dict, statistics among them.
    uses_aux: bool
    flatten: dict[str, int]  # As `torchslim.save` takes it.
    ema_start: dict[str, Tensor]  # By key, where an average does not start from its variable.
    metadata: Metadata  # For the checkpoints.
    folder: RunFolder
    progress: Progress
    resumed: Weights | None
    stored_scope: str  # What the names in `resumed` start with.

    @property
    def augmentation(self) -> Preprocessing | None:
        """The preprocessing for training."""
        s, how = self.settings, self.preprocessing
        return how and replace(how, training=True, fast_mode=s.fast_mode, use_boxes=s.use_boxes)

    @property
    def trains_heads_only(self) -> bool:
        return all(map(self.model.is_head, self.trainable))

    @property
    def learning_rate(self) -> float:
        """Where the schedule starts."""
        if self.settings.learning_rate is not None:
            return self.settings.learning_rate
        if self.settings.switches.per_net_defaults:
            return self.model.default_learning_rate(self.trains_heads_only)
        return SLIMS_LEARNING_RATE

    def variables(self) -> list[Variable]:
        """The model's variables. Moving the model to a device makes an earlier list stale."""
        return variables_of(self.model.module, self.flatten)


@contextmanager
def set_up(
    module: nn.Module | None,
    data: Any,
    validation: Any,
    loss: Loss | None,
    settings: TrainSettings,
    context: DistContext,
) -> Iterator[Setup]:
    """Prepares a run, and holds its folder for the length of the `with` block."""
    with ExitStack() as held:

        def claim(net: str) -> tuple[RunFolder, Weights | None]:
            return _claim_folder(f"{net}-{training.name}", settings, context, held)

        with context.taking_turns():
            training, validation = _open_data(data, validation, settings)
            if loss and settings.labels_offset is None:  # Its targets reach it unchanged.
                offset = training.images.labels_offset if training.images else 0
                settings = TrainSettings.from_keywords(settings, labels_offset=offset)
            torch.default_generator.manual_seed(settings.seed)
            if module is None:
                folder, resumed, initial = _open_net(training, settings, claim)
            else:
                model = adapt_model(module)
                folder, resumed = claim(model.name)
                initial = warm_start.from_module(model, resumed, settings, training, loss is None)
            setup = _assemble(initial, folder, resumed, training, validation, loss, settings)
        if len(set(context.gather(resumed and resumed.global_step))) > 1:
            raise TrainingError(f"The machines see different files in {folder.path}. Share it.")
        yield setup


def _open_data(
    data: Any, validation: Any, s: TrainSettings
) -> tuple[AdaptedDataset, AdaptedDataset | None]:
    wants_scores = s.eval_every_n_steps != 0
    if validation is None and s.validation_data and wants_scores:
        validation = DataSource(s.validation_data, s.group(DataSettings)).open(None)
    if data is None:
        source = DataSource(s.data or "", s.group(DataSettings))
        data = source.open(s.dataset_split_name or "train")
        others = [split for split in source.splits if split != data.split]
        if validation is None and wants_scores and (split := held_out(others)):
            validation = source.open(split)
            if validation.labels.max() < 0:
                log.info("The %s split has no labels, so it is not scored", split)
                validation = None
    training = adapt_dataset(data)
    scored = adapt_dataset(validation) if validation is not None and wants_scores else None
    for ours in filter(None, [training.images, scored.images if scored else None]):
        log.info("%s, %s: %d images (%s)", ours.name, ours.split, len(ours), ours.layout)
    return training, scored


def _claim_folder(
    name: str, settings: TrainSettings, context: DistContext, held: ExitStack
) -> tuple[RunFolder, Weights | None]:
    """Locks the run's folder. Returns it with the checkpoint to resume from, if it has one."""
    default = Path("runs", re.sub(r"[^\w.-]+", "_", name))
    folder = RunFolder(Path(settings.train_dir or default).expanduser())
    if context.is_chief:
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


def _open_net(
    data: AdaptedDataset, s: TrainSettings, claim: Callable[[str], tuple[RunFolder, Weights | None]]
) -> tuple[RunFolder, Weights | None, InitialModel]:
    """Makes a net of the zoo: from the run's own folder, else from `--ckpt`, else from scratch."""
    try:
        weights = open_weights(s.ckpt) if s.ckpt else None
    except CheckpointError:
        if not (s.train_dir and run_steps(Path(s.train_dir).expanduser())):
            raise
        weights = None  # A run that resumes does not need it any more.
    config = weights and warm_start.config_from(weights, s)
    asked = config.net if config else s.model_name and canonical_name(s.model_name)
    folder, resumed = claim(asked or _DEFAULT_NET)
    if resumed:
        config = warm_start.config_from(resumed, replace(s, model_name=None, scope=None))
        if asked and asked != config.net:
            raise TrainingError(
                f"{folder.path} is a run of {config.net}, not of {asked}. Pass another --train_dir."
            )
        return folder, resumed, warm_start.from_run(resumed, config, s, data)
    if weights and config:
        return folder, None, warm_start.from_checkpoint(weights, config, s, data)
    return folder, None, warm_start.from_scratch(asked or _DEFAULT_NET, s, data)


def _assemble(
    initial: InitialModel,
    folder: RunFolder,
    resumed: Weights | None,
    training: AdaptedDataset,
    validation: AdaptedDataset | None,
    loss: Loss | None,
    settings: TrainSettings,
) -> Setup:
    model, classes = initial.model, initial.classes
    progress = progress_of(initial, resumed, training, settings)
    if settings.trainable_scopes and settings.trainable_scopes.strip(", "):
        progress.new_scopes = None
    model.record(classes, resumed.global_step if resumed else 0)
    metadata = replace(metadata_of(model.module), input_shape=initial.input_shape)
    if classes:
        metadata.labels, metadata.labels_offset = (
            list(classes.names or ()) or None,
            classes.offset or 0,
        )
    if preprocessing := model.preprocessing(settings):
        metadata.preprocessing, metadata.image_size = preprocessing.name, preprocessing.size
    uses_aux = model.uses_aux(preprocessing.size if preprocessing else None)
    task = _make_task(initial, training, loss, settings)
    for dataset in filter(None, [training, validation]):
        task.target_encoder(dataset)  # Labels that do not fit are refused before the first step.
    return Setup(
        settings=settings,
        model=model,
        task=task,
        training=training,
        validation=validation,
        preprocessing=preprocessing,
        trainable=_trainable(initial, progress.new_scopes, uses_aux, settings),
        uses_aux=uses_aux,
        flatten=initial.flatten,
        ema_start=initial.ema_start,
        metadata=metadata,
        folder=folder,
        progress=progress,
        resumed=resumed,
        stored_scope=initial.stored_scope,
    )


def _make_task(
    initial: InitialModel, data: AdaptedDataset, loss: Loss | None, s: TrainSettings
) -> Task:
    classes, weights = initial.classes, None
    if loss:
        return CustomLoss(loss, classes, s.labels_offset)
    assert classes is not None
    if s.class_weights:
        outputs = outputs_for(data, classes, s.labels_offset)
        targets = None if outputs is None or data.labels is None else outputs[data.labels]
        weights = parse_class_weights(s.class_weights, targets, classes.count)
    return Classification(classes, s.labels_offset, s.label_smoothing, weights)


def _trainable(
    initial: InitialModel, new_scopes: list[str] | None, uses_aux: bool, settings: TrainSettings
) -> set[str]:
    """The keys of the variables to train."""
    model, scopes = initial.model, (settings.trainable_scopes or "").strip(", ")
    frozen_by_user = {each for each in model.module.parameters() if not each.requires_grad}
    chosen = candidates = [v for v in variables_of(model.module) if v.tensor not in frozen_by_user]
    if new_scopes:
        chosen = [variable for variable in candidates if variable.top_layer in new_scopes]
        log.info("Training only the new layers; --trainable_scopes=all trains every layer")
    elif scopes and scopes.lower() != "all":
        chosen = in_scopes(candidates, scopes, model.scope, "--trainable_scopes", regex=True)
    idle = [] if uses_aux else [variable for variable in candidates if model.is_aux(variable.key)]
    if idle:
        log.info("The auxiliary head does not fit this image size, and is not trained")
    chosen = without(chosen, idle)
    if not any(variable.tensor.requires_grad for variable in chosen):
        raise UsageError("There is nothing to train. Check --trainable_scopes.")
    random = [v for v in without(initial.untrained, chosen + idle) if v.tensor.requires_grad]
    if layers := dict.fromkeys(variable.top_layer for variable in random):
        log.warning("Neither restored nor trained, so left at random values: %s", listing(layers))
    return {variable.key for variable in chosen}
