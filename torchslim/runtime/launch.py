"""Runs a job in this process, or in `num_clones` processes of its own on each machine."""

import multiprocessing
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
from typing import Any

import numpy as np
import torch
import torch.multiprocessing as mp
from tqdm import tqdm

from torchslim.errors import TorchslimError, TrainingError, UsageError
from torchslim.io.cloud.addresses import show_addresses_in_notices
from torchslim.notices import showing_notices
from torchslim.runtime.devices import choose_device
from torchslim.runtime.distributed import DistContext, is_launched, joined
from torchslim.runtime.resources import limiting_threads
from torchslim.runtime.stopping import Stopped, handling_stop_signals
from torchslim.settings.common import DeviceSettings


def launch[Result](job: Callable[[DistContext], Result], settings: DeviceSettings) -> Result:
    """Runs `job` on each rank, and returns the result of this machine's first.

    Clones get copies of whatever `job` holds.
    """
    if getattr(multiprocessing.current_process(), "_inheriting", False):
        raise UsageError(
            "A new process ran this script again as it started. Put the call to torchslim under "
            '`if __name__ == "__main__":`.'
        )
    started = int(os.environ.get("LOCAL_WORLD_SIZE", 1)) if is_launched() else 1
    if settings.num_clones in (1, started):
        return _run(job, settings)
    if started > 1:
        raise UsageError(
            f"The launcher started {started} processes on this machine, and --num_clones is "
            f"{settings.num_clones}. Leave out --num_clones."
        )
    choose_device(settings.clone_on_cpu, settings.num_clones - 1, settings.device)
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


def _run[Result](
    job: Callable[[DistContext], Result], settings: DeviceSettings, rendezvous: str = "env://"
) -> Result:
    with (
        joined(settings, rendezvous) as context,
        showing_notices(context.is_chief),
        limiting_threads(context.local_world_size),
        _keeping_random_state(context.device),
    ):
        show_addresses_in_notices()
        return job(context)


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
    """Starts the clones, passes stop signals on to them, and raises the first one's error."""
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
    if failures := [error for error in errors if not isinstance(error, Stopped)]:
        raise failures[0]
    if errors or not (folder / "result").exists():
        raise Stopped(signals[0] if signals else signal.SIGTERM)


def _clone(local_rank: int, folder: Path, settings: DeviceSettings) -> None:
    """The body of one clone. `RANK` and `WORLD_SIZE`, if they are set, count machines."""
    machine, machines, rendezvous = 0, 1, f"file://{folder.as_posix()}/rendezvous"
    if is_launched() and int(os.environ["WORLD_SIZE"]) > 1:
        machine, machines = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
        rendezvous = "env://"
    os.environ.update(
        RANK=str(machine * settings.num_clones + local_rank),
        WORLD_SIZE=str(machines * settings.num_clones),
        LOCAL_RANK=str(local_rank),
        LOCAL_WORLD_SIZE=str(settings.num_clones),
    )
    tqdm.set_lock(threading.RLock())  # Its own is a semaphore, which a killed clone would leak.
    try:
        job = pickle.loads((folder / "job").read_bytes())
        result = _run(job, settings, rendezvous)
    except (TorchslimError, Stopped) as error:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)  # So that the report is written whole.
        (folder / f"error-{local_rank}").write_bytes(pickle.dumps(error))
        sys.exit(0 if isinstance(error, Stopped) else 1)
    if local_rank == 0:
        (folder / "result").write_bytes(pickle.dumps(result))
