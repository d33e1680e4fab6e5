"""What a run shows: a bar on a terminal, plain lines in a log, and TensorBoard events."""

import logging
import math
import time
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
from torch import Tensor
from tqdm import tqdm

from torchslim.data.loader import Loader
from torchslim.eval.scores import Scores
from torchslim.eval.sheets import tiled, viewable
from torchslim.io.events import EventWriter
from torchslim.runtime.distributed import DistContext
from torchslim.train.setup import Setup

log = logging.getLogger(__name__)

MAIN_LOSS = "losses/softmax_cross_entropy_loss/value"
AUX_LOSS = "losses/aux_loss/value"
CLONE_LOSS, L2_LOSS = "Losses/clone_loss", "Losses/regularization_loss"
_SAMPLE_IMAGES = 9


class Logger:
    """Writes the progress bar, log lines and TensorBoard events. Does nothing on ranks above 0."""

    def __init__(self, setup: Setup, step: int, last_step: int, context: DistContext) -> None:
        self._setup, self._last_step = setup, last_step
        self._events = EventWriter(setup.folder.path, step + 1) if context.is_chief else None
        hidden = None if context.is_chief else True  # None shows it on a terminal.
        self._bar = tqdm(initial=step, total=last_step, unit="step", disable=hidden, leave=False)
        self._since, self._since_step, self._waited = time.perf_counter(), step, 0.0
        self._last_summary = -math.inf

    def close(self) -> None:
        self._bar.close()

    @contextmanager
    def waiting_for_data(self) -> Iterator[None]:
        """Counts the block's time as spent on input."""
        start = time.perf_counter()
        yield
        self._waited += time.perf_counter() - start

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Leaves the block's time out of the training speed."""
        start = time.perf_counter()
        yield
        self._since += time.perf_counter() - start

    def stepped(self, step: int, loader: Loader) -> None:
        """Moves the bar on, and now and then writes sample images and histograms."""
        self._bar.update()
        interval = self._setup.settings.save_summaries_secs
        if self._events and 0 < interval <= time.monotonic() - self._last_summary:
            with self.paused():
                self._summarise(step, loader, self._events)
            self._last_summary = time.monotonic()

    def report(
        self, step: int, metrics: dict[str, float], learning_rate: float, step_size: int
    ) -> None:
        """Shows a step's losses, and the speed since the last report."""
        elapsed = time.perf_counter() - self._since
        pace, total_loss = (
            (step - self._since_step) / elapsed,
            metrics[CLONE_LOSS] + metrics[L2_LOSS],
        )
        if self._events:
            speeds = {"global_step/sec": pace, "images/sec": pace * step_size}
            others = {"total_loss": total_loss, "learning_rate": learning_rate}
            self._events.scalars(
                step, metrics | speeds | others | {"data_wait/fraction": self._waited / elapsed}
            )
        self._since, self._since_step, self._waited = time.perf_counter(), step, 0.0
        text = f"loss {total_loss:.4f}, {pace * step_size:.1f} images/s"
        if self._bar.disable:
            log.info("step %d/%d: %s, rate %.3g", step, self._last_step, text, learning_rate)
        else:
            self._bar.set_postfix_str(text)

    def report_scores(self, step: int, scores: Scores) -> None:
        log.info("step %d: %s", step, scores)
        if self._events:
            self._events.scalars(step, scores.summaries())

    def _summarise(self, step: int, loader: Loader, events: EventWriter) -> None:
        setup = self._setup
        indices = np.random.default_rng(step).integers(len(setup.training), size=_SAMPLE_IMAGES)
        inputs, targets = loader.load([(index, step + index) for index in indices.tolist()])
        if isinstance(inputs, Tensor) and inputs.ndim == 4 and inputs.isfinite().all():
            captions = setup.task.captions(targets) or [""] * len(inputs)
            sheet = tiled([viewable(image) for image in inputs], captions)
            events.image(step, "distort_image/final_distorted_image", sheet)
        if setup.settings.histograms:
            for variable in setup.variables():
                events.histogram(step, setup.model.scope + variable.name, _values(variable.tensor))
            for name, values in setup.model.activations(inputs).items():
                events.histogram(step, f"activations/{name}", _values(values))
                events.scalars(step, {f"sparsity/{name}": float((values == 0).float().mean())})


def _values(tensor: Tensor) -> np.ndarray:
    return tensor.detach().float().cpu().numpy()
