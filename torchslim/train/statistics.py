"""Batch-norm statistics that keep up with a short run."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from torchslim.train.devices import overriding

# They average over about the last twentieth of the run, until the layer's own decay is shorter.
_WARM_UP = 20


class Statistics:
    """Layers store each batch's own statistics, and this averages them. A momentum that changed
    with the step would make `torch.compile` start again each time."""

    def __init__(self, model: nn.Module, live: set[Tensor], stack: ExitStack) -> None:
        self._buffers: list[Tensor] = []
        self._momenta: list[float] = []
        layer: Any
        for layer in model.modules():
            if not isinstance(layer, nn.modules.batchnorm._BatchNorm) or layer.running_mean is None:
                continue
            layer.training = bool(
                live & {*layer.parameters()} if layer.affine else layer.running_mean in live
            )
            if layer.training and layer.momentum is not None:
                self._buffers += [layer.running_mean, layer.running_var]  # type: ignore[list-item]
                self._momenta += [layer.momentum] * 2
                stack.enter_context(overriding(layer, "momentum", 1.0))
        self._before = [buffer.clone() for buffer in self._buffers]

    @contextmanager
    def averaging(self, age: int) -> Iterator[None]:
        """Around one batch's forward and backward pass."""
        if not self._buffers:
            yield
            return
        torch._foreach_copy_(self._before, self._buffers)
        try:
            yield
        finally:
            least = _WARM_UP / (_WARM_UP + 1 + age)
            decays = [1 - max(momentum, least) for momentum in self._momenta]
            torch._foreach_lerp_(self._buffers, self._before, decays)
