"""Follows a run's folder, for evaluation beside training."""

import logging
import time
from collections.abc import Iterator
from pathlib import Path

from torchslim.train.run_folder import RunFolder

log = logging.getLogger(__name__)


def new_checkpoints(path: Path, timeout: float | None, poll_secs: float = 1) -> Iterator[Path]:
    """The newest checkpoint whenever it changes. Ends after `timeout` seconds without one."""
    folder, seen, since = RunFolder(path), None, time.monotonic()
    log.info("Watching %s; Ctrl-C stops", path)
    while True:
        if (steps := folder.steps()) and steps[-1] != seen:
            seen = steps[-1]
            yield folder.prefix(seen)
            since = time.monotonic()
        elif timeout is not None and time.monotonic() - since >= timeout:
            return
        else:
            time.sleep(poll_secs)
