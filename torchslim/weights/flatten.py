"""Finds the dense layers of a user's module that read a flattened feature map.

PyTorch flattens channel first and TensorFlow channel last. Their kernels have the same shape
either way, so a plain copy would load without complaint and give wrong answers.
"""

import copy
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from torchslim.errors import UsageError
from torchslim.nets.model import Model

_MAPS = nn.modules.conv._ConvNd, nn.BatchNorm2d, nn.BatchNorm3d, nn.GroupNorm, nn.InstanceNorm2d
_USUAL_SIZES = 28, 32, 64, 96, 128, 224, 227, 256, 299
_CURE = (
    "Pass input_shape=(channels, height, width), or flatten={'layer': channels} for each dense "
    "layer that reads a channel-first flatten ({} if none does)."
)


def find_flattens(module: nn.Module, input_shape: Sequence[int] | None = None) -> dict[str, int]:
    """For each layer that reads a channel-first flatten, the channel count of the map.

    It runs a copy of the module in which every channel of every map is a constant of its own,
    and reads the order off the input of each dense layer.
    """
    dense = [layer for layer in module.modules() if isinstance(layer, nn.Linear)]
    if isinstance(module, Model) or not dense:
        return {}
    shared = {id(tensor): tensor for tensor in module.state_dict(keep_vars=True).values()}
    probe, inputs = copy.deepcopy(module, shared).eval(), _InputRecorder()
    for name, layer in probe.named_modules():
        inputs.watch(name, layer)
    convs = [layer for layer in module.modules() if isinstance(layer, nn.modules.conv._ConvNd)]
    for shape in [tuple(input_shape)] if input_shape else _guesses(convs, dense[0]):
        try:
            with torch.no_grad():
                inputs.seen.clear()
                probe(inputs.constants(dense[0].weight.new_empty(2, *shape)))
        except (RuntimeError, ValueError, TypeError, IndexError, AssertionError):
            continue
        if all(len(rows) == 2 for rows in inputs.seen.values()):  # Else view(-1, n) mixed images.
            orders = {name: _channels(name, rows[0]) for name, rows in inputs.seen.items()}
            found = {name: channels for name, channels in orders.items() if channels}
            if found and not (convs or input_shape):
                raise UsageError(f"The module takes images or vectors, and they differ. {_CURE}")
            return found
    if convs or input_shape:
        raise UsageError(f"Cannot run the module to see how it flattens its feature maps. {_CURE}")
    return {}


def _guesses(convs: Sequence[Any], first_dense: nn.Linear) -> Iterator[tuple[int, ...]]:
    if convs:
        sizes = dict.fromkeys([*_USUAL_SIZES, *range(4, 160)])
        yield from ((convs[0].in_channels, *[size] * len(convs[0].kernel_size)) for size in sizes)
    elif first_dense.in_features % 3 == 0 and first_dense.in_features >= 12:
        yield 3, 1, first_dense.in_features // 3


class _InputRecorder:
    def __init__(self) -> None:
        self.seen: dict[str, Tensor] = {}
        self._generator = torch.Generator().manual_seed(0)

    def constants(self, like: Tensor) -> Tensor:
        """Positive and below 1, so that the usual activations keep them apart."""
        values = 0.25 + 0.5 * torch.rand(like.shape[1], generator=self._generator)
        return values.to(like).view(1, -1, *[1] * (like.ndim - 2)).expand_as(like).contiguous()

    def watch(self, name: str, layer: nn.Module) -> None:
        def replace_output(_: nn.Module, arguments: tuple[Tensor, ...], output: Tensor) -> Tensor:
            if arguments[0].ndim == 2 and not isinstance(layer, _MAPS):
                self.seen[name] = arguments[0]
                if not isinstance(layer, nn.Linear):
                    return arguments[0]  # A norm passes the order on to the layer after it.
            return self.constants(output)

        if isinstance(layer, (*_MAPS, nn.Linear, nn.BatchNorm1d, nn.LayerNorm)):
            layer.register_forward_hook(replace_output)


def _channels(name: str, values: Tensor) -> int:
    """Zero where the order needs no change: no flatten, one channel, or channels last."""
    size, distinct = len(values), len(values.unique())
    if torch.allclose(values, values[0], rtol=1e-6, atol=0) or distinct > 0.9 * size:
        return 0
    for count in (n for n in range(2, size) if size % n == 0):
        for channels, grid in (0, values.view(-1, count)), (count, values.view(count, -1).T):
            one_value_each = torch.allclose(grid, grid[:1], rtol=1e-6, atol=0)
            if one_value_each and len(grid[0].unique()) > 0.9 * count:
                return channels
    raise UsageError(f"Cannot tell in which order {name} reads its feature map. {_CURE}")
