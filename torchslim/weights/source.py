"""Any file of weights, opened as arrays under slim's names. TensorFlow's files need no torch."""

import logging
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from torchslim.errors import CheckpointError, UsageError, suggestion
from torchslim.io import Checkpoint, read_checkpoint
from torchslim.io.checkpoint import ArrayCheckpoint
from torchslim.io.files import PathLike, reading
from torchslim.io.frozen import FrozenGraph
from torchslim.io.side_file import decode, read_side_file
from torchslim.io.v2 import V2Checkpoint
from torchslim.weights.card import Card
from torchslim.weights.releases import fetch_from_hub, fetch_release, net_named

log = logging.getLogger(__name__)

AVERAGE = "/ExponentialMovingAverage"
WEIGHT_RULES = "auto", "raw", "ema"
STATE_SUFFIXES = ".pt", ".pth", ".bin", ".safetensors"
SLOTS = "RMSProp", "Momentum", "Adam", "Adagrad", "Adadelta", "Ftrl"
HUB_PREFIX = "hf:"


@dataclass(frozen=True)
class Source:
    title: str
    arrays: Checkpoint
    card: Card | None = None
    imported: bool = False  # Whether another library wrote it.
    averaged: bool = False  # Whether a variable is read from its moving average, if it has one.

    @property
    def has_averages(self) -> bool:
        return any(name.endswith(AVERAGE) for name in self.arrays)

    @property
    def global_step(self) -> int:
        entry = self.arrays.entries.get("global_step")
        if entry and entry.shape in ((), (1,)) and entry.dtype.kind in "iuf":
            return int(np.nan_to_num(self.arrays["global_step"]).clip(0, 1e18).item())
        return self.card.global_step if self.card else 0

    def variable_names(self) -> list[str]:
        """Without slots. A variable that is stored only as its average counts."""
        plain = dict.fromkeys(name.removesuffix(AVERAGE) for name in self.arrays)
        return [name for name in plain if slot_of(name) is None]

    def shape(self, name: str) -> tuple[int, ...] | None:
        entry = self.arrays.entries.get(self.stored_name(name))
        return entry.shape if entry and entry.dtype != object else None

    def read(self, name: str) -> np.ndarray:
        return self.arrays[self.stored_name(name)]

    def choosing(self, weights: str) -> "Source":
        """Applies the `--weights` rule, and says what it chose."""
        if weights not in WEIGHT_RULES:
            raise UsageError(f"weights cannot be {weights!r}. {suggestion(weights, WEIGHT_RULES)}")
        if weights == "ema" and not self.has_averages:
            raise CheckpointError(f"{self.title} has no moving averages. Pass --weights=raw.")
        averaged = self.has_averages and weights != "raw"
        if self.has_averages:
            taken, other = ("moving averages", "raw") if averaged else ("raw values", "ema")
            log.info("Weights: the %s (--weights=%s takes the others)", taken, other)
        return replace(self, averaged=averaged)

    def stored_name(self, name: str) -> str:
        return name + AVERAGE if self.averaged and name + AVERAGE in self.arrays else name


def slot_of(name: str) -> str | None:
    """The optimizer whose slot this is."""
    leaf = name.rpartition("/")[2].removesuffix("_1")
    return leaf if leaf in SLOTS and "/" in name else None


def open_source(given: PathLike) -> Source:
    with reading(given, CheckpointError):
        return _open(given)


def _open(given: PathLike) -> Source:
    if str(given).startswith(HUB_PREFIX):
        return _open_state_file(fetch_from_hub(str(given).removeprefix(HUB_PREFIX)), str(given))
    if net := net_named(given):
        given = fetch_release(net)
    path = Path(given).expanduser()
    if path.suffix.lower() in STATE_SUFFIXES:
        return _open_state_file(path, str(given))
    arrays, card = read_checkpoint(given), None
    if isinstance(arrays, V2Checkpoint):
        content = read_side_file(arrays.path, arrays.fingerprint)
        card = None if content is None else Card.from_json(content, arrays.path)
    elif isinstance(arrays, FrozenGraph):
        content = decode(arrays.description, path) if arrays.description else None
        card = Card.from_json(content or {"image_size": arrays.image_size}, path)
    return Source(str(arrays.path), arrays, card)


def _open_state_file(path: Path, title: str) -> Source:
    from torchslim.weights import foreign, naming, state_files

    state, card = state_files.read_state_file(path)
    if imported := card is None and foreign.is_foreign(state):
        state, card = foreign.adopt(state, title)
    elif card is not None and card.net is None:
        raise CheckpointError(
            f"{title} is the state dict of a module of your own. Use its load_state_dict."
        )
    return Source(
        title, ArrayCheckpoint(path, "state dict", naming.as_slim_arrays(state)), card, imported
    )
