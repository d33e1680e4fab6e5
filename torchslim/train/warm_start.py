"""Makes the model that a run starts from: out of its own folder, a checkpoint, or nothing."""

import logging
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from torchslim.data import ImageDataset
from torchslim.errors import TrainingError, UsageError, listing
from torchslim.nets.net import AUX, Net
from torchslim.nets.registry import ZOO
from torchslim.train.classes import Classes, classes_for_training, require_labels, same_classes
from torchslim.train.settings import TrainSettings
from torchslim.weights.card import Card
from torchslim.weights.filling import in_scopes, match, without
from torchslim.weights.loading import Plan, plan_model, report_left_over, summary, unfilled_model
from torchslim.weights.naming import Variable, variables_of
from torchslim.weights.source import Source

log = logging.getLogger(__name__)


@dataclass
class Start:
    model: Any
    classes: Classes | None = None
    prefix: str = ""  # Of the variables in the checkpoint.
    given: bool = False  # Whether the user passed the module in.
    pretrained: bool = True
    replaced_heads: bool = False  # By our choice: slim would have refused the command.
    untrained: list[Variable] = field(default_factory=list)
    initial_values: list[Tensor] | None = None  # From before the warm start, for strict_slim.


def plan_from(source: Source, settings: TrainSettings) -> Plan:
    given = {
        "image_size": settings.image_size,
        "in_channels": 1 if settings.use_grayscale else None,
    }
    return plan_model(
        source,
        settings.model_name,
        settings.scope,
        settings.preprocessing_name,
        given,
        settings.strict_slim,
    )


def from_scratch(name: str, settings: TrainSettings, data: Any) -> Start:
    classes = classes_of(data, settings, None)
    channels = _channels(data, settings, ZOO[name].in_channels, free=True)
    options = {"num_classes": classes.count, "image_size": settings.image_size}
    model = unfilled_model(name, settings.preprocessing_name, {**options, "in_channels": channels})
    model.reset_parameters()
    log.info("Training %s from scratch; --ckpt would fine-tune", summary(model))
    return Start(model, classes, pretrained=False)


def from_checkpoint(source: Source, plan: Plan, settings: TrainSettings, data: Any) -> Start:
    known = known_classes(source, plan)
    classes = classes_of(data, settings, known)
    per_run = "final_endpoint", "create_aux_logits", "aux_kernel_size"
    options = {name: value for name, value in plan.options.items() if name not in per_run}
    usual = options.get("in_channels", ZOO[plan.net].in_channels)
    options |= {"num_classes": classes.count, "in_channels": _channels(data, settings, usual)}
    model = unfilled_model(plan.net, plan.preprocessing, options)
    model.reset_parameters()
    variables = variables_of(model)
    start = Start(model, classes)
    if settings.strict_slim and settings.moving_average_decay:
        start.initial_values = [variable.tensor.detach().clone() for variable in variables]
    log.info("Starting from the %s in %s\n%s", plan.net, source.title, plan.assumptions)

    flag, scopes = "--checkpoint_exclude_scopes", settings.checkpoint_exclude_scopes
    excluded = in_scopes(variables, scopes, f"{model.scope}/", flag)
    wanted = without(variables, excluded)
    heads = [variable for variable in wanted if variable.key.split(".")[0] in model.head_names]
    aux = [variable for variable in heads if variable.path.startswith(AUX)]
    new: list[Variable] = []
    if len(heads) > len(aux) and not same_classes(classes, known):
        had = "none"
        if known:
            had = f"{known.count} others" if known.count == classes.count else str(known.count)
        log.warning("New heads for the data's %d classes; the file has %s", classes.count, had)
        new, start.replaced_heads = heads, not excluded
    elif aux and not _has_all(aux, source, plan):
        log.warning("New auxiliary head: the file has none that fits")
        new = aux
    if end_point := plan.ending.get("final_endpoint"):
        kept = model.keys_up_to(end_point)
        log.warning("The file ends at %s. The layers after it start anew", end_point)
        new = [variable for variable in wanted if variable.key not in kept]
    matching = match(without(wanted, new), source, plan.prefix)
    start.untrained = excluded + new
    if settings.ignore_missing_vars and matching.missing:
        log.warning("Not in the file: %s", listing(name for _, name in matching.missing))
        start.untrained += [variable for variable, _ in matching.missing]
        matching.missing, start.replaced_heads = [], False
    matching.fill(
        model.name,
        f"Leave out --model_name, or start those scopes anew with {flag}.",
    )
    report_left_over(matching, plan.prefix, but=model.head_names)
    return start


def _has_all(aux: list[Variable], source: Source, plan: Plan) -> bool:
    trained = plan.options.get("create_aux_logits", True)
    return trained and len(match(aux, source, plan.prefix).found) == len(aux)


def from_run(source: Source, plan: Plan, settings: TrainSettings, data: Any) -> Start:
    known = known_classes(source, plan)
    classes = classes_of(data, settings, known, resuming=True)
    require_same_classes(classes, known, source)
    model = unfilled_model(plan.net, plan.preprocessing, plan.options)
    match(variables_of(model), source, plan.prefix).fill(model.name, "Pass another --train_dir.")
    log.info("%s", plan.assumptions)
    return Start(model, classes, plan.prefix)


def from_net(model: Net, settings: TrainSettings, data: Any) -> Start:
    known = Classes(model.num_classes, model.labels, model.labels_offset)
    classes = classes_of(data, settings, known)
    if same_classes(classes, known):
        return Start(model, classes, given=True)
    log.warning("New heads for the data's %d classes", classes.count)
    model.reset_classifier(classes.count)
    return Start(model, classes, given=True, replaced_heads=True)


def require_same_classes(classes: Classes, known: Classes | None, source: Source) -> None:
    def words(each: Classes | None) -> str:
        names = f" ({listing(each.names, 5)})" if each and each.names else ""
        return f"{each.count if each else 'no'} classes{names}"

    if not same_classes(classes, known):
        raise TrainingError(
            f"{source.title} is a run on {words(known)}, and the data has {words(classes)}. "
            "Pass another --train_dir."
        )


def known_classes(source: Source, plan: Plan) -> Classes | None:
    kernel = source.shape(f"{plan.prefix}{ZOO[plan.net].classifier}/weights")
    card = source.card or Card()
    if kernel is None:
        return None
    return Classes(kernel[-1], card.labels, card.labels_offset)


def classes_of(
    data: Any, settings: TrainSettings, known: Classes | None, resuming: bool = False
) -> Classes:
    if isinstance(data, ImageDataset):
        require_labels(data)
        as_slim = settings.strict_slim or settings.dataset_name == "imagenet"
        found = classes_for_training(data, settings.labels_offset, known, as_slim, resuming)
    elif names := getattr(data, "classes", None):  # As torchvision's datasets have.
        found = Classes(len(names), [str(name) for name in names])
    elif known or settings.num_classes:
        found = known or Classes(0)
    else:
        raise UsageError("This dataset does not say how many classes it has. Pass num_classes.")
    if settings.num_classes not in (None, found.count):
        return found.widened(settings.num_classes or 0)
    return found


def _channels(data: Any, settings: TrainSettings, usual: int, free: bool = False) -> int:
    """Colour nets take grey images. A one-channel net takes colour only by use_grayscale."""
    if settings.use_grayscale:
        return 1
    if not isinstance(data, ImageDataset):
        return usual
    stored = data.sample(0).pixels.shape[2]
    return stored if stored not in (1, 3) or (free and stored > usual) else usual
