"""Where a run stands, and what has changed since it was saved."""

import logging
from dataclasses import fields
from typing import Any

from torch import Tensor

from torchslim.data import ImageDataset
from torchslim.errors import CheckpointError, TrainingError
from torchslim.io.crc import masked_crc
from torchslim.io.dtypes import raw_bytes
from torchslim.train.batches import Examples
from torchslim.train.settings import LossSettings, OptimizerSettings, TrainSettings
from torchslim.train.state import Position
from torchslim.train.warm_start import Start
from torchslim.weights.naming import to_array
from torchslim.weights.source import Source

log = logging.getLogger(__name__)

_EPOCHS, _EPOCHS_FROM_SCRATCH = 5, 50
_REMEMBERED = "trainable_scopes", "batch_size", "accumulate_steps", "seed", "strict_slim"


def position_of(
    start: Start, resumed: Source | None, data: Any, settings: TrainSettings
) -> Position:
    flags = settings.only(OptimizerSettings) | settings.only(LossSettings)
    flags |= {name: getattr(settings, name) for name in _REMEMBERED}
    identity = _identity(data)
    if resumed is None:
        epochs = _EPOCHS if start.pretrained else _EPOCHS_FROM_SCRATCH
        position = Position(epochs, flags, identity)
        if start.replaced_heads and not settings.strict_slim:
            new = (variable.key.split(".")[0] for variable in start.untrained)
            position.new_scopes = list(dict.fromkeys([*new, *start.model.head_names]))
        return position
    if not (resumed.card and resumed.card.run):  # slim wrote it, so its statistics may lag.
        seen = resumed.global_step * settings.batch_size * settings.num_clones
        return Position(seen // len(data) + _EPOCHS, flags, identity, seen, resumed.global_step)
    if resumed.card.run.keys() != {each.name for each in fields(Position)}:
        raise CheckpointError(f"The run's position in the side file of {resumed.title} is damaged.")
    position = Position(**resumed.card.run)
    if position.data != identity:
        if settings.train_dir is None:
            raise TrainingError(
                f"{resumed.title} is a run on other data of the same name. Pass --train_dir: a "
                "new folder to start anew, or that one to go on."
            )
        log.warning("The training data has changed since that step")
    for name, value in flags.items():
        if (before := position.flags.get(name, value)) != value:
            log.warning(
                "--%s was %s in this run, and is now %s", name, _words(before), _words(value)
            )
    position.flags, position.data = flags, identity
    return position


def _words(value: Any) -> str:
    return "not set" if value is None else str(value)


def _identity(data: Any) -> list[int]:
    """Cheap, and enough to tell two datasets apart: the size, and a checksum of the start."""
    if isinstance(data, ImageDataset):
        arrays = [data.labels, data.sample(0).pixels]
    else:
        first = Examples(data, None).example(0, 0)
        arrays = [to_array(each.detach().cpu()) for each in first if isinstance(each, Tensor)]
    return [len(data), masked_crc(*map(raw_bytes, arrays))]
