"""The order of samples and their random numbers, as functions of the seed and the position.

A position counts the samples that a run has seen, so resuming needs nothing else.
"""

import itertools
from collections.abc import Iterator, Sequence

import numpy as np

from torchslim.runtime.distributed import DistContext

ORDER, AUGMENTATION, DROPOUT = range(3)  # Independent streams of one seed.

Draw = tuple[int, int]  # An item's index, and the position in the run that seeds its augmentation.


def seed_for(seed: int, stream: int, position: int) -> int:
    """A seed for a global generator."""
    return int(np.random.SeedSequence([seed, stream, position]).generate_state(1)[0])


def epoch_order(size: int, seed: int, epoch: int) -> np.ndarray:
    return np.random.default_rng([seed, ORDER, epoch]).permutation(size)


def shuffled_draws(
    size: int, seed: int, start: int, batch_size: int, context: DistContext
) -> Iterator[list[Draw]]:
    """Yields this rank's batches for ever. Epochs lie end to end, and ranks take turns."""
    epoch, order = -1, np.zeros(0, int)
    first_batch, stride = start + context.rank * batch_size, context.world_size * batch_size
    for first in itertools.count(first_batch, stride):
        draws = []
        for position in range(first, first + batch_size):
            if position // size != epoch:
                epoch = position // size
                order = epoch_order(size, seed, epoch)
            draws.append((int(order[position % size]), position))
        yield draws


def ordered_draws(indices: Sequence[int], batch_size: int) -> Iterator[list[Draw]]:
    """Yields each index once, in order."""
    for start in range(0, len(indices), batch_size):
        yield [(index, index) for index in indices[start : start + batch_size]]
