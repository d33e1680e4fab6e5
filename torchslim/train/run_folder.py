"""`train_dir`: slim's `model.ckpt-N` files, a lock, and a ledger of which ones this run wrote."""

import logging
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path, PureWindowsPath
from typing import Any

import filelock

from torchslim.errors import CheckpointError, TrainingError
from torchslim.io import side_file, state_file
from torchslim.io.files import PARTIAL_PATTERN, atomic_write, read_text, writing
from torchslim.io.locate import checkpoints_in
from torchslim.io.writing import delete_bundle, write_bundle
from torchslim.weights.card import Card
from torchslim.weights.source import Source, open_source

log = logging.getLogger(__name__)

_SERIES = "model.ckpt"
_LOCK_WAIT_SECS = 5  # For the helpers of a run that has just been killed.


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self._ledger_path = path / "run.torchslim.json"
        self._written: list[int] = []
        self.best: tuple[int, float] | None = None  # Its step and its accuracy.

    def prefix(self, step: int) -> Path:
        return self.path / f"{_SERIES}-{step}"

    def steps(self) -> list[int]:
        found = (state_file.split_step(prefix.name) for prefix in checkpoints_in(self.path))
        return [step for series, step in found if series == _SERIES and step >= 0]

    @contextmanager
    def claimed(self) -> Iterator[None]:
        """The system drops the lock when its process dies, so none is ever left behind."""
        lock = filelock.FileLock(self.path / ".torchslim.lock")
        with writing(self.path):
            self.path.mkdir(parents=True, exist_ok=True)
            try:
                lock.acquire(timeout=_LOCK_WAIT_SECS)
            except filelock.Timeout:
                raise TrainingError(
                    f"Another run is using {self.path}. Stop it, or pass another --train_dir."
                ) from None
        try:
            self.read_ledger()
            for partial in filter(Path.is_file, self.path.glob(PARTIAL_PATTERN)):
                partial.unlink()
            self._refuse_intruders()
            yield
        finally:
            lock.release()

    def _refuse_intruders(self) -> None:
        """A checkpoint that was put here by hand must be neither resumed nor written over."""
        stated = [PureWindowsPath(name).name for name in state_file.read_state(self.path)[-1:]]
        steps = self.steps()
        for latest in (step for step in steps if self.prefix(step).name in stated):
            for step in (step for step in steps if step > latest and step not in self._written):
                raise TrainingError(
                    f"{self.prefix(step)} is not part of the run there, which is at step {latest}. "
                    f"Move it away, or name it in {self.path / state_file.NAME}."
                )

    def newest_whole(self) -> Source | None:
        """The checkpoint to resume from. Every array is verified, so that none fails later."""
        faults, steps = [], self.steps()
        for stated in state_file.read_state(self.path)[
            -1:
        ]:  # Listed or not: its index may be gone.
            series, step = state_file.split_step(PureWindowsPath(stated).name)
            if series == _SERIES and steps and step > steps[-1]:
                steps.append(step)
            elif series == _SERIES and step in steps[:-1]:
                log.warning(
                    "%s names step %d, but a run resumes from its newest. To go back, move the "
                    "later checkpoints away",
                    self.path / state_file.NAME,
                    step,
                )
        for step in reversed(steps):
            try:
                source = open_source(self.prefix(step))
                self._require_side_file(step, steps)
                source.arrays.verify()
            except side_file.NewerFormat:
                raise
            except CheckpointError as fault:
                faults.append(fault)
                continue
            for skipped in faults:
                log.warning("%s\nFalling back to %s", skipped, self.prefix(step).name)
            return source
        if faults:
            raise faults[0]
        return None

    def _require_side_file(self, step: int, steps: list[int]) -> None:
        """It holds the run's position. One step back is better than a guess, but no further."""
        earlier = [other for other in steps if other < step][-1:]
        lost = step in self._written and not side_file.exists(self.prefix(step))
        if lost and any(side_file.exists(self.prefix(other)) for other in earlier):
            raise CheckpointError(f"{side_file.side_path(self.prefix(step))} is missing.")

    def save(self, step: int, arrays: Iterable[tuple[str, Any]], card: Card) -> None:
        self._written = sorted({*self._written, step})
        self._write_ledger()  # First, so that what a killed save leaves is cleared away later.
        write_bundle(self.prefix(step), arrays, card.to_json())
        self.announce(step)

    def announce(self, latest: int) -> None:
        names = [self.prefix(step).name for step in self.steps() if step <= latest]
        state_file.write_state(self.path, names)

    def record_accuracy(self, step: int, accuracy: float) -> None:
        if self.best is None or accuracy >= self.best[1]:
            self.best = step, accuracy
            self._write_ledger()

    def prune(self, latest: int, keep: int) -> None:
        """Deletes this run's checkpoints, other than the newest `keep` and the best."""
        whole = [step for step in self.steps() if step in self._written and step <= latest]
        kept = {*whole[-keep:], *(self.best or ())[:1]}
        if doomed := [step for step in self._written if step not in kept and step < latest]:
            for step in doomed:
                delete_bundle(self.prefix(step))
            self._written = [step for step in self._written if step not in doomed]
            self._write_ledger()
            self.announce(latest)

    def read_ledger(self) -> None:
        if not self._ledger_path.exists() or not self.steps():
            return
        try:
            text = read_text(self._ledger_path, CheckpointError)
            ledger = side_file.decode(text, self._ledger_path)
        except side_file.NewerFormat:
            raise
        except CheckpointError:
            log.warning("%s is damaged, so no earlier checkpoint is deleted", self._ledger_path)
            return
        self._written = ledger.get("written", [])
        if (best := ledger.get("best")) and best["step"] in self.steps():
            self.best = best["step"], best["accuracy"]

    def _write_ledger(self) -> None:
        best = self.best and {"step": self.best[0], "accuracy": self.best[1]}
        with atomic_write(self._ledger_path) as file:
            file.write(side_file.encode({"written": self._written, "best": best}).encode())
