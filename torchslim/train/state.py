"""Everything that a run must save to go on: variables, slots, averages and its position."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from torchslim.errors import CheckpointError
from torchslim.train.optimizers import SlotOptimizer
from torchslim.weights.card import Card
from torchslim.weights.naming import Variable
from torchslim.weights.saving import model_arrays, top_scope
from torchslim.weights.source import AVERAGE, Source

log = logging.getLogger(__name__)


@dataclass
class Position:
    epochs: int  # How long the run is when no flag says.
    flags: dict[str, Any]  # Those that shape the result, to say so if a resumed run has others.
    data: list[int]  # Tells the dataset from another.
    samples_seen: int = 0
    statistics_since: int = 0  # The step from which batch norm's decay has been warming up.
    new_scopes: list[str] | None = None  # The only ones trained, if that was our choice.


class Averages:
    """TensorFlow's `ExponentialMovingAverage` with `num_updates`, over all model variables."""

    def __init__(
        self, variables: Sequence[Variable], starts: Sequence[Tensor], decay: float
    ) -> None:
        self.decay = decay
        self.shadows = {
            variable.key: torch.empty_like(variable.tensor).copy_(start.detach())
            for variable, start in zip(variables, starts, strict=True)
            if start.is_floating_point()
        }
        self._live = [variable.tensor for variable in variables if variable.key in self.shadows]

    @torch.no_grad()
    def update(self, step: int) -> None:
        decay = min(self.decay, (1 + step) / (10 + step))
        torch._foreach_lerp_(list(self.shadows.values()), self._live, 1 - decay)

    @torch.no_grad()
    def apply(self) -> None:
        torch._foreach_copy_(self._live, list(self.shadows.values()))

    @contextmanager
    def applied(self) -> Iterator[None]:
        raw = [tensor.detach().clone() for tensor in self._live]
        self.apply()
        try:
            yield
        finally:
            with torch.no_grad():
                torch._foreach_copy_(self._live, raw)


@dataclass
class TrainingState:
    model: nn.Module
    variables: Sequence[Variable]
    optimizer: SlotOptimizer
    averages: Averages | None
    position: Position
    step: int = 0

    def _companions(self) -> Iterator[tuple[Variable, str, Tensor]]:
        """Each slot and average, with the suffix that slim adds to its variable's name."""
        group = self.optimizer.param_groups[0]
        for variable in self.variables:
            if variable.tensor.requires_grad:
                for name, slot in self.optimizer.slots_of(variable.tensor, group).items():
                    yield variable, f"/{name}", slot
            if self.averages and variable.key in self.averages.shadows:
                yield variable, AVERAGE, self.averages.shadows[variable.key]

    def arrays(self) -> Iterator[tuple[str, np.ndarray]]:
        yield from model_arrays(self.model, self.variables, self.step)
        top = top_scope(self.model)
        for variable, suffix, tensor in self._companions():
            yield top + variable.name + suffix, variable.layout.to_tensorflow(tensor)
        for name in self.optimizer.scalars:
            yield name, np.array(self.optimizer.param_groups[0][name], np.float32)

    def described(self, card: Card) -> Card:
        return replace(card, global_step=self.step, run=asdict(self.position))

    def resume(self, source: Source, prefix: str) -> None:
        """The variables themselves are filled earlier, when the model is made."""
        self.step, absent = source.global_step, set()
        for variable, suffix, tensor in self._companions():
            name = prefix + variable.name + suffix
            if name not in source.arrays:
                absent.add(suffix[1:])
            elif variable.accepts(source.arrays.entries[name].shape):
                variable.write(source.arrays[name], into=tensor)
            else:
                raise CheckpointError(f"{name} in {source.title} is not shaped like its variable.")
        for name in self.optimizer.scalars:
            if name in source.arrays:
                self.optimizer.param_groups[0][name] = float(source.arrays[name])
        if absent:
            log.warning(
                "Some %s are not in the checkpoint, and start anew", ", ".join(sorted(absent))
            )
        if source.has_averages and not self.averages:
            log.warning("Without --moving_average_decay, new checkpoints drop the moving averages")

    def is_finite(self) -> bool:
        tensors = [v.tensor.detach() for v in self.variables if v.tensor.requires_grad]
        tensors += [v.tensor for v in self.variables if v.leaves[0].startswith("moving_")]
        return bool(torch.stack([tensor.isfinite().all() for tensor in tensors]).all())
