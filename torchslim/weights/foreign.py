"""Weights that other PyTorch libraries hold for the very same nets, and the Hugging Face Hub."""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from pathlib import Path

import torch
from torch import Tensor

from torchslim.errors import CheckpointError
from torchslim.nets.layers import Weighted
from torchslim.nets.net import Net
from torchslim.nets.registry import ZOO
from torchslim.weights.card import Card

# The nets whose ports elsewhere compute the same function, with the preprocessing of those ports.
_SAME_ELSEWHERE = {"inception_resnet_v2": "inception"}
_CLASSIFIER = re.compile(r"classif|last_linear|^fc$")

Parts = dict[str, Tensor]  # One layer's tensors, by their names within our layer.


def fetch_from_hub(repository: str) -> Path:
    import huggingface_hub

    try:
        return Path(huggingface_hub.hf_hub_download(repository, "model.safetensors"))
    except Exception as error:  # Its HTTP client's errors share no base with its own.
        reason = (str(error).strip() or type(error).__name__).splitlines()[0]
        raise CheckpointError(
            f"Cannot fetch model.safetensors of {repository} from the Hugging Face Hub: {reason} "
            "Check the name and the connection."
        ) from error


def is_foreign(state: Mapping[str, Tensor]) -> bool:
    stems = tuple(f"{each.stem.replace('/', '.')}.weight" for each in ZOO.values())
    return not any(key.endswith(stems) for key in state)


def adopt(state: Mapping[str, Tensor], title: str) -> tuple[dict[str, Tensor], Card]:
    """The state dict under our names. Layers pair up in order, and every shape must agree."""
    theirs = _their_layers(state)
    for name, preprocessing in _SAME_ELSEWHERE.items():
        if not theirs:
            break
        classes, channels = len(theirs[-1]["weight"]), theirs[0]["weight"].shape[1]
        has_aux = {"create_aux_logits": False} if "inception" in name else {}
        net = Net(name, num_classes=classes, **has_aux)
        ours = {key: layer for key, layer in net.named_modules() if isinstance(layer, Weighted)}
        *body, classifier = ours
        order = [*_natural_order(body), classifier]
        if (
            len(order) == len(theirs)
            and channels
            and all(
                ours[key].weight.shape == parts["weight"].shape
                for key, parts in zip(order, theirs, strict=True)
            )
        ):
            renamed = {
                f"{key}.{part}": tensor
                for key, parts in zip(order, theirs, strict=True)
                for part, tensor in parts.items()
            }
            return _without_unit_gammas(renamed), Card(name, {}, preprocessing, net.image_size)
    raise CheckpointError(
        f"{title} is not one of slim's nets. Of other libraries' weights, torchslim takes "
        f"{', '.join(_SAME_ELSEWHERE)}; their other Inceptions pad or pool differently."
    )


def _natural_order(names: Iterable[str]) -> list[str]:
    def padded(name: str) -> list[str]:
        return re.sub(r"\d+", lambda number: number[0].zfill(6), name.lower()).split(".")

    return sorted(names, key=padded)


def _their_layers(state: Mapping[str, Tensor]) -> list[Parts]:
    """A `conv` and the `bn` beside it make one layer. The classifier comes last."""
    layers: dict[str, Parts] = defaultdict(dict)
    for key, tensor in state.items():
        layer, inner, attribute = re.fullmatch(r"(.*?)(\.conv|\.bn)?\.?(\w*)", key).groups()  # type: ignore[union-attr]
        if attribute != "num_batches_tracked":
            layers[layer]["BatchNorm." * (inner == ".bn") + attribute] = tensor
    if not all("weight" in parts and parts["weight"].ndim > 1 for parts in layers.values()):
        return []
    order = sorted(_natural_order(layers), key=lambda name: bool(_CLASSIFIER.search(name)))
    return [layers[name] for name in order]


def _without_unit_gammas(state: dict[str, Tensor]) -> dict[str, Tensor]:
    """Ports of Google's weights add a gamma of ones. Once it has been trained it must stay."""
    gammas = [key for key in state if key.endswith("BatchNorm.weight")]
    if all(torch.all(state[key] == 1) for key in gammas):
        return {key: tensor for key, tensor in state.items() if key not in gammas}
    return state
