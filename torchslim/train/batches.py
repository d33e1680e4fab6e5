"""Batches whose order and augmentation are a function of the seed and the position alone."""

import itertools
import random
import signal
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.utils.data import DataLoader, default_collate

from torchslim.data import ImageDataset, Preprocessing
from torchslim.errors import DataError, TorchslimError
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
    outputs: np.ndarray | None = None  # For an ImageDataset, the model's output for each label.
    labels_offset: int = 0  # For any other.
    seed: int = 0

    def __len__(self) -> int:
        return len(self.dataset)

    @property
    def labels(self) -> np.ndarray | None:
        return None if self.outputs is None else self.outputs[self.dataset.labels]

    def example(self, index: int, position: int) -> tuple[Any, Any]:
        dataset, seed = self.dataset, seed_for(self.seed, AUGMENTATION, position)
        is_ours = isinstance(dataset, ImageDataset)
        transform = (is_ours and dataset.transform) or self.preprocessing
        if not (is_ours and isinstance(transform, Preprocessing)):  # It may use any generator.
            random.seed(seed)
            np.random.seed(seed)
            torch.default_generator.manual_seed(seed)
        if is_ours:
            image = dataset.transformed(
                dataset.sample(index), transform, np.random.default_rng(seed)
            )
            label = dataset.labels[index]
            return image, int(label if self.outputs is None else self.outputs[label])
        image, target = dataset[index]
        if isinstance(image, Image.Image) and self.preprocessing:
            image = self.preprocessing(image)
        return image, target - self.labels_offset if self.labels_offset else target

    def __getitem__(self, draws: list[Draw]) -> Batch | TorchslimError:
        """An error is returned, since a worker that raises would bury it in a traceback."""
        try:
            examples = [self.example(index, position) for index, position in draws]
            if isinstance(examples[0][0], Image.Image):
                raise DataError("The images need a transform. Set one, or preprocessing_name.")
            images, targets = default_collate(examples)
        except TorchslimError as error:
            return error
        return images, targets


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
                order = np.random.default_rng([seed, ORDER, epoch]).permutation(size)
            draws.append((int(order[position % size]), position))
        yield draws


def batches(
    examples: Examples, draws: Iterable[list[Draw]], workers: int | None, ranks: Ranks
) -> Iterator[Batch]:
    """Still on the host, and pinned if they are bound for a GPU."""
    on_gpu, cores = ranks.device.type == "cuda", core_count() // ranks.local_count
    if workers is None:  # On a CPU the net needs the cores more.
        workers = min(max(cores - 1, 1), 12) if on_gpu else min(cores // 4, 4)
    loader: DataLoader = DataLoader(
        examples,  # type: ignore[arg-type]
        batch_size=None,
        sampler=draws,
        num_workers=min(workers, core_count()),
        pin_memory=on_gpu,
        worker_init_fn=_leave_signals_to_the_trainer,
        generator=torch.Generator(),
    )
    for batch in loader:
        if isinstance(batch, TorchslimError):
            raise batch
        yield batch


def _leave_signals_to_the_trainer(_: int) -> None:
    """Terminals and schedulers signal the whole process group, and the step must still finish."""
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)


def to_device(value: Any, device: torch.device, layout: torch.memory_format) -> Any:
    def move(tensor: Tensor) -> Tensor:
        wanted = layout if tensor.ndim == 4 else torch.preserve_format
        return tensor.to(device, non_blocking=True, memory_format=wanted)

    return torch.utils._pytree.tree_map_only(Tensor, move, value)
