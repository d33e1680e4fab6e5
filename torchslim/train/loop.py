"""The training loop. It is the same code alone, under `num_clones` and under `torchrun`."""

import logging
import math
import signal
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, nullcontext
from typing import Any

import torch

from torchslim.errors import TrainingError
from torchslim.train import devices
from torchslim.train.batches import Batch
from torchslim.train.job import Job
from torchslim.train.monitor import CLONE_LOSS, L2_LOSS, Monitor
from torchslim.train.ranks import Ranks
from torchslim.train.recipe import Loss
from torchslim.train.scores import Scores, score
from torchslim.train.step import Stepper
from torchslim.train.stopping import Stopped, handling_stop_signals

log = logging.getLogger(__name__)

_FEWEST_STEPS = 100
_MEMORY_CURE = (
    "Lower --batch_size (and raise --accumulate_steps to keep the step's size), lower "
    "--train_image_size, or train fewer layers with --trainable_scopes."
)


def train(job: Job, loss: Loss | None, ranks: Ranks) -> tuple[int, Scores | None]:
    """Returns the last step and its scores, and leaves the scored weights in the model."""
    with devices.explaining_memory(_MEMORY_CURE), ExitStack() as stack:
        stepper = Stepper(job, loss, ranks, stack)
        state, last_step, stop_requests = stepper.state, _last_step(stepper), list[int]()
        monitor = Monitor(job, state.step, last_step, stepper.step_size, ranks.is_chief)
        run = _Run(stepper, stack.enter_context(closing(monitor)))
        with (
            handling_stop_signals(stop_requests.append),
            closing(stepper.feed.stream(monitor)) as stream,
        ):
            run.loop(stream, last_step, stop_requests)
        scores = run.validate()
        if ranks.is_chief:
            job.folder.announce(state.step)
            job.folder.prune(state.step, job.settings.max_to_keep)
        if state.averages and job.settings.weights != "raw":
            state.averages.apply()
    return state.step, scores


def _last_step(stepper: Stepper) -> int:
    job, s, ranks, step = stepper.job, stepper.settings, stepper.ranks, stepper.state.step
    wanted = job.position.epochs * len(job.training) - job.position.samples_seen
    by_epochs = step + math.ceil(wanted / stepper.step_size)
    last_step = s.max_number_of_steps or max(by_epochs, _FEWEST_STEPS)
    if step >= last_step:
        log.warning("The run has reached its last step. Raise --max_number_of_steps to go on")
    else:
        precision = str(stepper.dtype or torch.float32).removeprefix("torch.")
        log.info(
            "Training to step %d in %s: %d images a step, %s at rate %g, %s on %d x %s",
            *(last_step, job.folder.path, stepper.step_size, s.optimizer, stepper.base_rate),
            *(precision, ranks.count, ranks.device.type),
        )
    return last_step


class _Run:
    def __init__(self, stepper: Stepper, monitor: Monitor) -> None:
        self.stepper, self.monitor, self.state = stepper, monitor, stepper.state
        self.job, self.settings, self.ranks = stepper.job, stepper.settings, stepper.ranks
        self.saved_step = self.state.step if self.job.resumed else None

    def loop(self, stream: Iterator[Batch], last_step: int, stop_requests: list[int]) -> None:
        s, state = self.settings, self.state
        first_step, saved_at = state.step, time.monotonic()
        while state.step < last_step:
            reporting = _is_due(state.step + 1, s.log_every_n_steps)
            reporting |= state.step in (first_step, last_step - 1)
            values = self.stepper.step(stream, reporting)
            self.monitor.stepped(state)
            if reporting:
                self._report(values)
            by_time = 0 < s.save_interval_secs <= time.monotonic() - saved_at
            stopping, by_time = self.ranks.any(bool(stop_requests), by_time)
            scoring = (
                by_time
                if s.eval_every_n_steps is None
                else _is_due(state.step, s.eval_every_n_steps)
            )
            ending = stopping or state.step == last_step
            if ending or by_time or scoring or _is_due(state.step, s.save_every_n_steps):
                with self.monitor.paused():
                    self._save(validating=scoring and not ending)
                saved_at = time.monotonic()
            if stopping and state.step < last_step:
                log.warning("Stopped at step %d. The same command resumes", state.step)
                raise Stopped(stop_requests[0] if stop_requests else signal.SIGTERM)

    def _report(self, values: dict[str, Any]) -> None:
        on_host = [float(value) for value in (*values.values(), self.stepper.loss_sum)]  # Syncs.
        *means, loss_sum = self.ranks.mean(on_host)
        self._require(math.isfinite(loss_sum))
        self.stepper.loss_sum.zero_()
        values = dict(zip(values, means, strict=True))
        self.monitor.report(
            self.state.step, values | {"total_loss": values[CLONE_LOSS] + values[L2_LOSS]}
        )

    def _require(self, finite: bool) -> None:
        if finite:
            return
        kept = "Nothing was saved"
        if self.saved_step is not None:
            kept = f"{self.job.folder.prefix(self.saved_step)} is kept"
        raise TrainingError(
            f"The loss or the weights became NaN or infinite by step {self.state.step}. {kept}. "
            f"Try --learning_rate={self.stepper.base_rate / 10:g}, --warmup_epochs=1 or "
            "--precision=float32."
        )

    def _save(self, validating: bool) -> None:
        state, folder = self.state, self.job.folder
        (diverged,) = self.ranks.any(not self.stepper.is_sound())
        self._require(not diverged)
        if self.ranks.is_chief:
            folder.save(state.step, state.arrays(), state.described(self.job.card))
        self.saved_step = state.step
        log.info("Saved %s", folder.prefix(state.step))
        if validating:
            self.validate()
        if self.ranks.is_chief:
            folder.prune(state.step, self.settings.max_to_keep)

    def validate(self) -> Scores | None:
        job, s, state = self.job, self.settings, self.state
        if job.validation is None:
            return None
        averages = state.averages if s.weights != "raw" else None
        loss = None if job.classifies else self.stepper.loss
        with averages.applied() if averages else nullcontext():
            self.ranks.take_from_chief(list(job.model.buffers()))  # Only the chief's are saved.
            scores = score(
                job.model, job.validation, job.card.labels, s, self.ranks, loss, s.strict_slim
            )
        self.monitor.report_scores(state.step, scores)
        if self.ranks.is_chief:
            job.folder.record_accuracy(state.step, scores.merit)
        return scores


def _is_due(step: int, interval: int | None) -> bool:
    return bool(interval and step % interval == 0)
