"""Makes models: with slim's initial values, or from a file."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from torchslim.data.preprocessing import Preprocessing, pipeline_name
from torchslim.errors import CheckpointError, UsageError, listing
from torchslim.io.files import PathLike
from torchslim.io.frozen import FrozenGraph
from torchslim.nets.families import check_options
from torchslim.nets.net import Net
from torchslim.nets.registry import ZOO, canonical_name
from torchslim.weights.card import CUSTOM, Card
from torchslim.weights.filling import Matching, Scopes, in_scopes, match, without
from torchslim.weights.naming import variables_of
from torchslim.weights.recognition import recognise
from torchslim.weights.releases import fetch_release, trained_with
from torchslim.weights.source import Source, open_source

log = logging.getLogger(__name__)


def create_model(
    name: str, pretrained: bool = False, *, preprocessing: str | None = None, **options: Any
) -> Net:
    """One of `list_models()` in training mode, with slim's initial values or Google's weights.

    `options` are `num_classes`, `image_size`, `in_channels`, `final_endpoint`, and those that
    slim's function for this net has, under slim's names. A pretrained net gets a new head if
    `num_classes` is not the release's.
    """
    if not pretrained:
        model = unfilled_model(canonical_name(name), preprocessing, options)
        model.reset_parameters()
        return model
    wanted = {"num_classes": options.pop("num_classes")} if "num_classes" in options else {}
    model = load(fetch_release(canonical_name(name)), preprocessing=preprocessing, **options)
    if wanted.get("num_classes", model.num_classes) != model.num_classes:
        model.reset_classifier(**wanted)
    return model.train()


def load(
    path: PathLike,
    model_name: str | None = None,
    *,
    weights: str = "auto",
    preprocessing: str | None = None,
    scope: str | None = None,
    exclude: Scopes = None,
    **options: Any,
) -> Net:
    """The net in a TensorFlow checkpoint, a frozen graph, a `.pt` or `.safetensors` file,
    `hf:owner/name`, or Google's release of a net by its name.

    It is returned in eval mode, and a backbone as a feature extractor. Every variable must be in
    the file, except those in the scopes `exclude`, which get initial values. `weights` is `raw`,
    `ema`, or `auto` for the moving averages if there are any. `options` are `create_model`'s.
    """
    return load_source(
        open_source(path), model_name, weights, preprocessing, scope, exclude, **options
    )


def load_source(
    source: Source,
    model_name: str | None = None,
    weights: str = "auto",
    preprocessing: str | None = None,
    scope: str | None = None,
    exclude: Scopes = None,
    **options: Any,
) -> Net:
    source = source.choosing(weights)
    plan = plan_model(source, model_name, scope, preprocessing, options)
    asked = {"num_classes", "final_endpoint"} & plan.options.keys() or exclude
    model = unfilled_model(
        plan.net, plan.preprocessing, plan.options | ({} if asked else plan.ending)
    )
    variables = variables_of(model)
    if excluded := in_scopes(variables, exclude, f"{model.scope}/", "exclude"):
        model.reset_parameters()
    matching = match(without(variables, excluded), source, plan.prefix)
    matching.fill(
        model.name,
        "Check the net's options. final_endpoint stops before layers that the file lacks, and "
        "exclude leaves scopes at their initial values.",
    )
    model.global_step = source.global_step
    if not any(v.path.startswith(ZOO[model.name].classifier) for v in excluded):
        _name_classes(model, source.card)
    log.info("Loaded %s from %s", summary(model), source.title)
    if plan.ending and not asked:
        log.warning(
            "The file has no head, so this gives the features at %s", model.end_point_names[-1]
        )
    report_left_over(matching, plan.prefix)
    log.info("%s", plan.assumptions)
    return model.eval()


def report_left_over(matching: Matching, prefix: str, but: Sequence[str] = ()) -> None:
    known = tuple(prefix + scope for scope in ("mean_rgb", *but))
    left = [name for name in matching.unused() if "/" in name and not name.startswith(known)]
    if isinstance(matching.source.arrays, FrozenGraph):  # Its shapes and axes are constants too.
        left = [name for name in left if name.endswith(("weights", "kernel", "biases", "bias"))]
    scopes = (prefix * n.startswith(prefix) + n.removeprefix(prefix).split("/")[0] for n in left)
    if left:
        log.info(
            "Left in the file: %d variables under %s", len(left), listing(dict.fromkeys(scopes))
        )


def _name_classes(model: Net, card: Card | None) -> None:
    if card and model.num_classes:
        fits = card.labels and len(card.labels) == model.num_classes
        model.labels, model.labels_offset = card.labels if fits else None, card.labels_offset


def summary(model: Net) -> str:
    return f"{model.name} with {model.num_classes or 'no'} classes"


def unfilled_model(name: str, preprocessing: str | None, options: dict[str, Any]) -> Net:
    model = Net(name, **options)
    if model.outgrows_its_head and not options.keys() & {"global_pool", "spatial_squeeze"}:
        log.info(
            "At %d pixels slim's last pool leaves a map, so global_pool is on", model.image_size
        )
        model = Net(name, **options, global_pool=True)
    preprocessing = preprocessing or default_preprocessing(name, model.in_channels)
    model.transform = Preprocessing(preprocessing, model.image_size, model.in_channels)
    return model


def default_preprocessing(name: str, channels: int) -> str:
    """slim's, except that vgg's has no meaning without three colours."""
    usual = ZOO[name].preprocessing
    return "inception" if usual == "vgg" and channels != 3 else usual


@dataclass(frozen=True)
class Plan:
    """How to build the net that a source fits."""

    net: str
    prefix: str
    options: dict[str, Any]
    ending: dict[str, Any]  # The further options that stop where a backbone does.
    preprocessing: str
    assumptions: str


def plan_model(
    source: Source,
    model_name: str | None,
    scope: str | None,
    preprocessing: str | None,
    given: dict[str, Any],
    as_slim: bool = False,
) -> Plan:
    """What the variables do not show comes from `given`, else the file's description, else the
    release that it is, else slim's default."""
    card = source.card or Card()
    _check_card(card, source.title)
    name = model_name or card.net
    found = recognise(source, name and canonical_name(name), scope)
    options = {**found.options, **(card.options if card.net == found.net else {})}
    given = {
        key: value for key, value in given.items() if value is not None or key == "num_classes"
    }
    if custom := [key for key, value in (options | given).items() if value == CUSTOM]:
        raise CheckpointError(
            f"{source.title} was made with a custom {custom[0]}. Pass it to torchslim.load."
        )
    release = trained_with(found.net, options.get("num_classes"), source.arrays.path)
    release_preprocessing, release_size = (None, None) if as_slim else release
    size, size_origin = _first_known(
        (given.get("image_size"), "as asked"),
        (card.image_size, "stored with the weights"),
        (found.options.get("image_size"), "judging by the variables' shapes"),
        (release_size, "the release's"),
        (ZOO[found.net].image_size, "slim's default"),
    )
    channels = (options | given).get("in_channels", ZOO[found.net].in_channels)
    preprocessing, origin = _first_known(
        (preprocessing, "as asked"),
        (card.preprocessing, "stored with the weights"),
        (release_preprocessing, "the release's"),
        (default_preprocessing(found.net, channels), "slim's default"),
    )
    preprocessing = pipeline_name(preprocessing)
    if size != options.get("image_size", ZOO[found.net].image_size):
        if kernel := Net(found.net, **options).aux_kernel_size:
            options["aux_kernel_size"] = kernel  # The file's, whatever size the images now have.
        options["image_size"] = size
    assumptions = f"Preprocessing: {preprocessing} ({origin}) at {size} pixels ({size_origin})"
    return Plan(found.net, found.prefix, options | given, found.ending, preprocessing, assumptions)


def _check_card(card: Card, title: str) -> None:
    try:
        for options in (card.options, {"image_size": card.image_size}) if card.net else ():
            check_options(canonical_name(card.net or ""), options)
        pipeline_name(card.preprocessing or "inception")
    except UsageError as error:
        raise CheckpointError(f"The description of {title} is wrong. {error}") from None


def _first_known(*candidates: tuple[Any, str]) -> tuple[Any, str]:
    return next(candidate for candidate in candidates if candidate[0])
