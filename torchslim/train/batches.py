"""Batches whose order and augmentation are a function of the seed and the position alone."""

import itertools
import random
import signal
from collections.abc import Generator, Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.utils import _pytree as pytree
from torch.utils.data import DataLoader, default_collate

from torchslim.data import ImageDataset, Preprocessing, quick
from torchslim.errors import DataError, TorchslimError
from torchslim.fast.memory import prime_allocator
from torchslim.train.devices import core_count
from torchslim.train.ranks import Ranks
from torchslim.train.stopping import STOP_SIGNALS

ORDER, AUGMENTATION, DROPOUT = range(3)  # Independent streams of one seed.

Draw = tuple[int, int]  # An item's index, and the position in the run that seeds its augmentation.
Batch = tuple[Any, Any]


def seed_for(seed: int, stream: int, position: int) -> int:
    return int(np.random.SeedSequence([seed, stream, position]).generate_state(1)[0])


@dataclass
class Examples:
    """Any map-style dataset, as the model wants it."""

    dataset: Any
    preprocessing: Preprocessing | None
    outputs: np.ndarray | None = None  # The model's output for each label, where that is known.
    labels_offset: int = 0  # Where it is not.
    seed: int = 0
    may_hurry: bool = False  # Whether the fast form of the preprocessing may stand in.

    def __len__(self) -> int:
        return len(self.dataset)

    @cached_property
    def labels(self) -> np.ndarray | None:
        known = isinstance(self.dataset, ImageDataset) and self.outputs is not None
        return self.outputs[self.dataset.labels] if known else None  # type: ignore[index]

    def example(self, index: int, position: int) -> tuple[Any, Any]:
        dataset, seed = self.dataset, seed_for(self.seed, AUGMENTATION, position)
        is_ours, rng = isinstance(dataset, ImageDataset), np.random.default_rng(seed)
        transform: Any = (is_ours and dataset.transform) or self.preprocessing
        if not (is_ours and isinstance(transform, Preprocessing)):  # It may use any generator.
            random.seed(seed)
            np.random.seed(seed)
            torch.default_generator.manual_seed(seed)
        if not is_ours:
            image, target = dataset[index]
            if isinstance(image, Image.Image) and transform:
                image = transform(image)
        elif self.may_hurry and dataset.is_photographic and quick.covers(transform):
            image = dataset.using(index, lambda sample: quick.crop(transform, sample, rng))
        else:
            image = dataset.using(index, lambda sample: dataset.transformed(sample, transform, rng))
        target = int(dataset.labels[index]) if is_ours else target
        if self.outputs is not None:
            return image, int(self.outputs[int(target)])
        return image, target - self.labels_offset if self.labels_offset else target

    def load(self, draws: list[Draw]) -> Batch:
        examples = [self.example(index, position) for index, position in draws]
        if isinstance(examples[0][0], Image.Image):
            raise DataError("The images need a transform. Set one, or preprocessing_name.")
        images, targets = default_collate(examples)
        return images, targets

    def __getitem__(self, draws: list[Draw]) -> Batch | TorchslimError:
        """An error is returned, since a worker that raises would bury it in a traceback."""
        try:
            return self.load(draws)
        except TorchslimError as error:
            return error


def epoch_order(size: int, seed: int, epoch: int) -> np.ndarray:
    return np.random.default_rng([seed, ORDER, epoch]).permutation(size)


def shuffled_draws(
    size: int, seed: int, start: int, batch: int, ranks: Ranks
) -> Iterator[list[Draw]]:
    """Endless. Epochs are laid end to end, each in a new order, and ranks take batches in turn."""
    epoch, order = -1, np.zeros(0, int)
    for first in itertools.count(start + ranks.rank * batch, ranks.count * batch):
        draws = []
        for position in range(first, first + batch):
            if position // size != epoch:
                epoch = position // size
                order = epoch_order(size, seed, epoch)
            draws.append((int(order[position % size]), position))
        yield draws


def ordered_draws(indices: range, batch: int) -> Iterator[list[Draw]]:
    for start in range(0, len(indices), batch):
        yield [(index, index) for index in indices[start : start + batch]]


def batches(
    examples: Examples, draws: Iterable[list[Draw]], workers: int | None, ranks: Ranks
) -> Generator[Batch, None, None]:
    """Still on the host, and pinned if they are bound for a GPU. Close it to end its workers."""
    on_gpu, cores = ranks.device.type == "cuda", core_count() // ranks.local_count
    if workers is None:  # On a CPU the net needs the cores more.
        workers = min(max(cores - 1, 1), 12) if on_gpu else min(cores // 4, 4)
    loader: DataLoader = DataLoader(
        examples,  # type: ignore[arg-type]
        batch_size=None,
        sampler=draws,
        num_workers=min(workers, core_count()),
        pin_memory=on_gpu,
        worker_init_fn=_start_worker,
        generator=torch.Generator(),
    )
    loading: Any = iter(loader)
    try:
        for batch in loading:
            if isinstance(batch, TorchslimError):
                raise batch
            yield batch
    finally:
        # A traceback can keep the iterator alive until exit, which would then wait for ever on
        # workers that ignore SIGTERM.
        if loader.num_workers:
            loading._shutdown_workers()


def _start_worker(_: int) -> None:
    prime_allocator()
    # Terminals and schedulers signal the whole process group, and the step must still finish.
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)


def to_device(value: Any, device: torch.device, layout: torch.memory_format) -> Any:
    """Also finishes the preprocessing that was left for the device."""
    if isinstance(value, quick.Crop):
        return quick.finish(quick.Crop(*(t.to(device, non_blocking=True) for t in value)), layout)

    def move(tensor: Tensor) -> Tensor:
        wanted = layout if tensor.ndim == 4 else torch.preserve_format
        return tensor.to(device, non_blocking=True, memory_format=wanted)

    return pytree.tree_map_only(Tensor, move, value)
