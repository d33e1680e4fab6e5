"""Describes a model as it now is, for a file from which `load` can build it again."""

import copy
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from torchslim.data.transforms.preprocessing import Preprocessing, Transform, UnknownPreprocessing
from torchslim.errors import CheckpointError, UsageError, listing
from torchslim.io import metadata_file
from torchslim.nets.layers import Layer
from torchslim.nets.model import Model
from torchslim.nets.net import AUX, Net
from torchslim.sizes import Size
from torchslim.weights.metadata import CUSTOM, Metadata


def following_its_head[AnyModel: Model](net: AnyModel) -> AnyModel:
    """The net or, if its classifier was replaced by hand, a shallow copy that says so."""
    head = net.get_classifier()
    weight = getattr(head, "weight", None)
    is_known = isinstance(head, Layer) or getattr(head, "has_been_trained", False)
    if not isinstance(net, Net) or not isinstance(weight, Tensor):
        return net
    if is_known and len(weight) == net.num_classes:
        return net
    twin = copy.copy(net)
    twin._modules = {name: child for name, child in net._modules.items() if name != AUX}
    twin.num_classes, twin.aux_source, twin.label_ids = len(weight), None, None
    twin.options = net.options | {"num_classes": len(weight)}
    if net.aux_source:  # It is for the old classes.
        twin.options["create_aux_logits"] = False
    if labels_of(net) == net.earlier_labels:
        twin.labels = None
    return twin


def labels_of(model: Any) -> list[str] | None:
    """A model's class names as strings, from a list, an array or a tensor."""
    if (labels := model.labels) is None:
        return None
    labels = labels.tolist() if hasattr(labels, "tolist") else labels
    if not isinstance(labels, list | tuple | range):
        raise UsageError(f"model.labels takes a name for each output, in a list, not {labels!r}.")
    return [str(label) for label in labels] or None


def metadata_of(model: nn.Module) -> Metadata:
    """What a file says about a model beside its variables."""
    if not isinstance(model, Model):
        return Metadata()
    metadata = Metadata(model.name, dict(model.options), global_step=int(model.global_step))
    metadata.labels, metadata.held_out = labels_of(model), model.held_out
    metadata.task = model.task
    metadata.label_ids = None if model.label_ids is None else [*map(int, model.label_ids)]
    for name, each in ("labels", metadata.labels), ("label_ids", metadata.label_ids):
        if each and model.num_classes and len(each) != model.num_classes:
            raise UsageError(
                f"model.{name} has {len(each)} entries for {model.num_classes} outputs. Set it to "
                "one for each, or to None."
            )
    describe_preprocessing(metadata, model.transform)
    return metadata


def describe_preprocessing(metadata: Metadata, transform: Any) -> None:
    """Notes one of our pipelines in `metadata`, or that the transform is its owner's code."""
    if isinstance(transform, Preprocessing):
        metadata.preprocessing, metadata.image_size = transform.name, transform.size
        metadata.preprocessing_options = transform.stored_options
    elif transform is not None:
        size, is_ours = getattr(transform, "size", None), isinstance(transform, Transform)
        metadata.preprocessing, metadata.preprocessing_options = CUSTOM, {}
        metadata.image_size = size if isinstance(size, int) or is_ours else None


def name_classes(model: Model, metadata: Metadata) -> None:
    """Gives a model the stored names and ids, where there is one for each of its outputs."""
    model.task = metadata.task
    if model.num_classes and len(metadata.labels or ()) == model.num_classes:
        model.labels, model.earlier_labels = metadata.labels, list(metadata.labels or ())
    if model.num_classes and len(metadata.label_ids or ()) == model.num_classes:
        model.label_ids = metadata.label_ids


def transform_for(
    name: str, size: Size, channels: int, options: dict[str, Any] | None
) -> Transform:
    """The pipeline of a stored name, or a stand-in if that or the size is unknown."""
    if name == CUSTOM or not size:
        return UnknownPreprocessing(size, channels)
    return Preprocessing(name, size, channels, **options or {})


def require_readable(metadata: Metadata) -> None:
    """Refuses metadata that cannot be written, or that `load` would refuse."""
    try:
        text = metadata_file.encode(metadata.to_json())
        Metadata.from_json(metadata_file.decode(text, Path("this model")), Path("this model"))
    except (TypeError, CheckpointError) as error:
        raise UsageError(f"The model cannot be saved. {error}") from None


def require_loadable(net: Net) -> None:
    """Refuses a net whose layers are not those that `load` would build."""
    found = {key: tensor.shape for key, tensor in net.state_dict().items()}
    built = Net(net.name, **net.options).state_dict()
    if changed := [key for key, tensor in built.items() if found.get(key) != tensor.shape]:
        raise UsageError(
            f"This {net.name} has other layers than slim's at {listing(changed, 3)}, so `load` "
            "could not build it again. Save torch.nn.Sequential(model), as a module of your own."
        )
