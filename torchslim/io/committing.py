"""Replaces a folder's records so that a build is either not there at all, or there whole.

Renaming the staged files' folder to `PENDING` commits them. Moving them out of it can be done
again, so the next build finishes what a killed one began. Until then, readers look through it.
"""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from torchslim.io.files import move_into_place, scratch, staged, sweep, visible, writing

PENDING = ".torchslim-pending"
_REMOVED = ".removed"  # Holds an empty file for each old one that no new one replaces.


@contextmanager
def committing(folder: Path, outdated: Iterable[Path]) -> Iterator[Path]:
    """Gives a folder to write into. On success its files are in `folder`, without `outdated`."""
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


def committed_entries(folder: Path) -> list[Path]:
    """A folder's visible entries as they will be once a pending build is in place."""
    entries, pending = {entry.name: entry for entry in visible(folder)}, folder / PENDING
    if _is_pending(pending):
        for mark in pending.glob(f"{_REMOVED}/*"):
            entries.pop(mark.name, None)
        entries |= {file.name: file for file in visible(pending)}
    return [entries[name] for name in sorted(entries)]


def home_of(file: Path) -> Path:
    """The folder that one of those entries belongs to."""
    return file.parent.parent if file.parent.name == PENDING else file.parent


def _is_pending(pending: Path) -> bool:
    return pending.is_dir() and not pending.is_symlink() and not (pending / _REMOVED).is_symlink()


def finish_pending(folder: Path) -> None:
    pending = folder / PENDING
    if not _is_pending(pending):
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
