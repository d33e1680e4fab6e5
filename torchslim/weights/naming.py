"""The one rule between PyTorch's names and layouts and slim's. It runs both ways.

`Mixed_5b.Branch_0.Conv2d_0a_1x1.weight` is `Mixed_5b/Branch_0/Conv2d_0a_1x1/weights`.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import ml_dtypes
import numpy as np
import torch
from torch import Tensor, nn

from torchslim.nets.layers import SeparableConv2d

_KERNELS = nn.Linear, nn.modules.conv._ConvNd
_NORMS = nn.modules.batchnorm._NormBase, nn.LayerNorm, nn.GroupNorm

# For each kind of layer, each attribute's name in slim, then what else TensorFlow calls it.
LEAVES: dict[str, dict[str, tuple[str, ...]]] = {
    "kernel": {
        "weight": ("weights", "kernel", "weight", "W", "w"),
        "bias": ("biases", "bias", "b"),
    },
    "depthwise": {"weight": ("depthwise_weights", "depthwise_kernel"), "bias": ("biases", "bias")},
    "separable": {
        "depthwise_weight": ("depthwise_weights",),
        "weight": ("pointwise_weights",),
        "bias": ("biases",),
    },
    "norm": {
        "weight": ("gamma",),
        "bias": ("beta",),
        "running_mean": ("moving_mean",),
        "running_var": ("moving_variance",),
    },
}


@dataclass(frozen=True)
class Layout:
    """A tensor is split into the axes `split`, put in `order`, and merged into `stored`."""

    split: tuple[int, ...]
    order: tuple[int, ...]
    stored: tuple[int, ...]

    @classmethod
    def of(cls, kind: str, attribute: str, shape: tuple[int, ...], groups: int = 1) -> "Layout":
        order = tuple(range(len(shape)))
        if attribute == "weight" and kind == "depthwise":
            shape, order = (groups, shape[0] // groups, *shape[2:]), (*order[2:], 0, 1)
        elif attribute == "depthwise_weight" and len(shape) == 4:
            order = 2, 3, 0, 1
        elif attribute == "weight" and kind in ("kernel", "separable") and len(shape) > 1:
            order = (*order[2:], 1, 0)
        return cls(shape, order, tuple(shape[axis] for axis in order))

    @classmethod
    def after_flatten(cls, shape: tuple[int, ...], channels: int) -> "Layout":
        """For a layer that reads a map flattened channel first; TensorFlow puts channels last."""
        split = (*shape[:-1], channels, shape[-1] // channels)
        return cls(split, tuple(reversed(range(len(split)))), shape[::-1])

    def to_tensorflow(self, tensor: Tensor) -> np.ndarray:
        moved = tensor.detach().cpu().reshape(self.split).permute(self.order)
        return to_array(moved.reshape(self.stored))

    def from_tensorflow(self, array: np.ndarray) -> Tensor:
        moved = to_tensor(array).reshape([self.split[axis] for axis in self.order])
        return moved.permute(np.argsort(self.order).tolist())


@dataclass(frozen=True)
class Variable:
    key: str  # In the state dict.
    path: str  # Its layer's scope under the top one, with the closing slash.
    leaves: tuple[str, ...]
    tensor: Tensor
    layout: Layout

    @property
    def name(self) -> str:
        return self.path + self.leaves[0]

    def accepts(self, shape: tuple[int, ...]) -> bool:
        """A dense kernel can stand for a convolution that covers its input, and the reverse."""
        longer, shorter = sorted((shape, self.layout.stored), key=len, reverse=True)
        if (len(longer), len(shorter)) == (4, 2) and self.leaves[0] == "weights":
            return shorter == (math.prod(longer[:3]), longer[3])
        return longer == shorter

    def read(self) -> np.ndarray:
        return self.layout.to_tensorflow(self.tensor)

    def write(self, array: np.ndarray, into: Tensor | None = None) -> None:
        """Sets the variable, or `into`, which is a slot or an average shaped like it."""
        target = self.tensor if into is None else into
        with torch.no_grad():
            target.copy_(self.layout.from_tensorflow(array).reshape(target.shape))


def variables_of(module: nn.Module, flatten: Mapping[str, int] | None = None) -> list[Variable]:
    """`flatten` gives the channel count for each layer that reads a channel-first flatten."""
    found = []
    for key, tensor in module.state_dict(keep_vars=True).items():
        layer_name, _, attribute = key.rpartition(".")
        if attribute == "num_batches_tracked" or not isinstance(tensor, Tensor):
            continue
        layer, shape = module.get_submodule(layer_name), tuple(tensor.shape)
        kind = kind_of(layer)
        layout = Layout.of(kind, attribute, shape, getattr(layer, "groups", 1))
        if layer_name in (flatten or {}) and (kind, attribute) != ("kernel", "bias"):
            layout = Layout.after_flatten(shape, (flatten or {})[layer_name])
        path = layer_name.replace(".", "/") + "/" * bool(layer_name)
        leaves = LEAVES.get(kind, {}).get(attribute, (attribute,))
        found.append(Variable(key, path, leaves, tensor, layout))
    return found


def kind_of(layer: nn.Module) -> str:
    if isinstance(layer, SeparableConv2d):
        return "separable"
    if isinstance(layer, nn.Conv2d) and getattr(
        layer, "depthwise", layer.groups == layer.in_channels > 1
    ):
        return "depthwise"
    return "kernel" if isinstance(layer, _KERNELS) else "norm" if isinstance(layer, _NORMS) else ""


def as_slim_arrays(state: Mapping[str, Tensor]) -> dict[str, np.ndarray]:
    """A zoo net's state dict under slim's names, as views. The keys show each layer's kind."""
    arrays = {}
    for key, tensor in state.items():
        layer_name, _, attribute = key.rpartition(".")
        kind = "depthwise" if layer_name.endswith("depthwise") and tensor.ndim == 4 else "kernel"
        kind = "separable" if f"{layer_name}.depthwise_weight" in state else kind
        kind = "norm" if f"{layer_name}.running_mean" in state else kind
        leaf = LEAVES[kind].get(attribute, (attribute,))[0]
        layout = Layout.of(kind, attribute, tuple(tensor.shape), len(tensor) if tensor.ndim else 1)
        arrays[f"{layer_name.replace('.', '/')}/{leaf}".lstrip("/")] = layout.to_tensorflow(tensor)
    return arrays


def to_array(tensor: Tensor) -> np.ndarray:
    if tensor.dtype == torch.bfloat16:
        return tensor.view(torch.int16).numpy().view(ml_dtypes.bfloat16)
    return tensor.numpy()


def to_tensor(array: np.ndarray) -> Tensor:
    if array.dtype == ml_dtypes.bfloat16:
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)
