"""What the trained layers are fed: images, a frozen trunk's features, or cached ones."""

import logging
from collections.abc import Generator
from contextlib import closing
from typing import Any

import torch
from torch import Tensor

from torchslim.errors import DataError, UsageError
from torchslim.nets.net import Net, check_batch
from torchslim.train import batches, devices
from torchslim.train.batches import Batch, Draw, Examples
from torchslim.train.feature_cache import EPOCHS_PER_VIEW, FeatureCache
from torchslim.train.job import Job
from torchslim.train.monitor import Monitor
from torchslim.train.ranks import Ranks
from torchslim.train.trunk import Trunk

log = logging.getLogger(__name__)


class Feed:
    def __init__(self, job: Job, trunk: Trunk | None, dtype: torch.dtype | None, ranks: Ranks):
        self._job, self._trunk, self._dtype, self._ranks = job, trunk, dtype, ranks
        self._layout = devices.memory_format(job.model)

    def stream(self, monitor: Monitor) -> Generator[Batch, None, None]:
        """Endless pairs of a list of inputs and the targets, on the device."""
        job, s, device = self._job, self._job.settings, self._ranks.device
        seen = job.position.samples_seen
        draws = batches.shuffled_draws(len(job.training), s.seed, seen, s.batch_size, self._ranks)
        if planned := self._plan_cache():
            for batch in planned[0].batches(draws, capacity=planned[1]):
                yield batches.to_device(batch, device, self._layout)
        with closing(batches.batches(job.training, draws, s.num_workers, self._ranks)) as loaded:
            while True:
                with monitor.waiting_for_data():
                    images, targets = next(loaded)
                self._check_labels(targets)
                yield self._inputs(images), batches.to_device(targets, device, self._layout)

    def _inputs(self, images: Any) -> list[Any]:
        images = batches.to_device(images, self._ranks.device, self._layout)
        if isinstance(self._job.model, Net):
            check_batch(self._job.model, images)
        if self._trunk is None:
            return [images]
        with devices.autocast(self._ranks.device, self._dtype):
            return self._trunk(images)

    def _encode(self, examples: Examples, draws: list[Draw]) -> list[Tensor]:
        return self._inputs(examples.load(draws)[0])

    def _plan_cache(self) -> tuple[FeatureCache, int] | None:
        """The cache and how many views it may hold."""
        s, examples = self._job.settings, self._job.training
        # Each rank would fill a cache of its own, and on a GPU the loader would fall behind.
        by_default = self._ranks.count == 1 and self._ranks.device.type == "cpu"
        by_default &= not self._job.trains_body  # Its accuracy is measured only for heads.
        if not (by_default if s.cache_features is None else s.cache_features):
            return None
        obstacle = "the first layers must be frozen, and the dataset must have no transform"
        if self._trunk and FeatureCache.can_serve(examples):
            cache = FeatureCache(examples, self._encode)
            if capacity := min(int(s.cache_gb * 1e9) // cache.view_bytes, EPOCHS_PER_VIEW):
                log.info(
                    "Caching the frozen layers' outputs: %.0f MB a view, and a fresh view of each "
                    "image every %d epochs. --nocache_features draws one every time",
                    *(cache.view_bytes / 1e6, EPOCHS_PER_VIEW),
                )
                return cache, capacity
            obstacle = f"it needs --cache_gb={cache.view_bytes / 1e9 + 0.05:.1f} or more"
            log.info("Not caching the frozen layers' outputs: %s", obstacle)
        if s.cache_features:
            raise UsageError(f"--cache_features cannot apply: {obstacle}.")
        return None

    def _check_labels(self, labels: Any) -> None:
        """On the host. A dataset of ours was checked whole before the first step."""
        classes = self._job.start.classes
        if not self._job.classifies or classes is None or self._job.training.labels is not None:
            return
        if not isinstance(labels, Tensor) or labels.ndim != 1 or labels.dtype != torch.int64:
            raise DataError("Labels must be whole numbers, one an image. Or pass a loss.")
        for label in labels[(labels < 0) | (labels >= classes.count)][:1].tolist():
            raise DataError(f"The label {label} is outside the model's {classes.count} classes.")
