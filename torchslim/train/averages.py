"""The two kinds of running average in a step. Their decays are tensors, which the host sets."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from torchslim.runtime.overrides import overriding
from torchslim.weights.naming import Variable

# Statistics average over about the last twentieth of the run, until their own decay is shorter.
_WARM_UP = 20


class EMA:
    """TensorFlow's `ExponentialMovingAverage` with `num_updates`, over all of a model's variables.

    An average starts from its entry in `start`, by key, or else from the variable itself.
    """

    def __init__(
        self, variables: Sequence[Variable], start: Mapping[str, Tensor], decay: float
    ) -> None:
        floats = [variable for variable in variables if variable.tensor.is_floating_point()]
        self._live, self._decay = [variable.tensor for variable in floats], decay
        self._weight = torch.zeros((), device=self._live[0].device)
        self.shadows = {
            each.key: torch.empty_like(each.tensor).copy_(start.get(each.key, each.tensor).detach())
            for each in floats
        }

    def set_step(self, step: int) -> None:
        self._weight.fill_(1 - min(self._decay, (1 + step) / (10 + step)))

    @torch.no_grad()
    def update(self) -> None:
        shadows = list(self.shadows.values())
        moves = torch._foreach_sub(self._live, shadows)
        torch._foreach_mul_(moves, self._weight)
        torch._foreach_add_(shadows, moves)

    @torch.no_grad()
    def apply(self) -> None:
        """Overwrites the variables with their averages."""
        torch._foreach_copy_(self._live, list(self.shadows.values()))

    @contextmanager
    def applied(self) -> Iterator[None]:
        """Puts the averages in place of the variables for the length of a `with` block."""
        raw = [tensor.detach().clone() for tensor in self._live]
        self.apply()
        try:
            yield
        finally:
            with torch.no_grad():
                torch._foreach_copy_(self._live, raw)


class BatchNormWarmup:
    """Lets batch-norm statistics keep up with a short run, and freezes those of frozen layers.

    PyTorch takes a layer's momentum as a Python number, which a captured step would freeze. So
    each layer stores its batch's own statistics, and `averaging` mixes the old ones back in.
    """

    def __init__(self, model: nn.Module, live: set[Tensor], stack: ExitStack) -> None:
        by_momentum: dict[float, list[Tensor]] = defaultdict(list)
        layer: Any
        for layer in model.modules():
            if not isinstance(layer, nn.modules.batchnorm._BatchNorm) or layer.running_mean is None:
                continue
            owned = {*layer.parameters()} if layer.affine else {layer.running_mean}
            layer.training = bool(live & owned)
            if layer.training and layer.momentum is not None:
                by_momentum[layer.momentum] += layer.running_mean, layer.running_var  # type: ignore[arg-type]
                stack.enter_context(overriding(layer, "momentum", 1.0))
        self._groups = [
            _Statistics(
                momentum, buffers, [each.clone() for each in buffers], buffers[0].new_zeros(())
            )
            for momentum, buffers in by_momentum.items()
        ]

    def set_age(self, steps: int) -> None:
        """Sets the decays for statistics that have been warming up for this many steps."""
        for group in self._groups:
            group.decay.fill_(1 - max(group.momentum, _WARM_UP / (_WARM_UP + 1 + steps)))

    @contextmanager
    def averaging(self) -> Iterator[None]:
        """Goes around one batch's forward and backward pass."""
        for group in self._groups:
            torch._foreach_copy_(group.before, group.buffers)
        try:
            yield
        finally:
            for group in self._groups:
                torch._foreach_sub_(group.before, group.buffers)
                torch._foreach_mul_(group.before, group.decay)
                torch._foreach_add_(group.buffers, group.before)


class _Statistics(NamedTuple):
    """The means and variances of the layers that share a momentum."""

    momentum: float
    buffers: list[Tensor]
    before: list[Tensor]
    decay: Tensor
