"""Turns lists of draws into batches on the device.

Our own datasets are read and decoded by threads. A user's dataset or transform may use any global
random generator, so it goes through `torch_loader.py`.
"""

import weakref
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass
from itertools import chain, islice
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchslim.data.adapter import AdaptedDataset
from torchslim.data.dataset import ImageDataset, Sample
from torchslim.data.image_cache import ImageCache
from torchslim.data.sampling import AUGMENTATION, Draw
from torchslim.data.torch_loader import TorchReader
from torchslim.data.transforms import batched
from torchslim.data.transforms.preprocessing import Preprocessing, Transform
from torchslim.nets.chunking import prime_allocator
from torchslim.runtime.devices import to_device
from torchslim.runtime.distributed import DistContext
from torchslim.runtime.resources import core_count
from torchslim.runtime.threads import WorkerThreads

Batch = tuple[Any, Any]  # Inputs and targets.

_MOST_THREADS = 12  # More would only wait for the interpreter's lock.
_GROUP = 8  # Images that one thread takes at a time.
_REPAYS_KERNEL = 1000  # Images in a dataset, for the time that loading the resizing kernel takes.
_LARGE_IMAGE = 1 << 20  # Bytes. Holding several such would make the heap grow and shrink.


@dataclass(frozen=True, kw_only=True)
class LoaderOptions:
    """How a loader works. Only `seed` and `reduced_decoding` change the values in a batch."""

    context: DistContext
    layout: torch.memory_format = torch.channels_last
    workers: int | None = None
    seed: int = 0
    reduced_decoding: bool = False  # Whether training may decode large JPEGs at a smaller scale.
    cache_bytes: int = 0  # For decoded images.


class Loader:
    """Loads batches from any dataset. Close it to end its threads.

    `encode_targets` turns a batch's stored targets into those that the task takes, on the host.
    """

    def __init__(
        self,
        dataset: AdaptedDataset,
        preprocessing: Transform | None,
        options: LoaderOptions,
        encode_targets: Callable[[Any], Any] = lambda targets: targets,
    ) -> None:
        self.dataset, self.options, self.encode_targets = dataset, options, encode_targets
        ours = dataset.images
        transform = (ours and ours.transform) or preprocessing
        self._reader: _ImageReader | TorchReader
        if ours and isinstance(transform, Preprocessing):
            self._reader = _ImageReader(ours, transform, options)
        else:
            self._reader = TorchReader(
                dataset, transform, options.seed, options.workers, options.context
            )

    def batches(self, draws: Iterable[list[Draw]]) -> Generator[Batch, None, None]:
        """Yields a batch for each list of draws, and works ahead on the next."""
        with closing(self._reader.batches(draws)) as stream:
            yield from map(self._finish, stream)

    def load(self, draws: list[Draw]) -> Batch:
        """Loads one batch."""
        return self._finish(self._reader.load(draws))

    def close(self) -> None:
        self._reader.close()

    def _finish(self, batch: Batch) -> Batch:
        inputs, targets = batch
        device, layout = self.options.context.device, self.options.layout
        return to_device((inputs, self.encode_targets(targets)), device, layout)


class _ImageReader:
    """Reads one of our datasets in threads, each of which takes a part of a batch."""

    def __init__(self, dataset: ImageDataset, how: Preprocessing, options: LoaderOptions) -> None:
        self._dataset, self._how, self._options = dataset, how, options
        self._device, self._batched = options.context.device, batched.supports(how)
        cores = min(core_count(options.context.local_world_size), _MOST_THREADS)
        self._threads = WorkerThreads(
            cores if options.workers is None else options.workers, self._device
        )
        self._cache = ImageCache(len(dataset), options.cache_bytes)
        self._spare_buffers: list[np.ndarray] = []
        self._least_side = None
        if options.reduced_decoding and how.training and self._batched:
            # Enough for all of vgg's crops, and for inception's down to a quarter of the area.
            self._least_side = 2 * max(how.cover(None) if how.name == "vgg" else how.sides)
        prime_allocator()

    def batches(self, draws: Iterable[list[Draw]]) -> Generator[Batch, None, None]:
        started = map(self._start, draws)
        ahead = deque(islice(started, 2))
        while ahead:
            finish = ahead.popleft()
            ahead.extend(islice(started, 1))
            yield finish()

    def load(self, draws: list[Draw]) -> Batch:
        return self._start(draws)()

    def close(self) -> None:
        self._threads.close()

    def _start(self, draws: list[Draw]) -> Callable[[], Batch]:
        """Hands a batch to the threads. Returns the function that waits for it."""
        how, step = self._how, max(-(-len(draws) // max(self._threads.count, 1)), _GROUP)
        parts = [slice(start, start + step) for start in range(0, len(draws), step)]
        labels = torch.from_numpy(self._dataset.labels[[index for index, _ in draws]]).long()
        on_device = self._batched and renders_on(self._device)
        tasks: list[Callable[[], Any]]
        if on_device:
            tasks = [self._threads.submit(self._pack, draws[part]) for part in parts]
        else:
            buffer = self._new_buffer(len(draws))
            tasks = [self._threads.submit(self._render, draws[n], buffer[n]) for n in parts]

        def finish() -> Batch:
            results = [task() for task in tasks]
            if on_device:
                batch = batched.render_on_device(results, how.name, how.sides, self._device)
                return batch.permute(0, 3, 1, 2), labels
            return buffer.permute(0, 3, 1, 2), labels

        return finish

    def _pack(self, draws: list[Draw]) -> batched.Packed:
        views = self._views(draws)
        return batched.pack(views, self._how.name, self._how.sides, self._device.type == "cuda")

    def _render(self, draws: list[Draw], out: Tensor) -> None:
        if self._batched:
            for view, row in zip(self._views(draws), out, strict=True):
                batched.render(view, self._how.name, row, len(self._dataset) >= _REPAYS_KERNEL)
            return
        for (sample, position), row in zip(
            chain.from_iterable(self._decoded(draws)), out, strict=True
        ):
            row.copy_(self._how(sample.pixels, sample.boxes, self._rng(position)).permute(1, 2, 0))

    def _views(self, draws: list[Draw]) -> Iterator[batched.View]:
        for group in self._decoded(draws):
            yield from [
                batched.draw_view(self._how, sample.pixels, sample.boxes, self._rng(position))
                for sample, position in group
            ]

    def _decoded(self, draws: list[Draw]) -> Iterator[list[tuple[Sample, int]]]:
        """Yields decoded samples with their positions, a few at a time.

        Each stage of the work takes a whole group, while its code is in the processor's cache.
        """
        for start in range(0, len(draws), _GROUP):
            part, group = draws[start : start + _GROUP], []
            stored = deque(self._cache.get(n) or self._dataset.read(n) for n, _ in part)
            for index, position in part:
                sample = self._dataset.decode(
                    index, stored.popleft(), self._least_side, self._how.as_tensorflow
                )
                self._how.check_channels(sample.pixels)
                self._cache.add(index, sample)
                group.append((sample, position))
                if not stored or sample.pixels.nbytes > _LARGE_IMAGE:
                    yield group
                    group = []

    def _rng(self, position: int) -> np.random.Generator | None:
        if not self._how.training:
            return None
        return np.random.default_rng([self._options.seed, AUGMENTATION, position])

    def _new_buffer(self, count: int) -> Tensor:
        """Room for a batch, channels last. Fresh memory would fault in each page again."""
        shape = count, *self._how.sides, self._how.channels
        if self._device.type == "cuda":
            return torch.empty(shape, dtype=torch.float32, pin_memory=True)
        spare = self._spare_buffers.pop() if self._spare_buffers else None
        memory = (
            spare if spare is not None and spare.shape == shape else np.empty(shape, np.float32)
        )
        lent = memory.view()
        weakref.finalize(lent, self._spare_buffers.append, memory)  # Once no tensor uses it.
        return torch.from_numpy(lent)


def renders_on(device: torch.device) -> bool:
    """Whether this device crops and colours its own batches."""
    return device.type == "cuda"
