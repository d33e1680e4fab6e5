"""Follows a run's folder, for evaluation beside training."""

import logging
import time
from collections.abc import Iterator
from pathlib import Path

from torchslim.io.locate import run_prefix, run_steps

log = logging.getLogger(__name__)


def new_checkpoints(path: Path, timeout: float | None, poll_secs: float = 1) -> Iterator[Path]:
    """Yields each newest checkpoint, and ends after `timeout` seconds without one."""
    seen, since = None, time.monotonic()
    log.info("Watching %s; Ctrl-C stops", path)
    while True:
        if (steps := run_steps(path)) and steps[-1] != seen:
            seen = steps[-1]
            yield run_prefix(path, seen)
            since = time.monotonic()
        elif timeout is not None and time.monotonic() - since >= timeout:
            return
        else:
            time.sleep(poll_secs)
