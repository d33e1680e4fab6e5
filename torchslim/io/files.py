"""Writes that are all or nothing, and reads that explain their failures."""

import os
import secrets
import shutil
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from torchslim import limits
from torchslim.errors import DataError, TorchslimError

PathLike = str | os.PathLike[str]
PARTIAL_PATTERN = ".torchslim-*.partial"
_ABANDONED_AFTER_SECS = 24 * 3600
_IMPOSTORS = {
    (b"version https://git-lfs",): "a Git LFS pointer, not {}. Run `git lfs pull`",
    (b"<!doctype", b"<html", b"<?xml"): "a web page, not {}. Download it again",
}


@contextmanager
def writing(target: Path) -> Iterator[None]:
    """Raises the system's errors as ours."""
    try:
        yield
    except (FileExistsError, NotADirectoryError) as error:
        raise TorchslimError(f"Cannot write {target}: a file is where a folder must go.") from error
    except OSError as error:
        raise TorchslimError(
            f"Cannot write {target}: {error.strerror or error}. "
            "Check the path, its permissions and the free space."
        ) from error


@contextmanager
def scratch(folder: Path) -> Iterator[Path]:
    """A hidden path in `folder` for a file or a folder, which is removed afterwards."""
    partial = folder / PARTIAL_PATTERN.replace("*", secrets.token_hex(6))
    folder.mkdir(parents=True, exist_ok=True)
    try:
        yield partial
    finally:
        _remove(partial)


def sweep(folder: Path) -> None:
    """Removes the scratch files that killed commands left. Recent ones may be in use."""
    with suppress(OSError):
        for partial in folder.glob(PARTIAL_PATTERN):
            if time.time() - partial.lstat().st_mtime > _ABANDONED_AFTER_SECS:
                _remove(partial)


def _remove(path: Path) -> None:
    if os.path.isdir(path):  # noqa: PTH112 (Path.is_dir raises without permission)
        shutil.rmtree(path)
    elif os.path.lexists(path):
        path.unlink()


@contextmanager
def staged(target: Path) -> Iterator[Path]:
    """A hidden path beside `target` for a file or folder, renamed to `target` on success."""
    with writing(target), scratch(target.parent) as partial:
        yield partial
        move_into_place(partial, target)


def move_into_place(source: Path, target: Path) -> None:
    """Syncs the folder too, so that a power cut cannot keep a later deletion and lose this."""
    source.replace(target)
    with suppress(OSError):  # Windows and some network drives cannot.
        folder = os.open(target.parent, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)


@contextmanager
def atomic_write(target: Path) -> Iterator[BinaryIO]:
    """A file that appears at `target` once it is whole and on the disk."""
    with staged(target) as partial, partial.open("wb") as file:
        yield file
        flush_to_disk(file)


def flush_to_disk(file: BinaryIO) -> None:
    file.flush()
    os.fsync(file.fileno())


def sync(path: Path) -> None:
    """Flushes to the disk a file that another library wrote."""
    with path.open("r+b") as file:
        flush_to_disk(file)


@contextmanager
def reading(path: PathLike, failure: type[TorchslimError]) -> Iterator[None]:
    """Raises the system's errors as `failure`."""
    try:
        yield
    except IsADirectoryError as error:
        raise failure(f"{path} is a folder, where a file must be. Copy the file there.") from error
    except OSError as error:
        raise failure(
            f"Cannot read {error.filename or path}: {error.strerror or error}. "
            "Check the path and its permissions."
        ) from error


@contextmanager
def opened(path: Path, failure: type[TorchslimError]) -> Iterator[BinaryIO]:
    with reading(path, failure), path.open("rb") as file:
        yield file


def visible(folder: Path) -> list[Path]:
    """A folder's entries in the same order on every file system, without hidden ones."""
    with reading(folder, DataError):
        names = sorted(os.listdir(folder))  # noqa: PTH208 (sorting strings is much faster)
    return [folder / name for name in names if not name.startswith((".", "__MACOSX"))]


def read_whole(path: Path, failure: type[TorchslimError], most: int = limits.RECORD_BYTES) -> bytes:
    with opened(path, failure) as file:
        if os.fstat(file.fileno()).st_size > most:
            raise failure(f"{path} is over the limit of {most:,} bytes. Is it the right file?")
        return file.read()


def read_text(path: Path, failure: type[TorchslimError]) -> str:
    data = read_whole(path, failure)
    if impostor(data):
        raise failure(not_a("the text that belongs there", path))
    try:
        return data.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise failure(f"{path} is not UTF-8 text. Save it again as UTF-8.") from error


def impostor(data: bytes) -> str | None:
    """What failed downloads leave in a file's place, with a gap for the file that was meant."""
    head = data[:64].lstrip().lower()
    return next((words for starts, words in _IMPOSTORS.items() if head.startswith(starts)), None)


def not_a(kind: str, path: Path) -> str:
    """Says that `path` is not a file of this kind, naming the usual impostors."""
    with path.open("rb") as file:
        head = file.read(64)
    if not head:
        return f"{path} is empty. Copy or download it again."
    usual = "not {}, or is damaged or cut short. Copy or download it again"
    return f"{path} is {(impostor(head) or usual).format(kind)}."
