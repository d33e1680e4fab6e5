"""Replaces a folder's records so that a build is either not there at all, or there whole.

Renaming the staged files' folder to `PENDING` commits them. Moving them out of it can be done
again, so whoever next opens the dataset finishes what a killed build began.
"""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from torchslim.io.files import move_into_place, scratch, staged, sweep, writing

PENDING = ".torchslim-pending"
_REMOVED = ".removed"  # Holds an empty file for each old one that no new one replaces.


@contextmanager
def committing(folder: Path, outdated: Iterable[Path]) -> Iterator[Path]:
    """A folder to write into. On success its files are in `folder`, and `outdated` is gone."""
    sweep(folder if folder.exists() else folder.parent)
    if not folder.exists():
        with staged(folder) as stage:
            stage.mkdir()
            yield stage
        return
    with writing(folder), scratch(folder) as stage:
        (stage / _REMOVED).mkdir(parents=True)
        yield stage
        for old in (old for old in outdated if not (stage / old.name).exists()):
            (stage / _REMOVED / old.name).touch()
        move_into_place(stage, folder / PENDING)
    finish_pending(folder)


def finish_pending(folder: Path) -> None:
    pending = folder / PENDING
    if not pending.is_dir() or pending.is_symlink() or (pending / _REMOVED).is_symlink():
        return
    with writing(folder):
        for mark in pending.glob(f"{_REMOVED}/*"):
            (folder / mark.name).unlink(missing_ok=True)
            mark.unlink(missing_ok=True)
        for file in sorted(pending.glob("[!.]*")):
            with suppress(FileNotFoundError):  # Another process is finishing it too.
                file.replace(folder / file.name)
        for each in pending / _REMOVED, pending:
            with suppress(FileNotFoundError):
                each.rmdir()
