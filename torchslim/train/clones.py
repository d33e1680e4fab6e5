"""Runs a job in one process, under `torchrun`, or in `num_clones` processes of its own."""

import os
import pickle
import random
import signal
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import torch
import torch.multiprocessing as mp
from tqdm import tqdm

from torchslim.errors import TorchslimError, TrainingError, UsageError
from torchslim.notices import showing_notices
from torchslim.train.devices import choose_device, core_count
from torchslim.train.ranks import Ranks, is_launched, joined
from torchslim.train.settings import DeviceSettings
from torchslim.train.stopping import Stopped, handling_stop_signals

Result = TypeVar("Result")


def run_on_clones(job: Callable[[Ranks], Result], settings: DeviceSettings) -> Result:
    """Returns the chief's result. Clones get copies of whatever `job` holds."""
    if settings.num_clones == 1 or is_launched():
        return _run(job, settings.clone_on_cpu)
    choose_device(settings.clone_on_cpu, settings.num_clones - 1)
    with tempfile.TemporaryDirectory(prefix="torchslim-") as name:
        folder = Path(name)
        try:
            (folder / "job").write_bytes(pickle.dumps(job))
        except (pickle.PicklingError, AttributeError, TypeError) as error:
            raise UsageError(
                f"num_clones sends the model, data and loss to new processes, and one of them "
                f"does not pickle ({error}). Define it at a module's top level, or use torchrun."
            ) from error
        _supervise(folder, settings)
        return pickle.loads((folder / "result").read_bytes())


def _run(job: Callable[[Ranks], Result], on_cpu: bool, rendezvous: str = "env://") -> Result:
    with (
        joined(on_cpu, rendezvous) as ranks,
        showing_notices(ranks.is_chief),
        _keeping_random_state(ranks.device),
    ):
        return job(ranks)


@contextmanager
def _keeping_random_state(device: torch.device) -> Iterator[None]:
    python_state, numpy_state = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng([device] if device.type == "cuda" else []):
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)


def _supervise(folder: Path, settings: DeviceSettings) -> None:
    clones: Any = mp.start_processes(_clone, (folder, settings), settings.num_clones, join=False)
    signals = []

    def pass_on(number: int) -> None:
        signals.append(number)
        for process in clones.processes:
            process.terminate()  # Each saves and exits.

    try:
        with handling_stop_signals(pass_on):
            while not clones.join():
                pass
    except (mp.ProcessExitedException, mp.ProcessRaisedException) as failure:
        if not signals and not any(folder.glob("error-*")):
            raise TrainingError(f"Clone {failure.error_index} died: {failure}".strip()) from None
    finally:
        for process in clones.processes:
            process.kill()
    errors = [pickle.loads(path.read_bytes()) for path in sorted(folder.glob("error-*"))]
    for error in errors:
        if not isinstance(error, Stopped):
            raise error
    if errors or not (folder / "result").exists():
        raise Stopped(signals[0] if signals else signal.SIGTERM)


def _clone(rank: int, folder: Path, settings: DeviceSettings) -> None:
    count = str(settings.num_clones)
    os.environ.update(
        RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=count, LOCAL_WORLD_SIZE=count
    )
    torch.set_num_threads(max(core_count() // settings.num_clones, 1))
    tqdm.set_lock(threading.RLock())  # Its own is a semaphore, which a killed clone would leak.
    try:
        job = pickle.loads((folder / "job").read_bytes())
        result = _run(job, settings.clone_on_cpu, f"file://{folder.as_posix()}/rendezvous")
    except (TorchslimError, Stopped) as error:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)  # So that the report is written whole.
        (folder / f"error-{rank}").write_bytes(pickle.dumps(error))
        sys.exit(0 if isinstance(error, Stopped) else 1)
    if rank == 0:
        (folder / "result").write_bytes(pickle.dumps(result))
