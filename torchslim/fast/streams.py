"""Shares a batch out among threads that each run all the layers on one core.

Threads that share each operator wait for one another after every one, and stand idle while Python
calls the next. That costs about a tenth of the time.
"""

import functools
import os
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from torchslim.nets.chunking import joined
from torchslim.runtime.threads import WorkerThreads

_FEWEST_IMAGES = 4  # For each thread. With fewer, reading the kernels takes too much of its time.
_MOST_THREADS = 16  # More would wait for the interpreter's lock.


def in_streams(run: Callable[[Tensor], Any], images: Tensor) -> Any:
    """What `run(images)` gives without gradients, where no image affects another."""
    count = torch.get_num_threads()
    if not 1 < count <= min(len(images) // _FEWEST_IMAGES, _MOST_THREADS):
        return run(images)
    dtype, is_casting = torch.get_autocast_dtype("cpu"), torch.is_autocast_enabled("cpu")

    def run_part(part: Tensor) -> Any:
        with torch.no_grad(), torch.autocast("cpu", dtype, is_casting):  # Each thread has its own.
            return run(part)

    threads = _threads(count, os.getpid())
    parts = [threads.submit(run_part, part) for part in images.tensor_split(count)]
    return joined([result() for result in parts])


@functools.cache
def _threads(count: int, process: int) -> WorkerThreads:
    """A forked process needs threads of its own."""
    return WorkerThreads(count, torch.device("cpu"))
