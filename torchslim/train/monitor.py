"""What a run shows: a bar on a terminal, plain lines in a log, and TensorBoard events."""

import logging
import math
import time
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor
from tqdm import tqdm

from torchslim.data.class_names import label_text
from torchslim.data.sheets import tiled, viewable
from torchslim.io.events import EventWriter
from torchslim.nets.net import Net
from torchslim.train.batches import to_device
from torchslim.train.devices import evaluating
from torchslim.train.job import Job
from torchslim.train.scores import Scores
from torchslim.train.state import TrainingState
from torchslim.weights.saving import top_scope

log = logging.getLogger(__name__)

MAIN_LOSS = "losses/softmax_cross_entropy_loss/value"
AUX_LOSS = "losses/aux_loss/value"
CLONE_LOSS, L2_LOSS = "Losses/clone_loss", "Losses/regularization_loss"


class Monitor:
    """Only the chief's is active."""

    def __init__(self, job: Job, step: int, last_step: int, step_size: int, active: bool) -> None:
        self._job, self._last_step, self._step_size = job, last_step, step_size
        self._events = EventWriter(job.folder.path, step + 1) if active else None
        self._bar = tqdm(
            initial=step,
            total=last_step,
            unit="step",
            disable=None if active else True,
            leave=False,
        )
        self._since, self._since_step, self.waited = time.perf_counter(), step, 0.0
        self._last_summary = -math.inf

    def close(self) -> None:
        self._bar.close()

    @contextmanager
    def waiting_for_data(self) -> Iterator[None]:
        start = time.perf_counter()
        yield
        self.waited += time.perf_counter() - start

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Saving and validating do not count against the training speed."""
        start = time.perf_counter()
        yield
        self._since += time.perf_counter() - start

    def stepped(self, state: TrainingState) -> None:
        self._bar.update()
        if (
            self._events
            and 0 < self._job.settings.save_summaries_secs <= time.monotonic() - self._last_summary
        ):
            with self.paused():
                self._summarise(state, self._events)
            self._last_summary = time.monotonic()

    def report(self, step: int, values: dict[str, float]) -> None:
        elapsed = time.perf_counter() - self._since
        pace, waiting = (step - self._since_step) / elapsed, self.waited / elapsed
        self._since, self._since_step, self.waited = time.perf_counter(), step, 0.0
        speeds = {"global_step/sec": pace, "images/sec": pace * self._step_size}
        if self._events:
            self._events.scalars(step, {**values, **speeds, "data_wait/fraction": waiting})
        text = f"loss {values['total_loss']:.4f}, {speeds['images/sec']:.1f} images/s"
        if self._bar.disable:
            rate = values["learning_rate"]
            log.info("step %d/%d: %s, rate %.3g", step, self._last_step, text, rate)
        else:
            self._bar.set_postfix_str(text)

    def report_scores(self, step: int, scores: Scores) -> None:
        log.info("step %d: %s", step, scores)
        if self._events:
            self._events.scalars(step, scores.summaries())

    def _summarise(self, state: TrainingState, events: EventWriter) -> None:
        """Sample images and histograms."""
        settings, examples = self._job.settings, self._job.training
        indices = np.random.default_rng(state.step).integers(len(examples), size=9).tolist()
        images, targets = examples.load([(index, state.step + index) for index in indices])
        images = to_device(images, torch.device("cpu"), torch.preserve_format)
        if isinstance(images, Tensor) and images.ndim == 4 and images.isfinite().all():
            pictures = [viewable(image) for image in images[:9]]
            captions = [""] * len(pictures)
            if isinstance(targets, Tensor) and targets.ndim == 1 and self._job.start.classes:
                captions = [label_text(self._job.card.labels, n) for n in targets[:9].tolist()]
            events.image(
                state.step, "distort_image/final_distorted_image", tiled(pictures, captions)
            )
        if settings.histograms:
            for variable in state.variables:
                name = top_scope(state.model) + variable.name
                events.histogram(state.step, name, variable.tensor.detach().float().cpu().numpy())
            if isinstance(state.model, Net):
                self._summarise_activations(state.model, images[:4], state.step, events)

    def _summarise_activations(
        self, net: Net, images: Tensor, step: int, events: EventWriter
    ) -> None:
        with evaluating(net):
            maps = net.end_points(images.to(next(net.parameters()).device))
        for name, values in maps.items():
            events.histogram(step, f"activations/{name}", values.float().cpu().numpy())
            events.scalars(step, {f"sparsity/{name}": float((values == 0).float().mean())})
