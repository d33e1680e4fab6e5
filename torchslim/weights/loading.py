"""Makes models: with slim's initial values, or from a file."""

import logging
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from logging.handlers import BufferingHandler
from typing import Any

import torch

from torchslim.errors import CheckpointError, TorchslimError, UsageError
from torchslim.graphs.net import ImportedNet, agree
from torchslim.io.files import PathLike, read_whole
from torchslim.io.frozen import LARGEST_MESSAGE
from torchslim.nets.net import Net
from torchslim.nets.registry import canonical_name
from torchslim.notices import showing_notices
from torchslim.runtime.overrides import overriding
from torchslim.settings.common import ModelSettings
from torchslim.tasks import CLASSIFICATION
from torchslim.weights.anchors import find_anchors
from torchslim.weights.filling import Scopes
from torchslim.weights.importing import Names, import_graph, is_imported, rebuilt, set_preprocessing
from torchslim.weights.releases import fetch_release, is_from_a_run
from torchslim.weights.source import Weights, open_weights
from torchslim.weights.zoo import build_net, config_as_set, infer_config, unfilled_model

log = logging.getLogger(__name__)


def create_model(
    name: str, pretrained: bool = False, *, preprocessing: str | None = None, **options: Any
) -> Net:
    """Builds one of the zoo's nets, in training mode.

    Args:
        name: One of `list_models()`.
        pretrained: Whether to load Google's weights, in place of slim's initial values. The head
            is replaced if `num_classes` is not the release's.
        preprocessing: The pipeline behind `model.transform`, if not the net's usual one.
        **options: `num_classes`, `image_size`, `in_channels`, `final_endpoint`, and those that
            slim's function for this net has, under slim's names.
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
    inputs: Names = None,
    outputs: Names = None,
    **options: Any,
) -> Any:
    """Loads a model, in eval mode. A backbone with no head comes back as a feature extractor.

    It is a `Net` of the zoo, unless the file has a graph that computes something else. Then it is
    that graph, as `load_graph` gives it, but with logits in place of a softmax.

    Args:
        path: A TensorFlow checkpoint, a frozen graph, a `.pt` or `.safetensors` file,
            `hf:owner/name`, or a net's name for Google's release of it.
        model_name: The net, where the variables do not show it.
        weights: `raw`, `ema`, or `auto` for the moving averages if there are any.
        preprocessing: The pipeline behind `model.transform`, if not the file's.
        scope: Which net to take, if the file holds several.
        exclude: Scopes that get initial values. Every other variable must be in the file.
        inputs: As in `load_graph`.
        outputs: As in `load_graph`.
        **options: Those of `create_model`. A `num_classes` other than the file's gives a new head.
    """
    return load_weights(
        open_weights(path),
        model_name,
        weights,
        preprocessing,
        scope,
        exclude,
        inputs,
        outputs,
        **options,
    )


def load_as_set(s: ModelSettings, **options: Any) -> Any:
    """Loads the model that a command's flags describe."""
    weights = open_weights(s.ckpt or "").choosing(s.weights)

    def zoo_net() -> Net:
        return build_net(weights, config_as_set(weights, s, **options))

    return _model_as_set(weights, s, options, zoo_net) or zoo_net()


def load_weights(
    source: Weights,
    model_name: str | None = None,
    weights: str = "auto",
    preprocessing: str | None = None,
    scope: str | None = None,
    exclude: Scopes = None,
    inputs: Names = None,
    outputs: Names = None,
    **options: Any,
) -> Any:
    """`load`, from a file that is open."""
    source = source.choosing(weights)

    def zoo_net(options: dict[str, Any]) -> Net:
        config = infer_config(source, model_name, scope, preprocessing, options)
        return build_net(source, config, exclude)

    def by_its_graph(options: dict[str, Any]) -> Net | ImportedNet | None:
        asked = {"model_name": model_name, "scope": scope, "exclude": exclude, **options}
        build = partial(zoo_net, options)
        return _by_its_graph(source, inputs, outputs, preprocessing, asked, build)

    if (count := options.get("num_classes")) and (source.graph_file or is_imported(source)):
        with showing_notices(False):
            as_it_is = by_its_graph({k: v for k, v in options.items() if k != "num_classes"})
        if isinstance(as_it_is, ImportedNet):
            return _with_classes(as_it_is, count)
    return by_its_graph(options) or zoo_net(options)


def _with_classes(model: ImportedNet, count: int) -> ImportedNet:
    if count != model.num_classes:
        log.warning("New head for %d classes; the file has %s", count, model.num_classes or "none")
        model.reset_classifier(count)
        model.task = CLASSIFICATION
    return model


def graph_as_set(source: Weights, s: ModelSettings, **options: Any) -> ImportedNet | None:
    """The file's graph as a module, unless a net of the zoo is asked for or computes the same."""

    def zoo_net() -> Net:
        with showing_notices(False):  # The caller builds its own, and that one speaks.
            config = infer_config(source, None, None, None, {"image_size": s.image_size})
            return build_net(source, config)

    model = _model_as_set(source, s, options, zoo_net)
    return model if isinstance(model, ImportedNet) else None


def _model_as_set(
    source: Weights, s: ModelSettings, options: dict[str, Any], zoo_net: Callable[[], Net]
) -> Net | ImportedNet | None:
    flags = {"model_name": s.model_name, "scope": s.scope, "image_size": s.image_size}
    model = _by_its_graph(
        source, s.inputs, s.outputs, s.preprocessing_name, flags | options, zoo_net
    )
    if isinstance(model, ImportedNet) and s.use_grayscale and model.in_channels != 1:
        raise UsageError(
            f"This graph takes {model.in_channels} channels, and grey images serve as they are. "
            "Leave out --use_grayscale."
        )
    return model


def _by_its_graph(
    source: Weights,
    inputs: Names,
    outputs: Names,
    preprocessing: str | None,
    about_the_zoo: dict[str, Any],
    zoo_net: Callable[[], Net],
) -> Net | ImportedNet | None:
    """The model that answers as the file's graph does. None if no graph has a say."""
    size = about_the_zoo.pop("image_size", None)  # It suits either.
    asked = [
        name for name, value in about_the_zoo.items() if value is not None or name == "num_classes"
    ]
    is_the_zoos = asked or (source.metadata and source.metadata.net)
    model: Net | ImportedNet
    if is_imported(source):
        if asked:
            raise UsageError(f"{source.title} is an imported graph, which has no {asked[0]}.")
        model = rebuilt(source)
    elif inputs or outputs:
        model = import_graph(source, inputs, outputs, as_logits=True)
    elif source.graph_file is None or is_the_zoos or _is_slims_run(source):
        return None
    else:
        model = _zoo_net_or_graph(source, zoo_net, is_resized=bool(size))
    if isinstance(model, ImportedNet):
        set_preprocessing(model, preprocessing, size)
    return model


def _zoo_net_or_graph(
    source: Weights, zoo_net: Callable[[], Net], is_resized: bool
) -> Net | ImportedNet:
    """Builds both, and gives the notices of only the one that it returns."""
    assert source.graph_file is not None
    net = graph = None
    with _held_notices() as of_the_net, suppress(TorchslimError):
        if find_anchors(source.variable_names()):  # Else the error would take seconds to word.
            net = zoo_net()
    try:
        with _held_notices() as of_the_graph:
            graph = import_graph(source, None, None, as_logits=True)
    except CheckpointError as error:
        # A training graph need not show where inference runs, but its variables are a whole net.
        if net is None or not net.num_classes or source.graph_file.suffix != ".meta":
            raise
        log.warning("Going by the variables' names, unchecked. %s", error)
    chosen = net if graph is None or (net and _computes_the_same(net, graph, is_resized)) else graph
    for record in of_the_net if chosen is net else of_the_graph:
        logging.getLogger(record.name).handle(record)
    assert chosen is not None
    return chosen


@contextmanager
def _held_notices() -> Iterator[list[logging.LogRecord]]:
    """Collects notices in place of showing them."""
    logger, handler = logging.getLogger("torchslim"), BufferingHandler(sys.maxsize)
    with overriding(logger, "handlers", [handler]), overriding(logger, "propagate", False):
        yield handler.buffer


def _is_slims_run(source: Weights) -> bool:
    """Whether slim's own trainer wrote the graph, for one of the zoo's nets."""
    assert source.graph_file is not None
    is_candidate = source.graph_file.suffix == ".meta" and is_from_a_run(source.arrays.path)
    if not (is_candidate and find_anchors(source.variable_names())):
        return False
    return b"prefetch_queue/" in read_whole(source.graph_file, CheckpointError, LARGEST_MESSAGE)


@torch.no_grad()
def _computes_the_same(net: Net, model: ImportedNet, is_resized: bool) -> bool:
    """Compares them at the graph's own size, which must be the net's unless another was asked."""
    if len(model.input_shapes) > 1 or len(model.results) > 1:
        return False
    (images,) = model.sample_inputs(1, net.image_size)
    try:
        return (is_resized or images.shape[1:] == net.transform.shape) and agree(
            net(images).flatten(1), model(images).flatten(1)
        )
    except (RuntimeError, IndexError, UsageError):
        return False
