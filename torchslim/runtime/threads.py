"""Threads for work that frees the interpreter's lock, such as decoding and resizing."""

import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import torch


class WorkerThreads:
    """A pool whose threads each run PyTorch on one core. With no threads, work runs inline."""

    def __init__(self, count: int, device: torch.device) -> None:
        self.count, self._pool = count, ThreadPoolExecutor(max(count, 1), "torchslim")
        if count:
            ready, usual = threading.Barrier(count), torch.get_num_threads()
            for start in [self._pool.submit(_set_up, device, ready) for _ in range(count)]:
                start.result()
            torch.set_num_threads(usual)  # Threads that start later take the last value set.

    def submit[Result](self, work: Callable[..., Result], *arguments: Any) -> Callable[[], Result]:
        """Starts `work(*arguments)`. Returns the function that waits for its result."""
        return (
            self._pool.submit(work, *arguments).result if self.count else partial(work, *arguments)
        )

    def close(self) -> None:
        self._pool.shutdown(cancel_futures=True)


def _set_up(device: torch.device, ready: threading.Barrier) -> None:
    ready.wait()  # So that each thread takes one of these calls.
    torch.get_num_threads()  # A thread's first call would undo the next line.
    torch.set_num_threads(1)
    if device.type == "cuda":
        torch.cuda.set_device(device)  # Or pinning memory would open a context on the first GPU.
