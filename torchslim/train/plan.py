"""Plans torchslim's own recipe: fit the head, train all layers gently, and keep the better.

The plan follows from the net's arithmetic, the image count and the core count. It never reads the
clock, and a run stores it, so the same command always does the same work.
"""

import logging
import math
from dataclasses import dataclass

from torchslim.runtime.distributed import DistContext
from torchslim.runtime.resources import core_count
from torchslim.settings.train import TrainSettings

log = logging.getLogger(__name__)

_EPOCHS, _FEWEST_EPOCHS = 20, 3
_FEWEST_STEPS, _MOST_EPOCHS = 100, 60  # Small datasets get more epochs, to have enough steps.
_MOST_IMAGES_SEEN = 2_000_000  # Large ones get fewer.
_CPU_SECONDS = 600
# One core's pace in training, between what AVX2 and AVX-512 reach.
_SECONDS_PER_MULTIPLICATION, _SECONDS_PER_VALUE, _SECONDS_PER_IMAGE = 6 / 80e9, 3e-9, 1e-3
# Below these, batch norm's own statistics are worse than the pretrained ones.
_FEW_IMAGES, _SMALLEST_BATCH_FOR_STATISTICS = 300, 8
# Batch norm in training mode absorbs a change of scale, and so allows a much higher rate.
_RATE_WITH_STATISTICS, _RATE_WITHOUT = 0.007, 0.001


@dataclass
class Plan:
    """The second stage of the recipe. The names are keys in stored files."""

    epochs: float  # 0 ends the run with the head.
    all_layers: bool  # Otherwise any steps train the head alone.
    moves_statistics: bool

    @property
    def rate(self) -> float:
        is_steady = self.moves_statistics or not self.all_layers
        return _RATE_WITH_STATISTICS if is_steady else _RATE_WITHOUT


@dataclass(frozen=True)
class Workload:
    """What a plan depends on."""

    images: int
    multiplications: int  # For one image's forward pass.
    values: int  # That the net's kernels write for it.
    has_batch_norm: bool
    needs_all_layers: bool  # Whether a new head alone would be of no use.

    def cpu_seconds(self, epochs: float, context: DistContext) -> float:
        """Roughly how long all layers take to train on this job's cores."""
        work = self.multiplications * _SECONDS_PER_MULTIPLICATION + self.values * _SECONDS_PER_VALUE
        cores = core_count(context.local_world_size) ** 0.85 * context.world_size
        return epochs * self.images * (work + _SECONDS_PER_IMAGE) / cores


def label_smoothing(images: int) -> float:
    """The recipe's smoothing. With few images, it makes the head fit their noise."""
    return 0.1 if images >= _FEW_IMAGES else 0.0


def make_plan(work: Workload, s: TrainSettings, context: DistContext, stored: Plan | None) -> Plan:
    """Plans a new run, or gives a `stored` plan what the flags now ask for."""
    step_size = s.batch_size * s.accumulate_steps * context.world_size
    wanted = max(_EPOCHS, min(math.ceil(_FEWEST_STEPS * step_size / work.images), _MOST_EPOCHS))
    wanted = min(wanted, max(_MOST_IMAGES_SEEN // work.images, _FEWEST_EPOCHS))
    on_cpu = context.device.type == "cpu"
    affordable = _CPU_SECONDS / work.cpu_seconds(1, context) if on_cpu else math.inf
    insisting = bool(s.num_epochs or s.trainable_scopes) or work.needs_all_layers
    if s.max_number_of_steps:
        epochs = s.max_number_of_steps * step_size / work.images
        all_layers = insisting or epochs <= affordable
    elif s.num_epochs is not None:
        epochs, all_layers = s.num_epochs, s.num_epochs > 0
    else:
        all_layers = insisting or affordable >= _FEWEST_EPOCHS
        epochs = max(int(min(wanted, affordable)), _FEWEST_EPOCHS) if all_layers else 0
    moves_statistics = (
        work.has_batch_norm
        and work.images >= _FEW_IMAGES
        and s.batch_size >= _SMALLEST_BATCH_FOR_STATISTICS
    )
    plan = Plan(epochs, all_layers, moves_statistics)
    asks_for_more = s.num_epochs or s.trainable_scopes or s.max_number_of_steps
    if stored and (stored.epochs or not asks_for_more):  # This machine may have other cores.
        stored.epochs = stored.epochs if s.num_epochs is None else s.num_epochs
        stored.all_layers |= bool(s.num_epochs or s.trainable_scopes)
        return stored
    minutes = work.cpu_seconds(plan.epochs if all_layers else wanted, context) / 60
    if s.num_epochs != 0:
        _announce(plan, wanted, f"about {_duration(minutes)} on this CPU" if on_cpu else "")
    return plan


def _announce(plan: Plan, wanted: int, duration: str) -> None:
    if plan.all_layers:
        more = wanted if plan.epochs < wanted else math.ceil(2 * plan.epochs)
        log.info(
            f"Recipe: fit the head, then train all layers for {plan.epochs:.3g} "
            f"{'epoch' if plan.epochs == 1 else 'epochs'}"
            f"{duration and f' ({duration})'}, and keep the better. --num_epochs={more} asks for "
            "more, and --num_epochs=0 stops at the head"
        )
    else:
        log.info(
            f"Recipe: fit the head alone. Training all layers too is usually more accurate: "
            f"--num_epochs={wanted} asks for that{duration and f', and takes {duration}'}"
        )


def _duration(minutes: float) -> str:
    if minutes < 1.5:
        return "a minute"
    return f"{minutes:.0f} minutes" if minutes < 120 else f"{minutes / 60:.0f} hours"
