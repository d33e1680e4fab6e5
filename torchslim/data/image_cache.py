"""Keeps decoded images in memory, so that later epochs do not decode them again."""

import threading

from torchslim.data.dataset import Sample

_JUDGED_AFTER = 200  # Images, whose mean size shows whether the whole dataset will fit.


class ImageCache:
    """Holds at most `budget` bytes, and gives up on a dataset that needs over twice as much."""

    def __init__(self, dataset_size: int, budget: int) -> None:
        self._dataset_size, self._budget = dataset_size, budget
        self._samples: dict[int, Sample] = {}
        self._used, self._lock = 0, threading.Lock()

    def get(self, index: int) -> Sample | None:
        return self._samples.get(index)

    def add(self, index: int, sample: Sample) -> None:
        """Keeps a decoded sample, if there is room."""
        with self._lock:
            if index not in self._samples and self._used + sample.pixels.nbytes <= self._budget:
                self._store(index, sample)

    def _store(self, index: int, sample: Sample) -> None:
        self._samples[index] = sample
        self._used += sample.pixels.nbytes
        needed = self._used / len(self._samples) * self._dataset_size
        if len(self._samples) == _JUDGED_AFTER and needed > 2 * self._budget:
            self._samples, self._budget = {}, 0
