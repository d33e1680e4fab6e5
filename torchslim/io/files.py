"""Writes that are all or nothing, and reads that explain their failures."""

import functools
import os
import platform
import re
import secrets
import shutil
import time
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from torchslim import limits
from torchslim.errors import DataError, TorchslimError, UsageError
from torchslim.io.cloud import mirror
from torchslim.io.cloud.addresses import (
    SHARED,
    address_of,
    is_address,
    mirror_of,
    place_of,
    with_addresses,
)
from torchslim.io.file_kinds import other_kind, other_kind_of

PathLike = str | os.PathLike[str]
PARTIAL_PATTERN = ".torchslim-*.partial"
_ABANDONED_AFTER_SECS = 24 * 3600
_PID_NAMESPACE = Path("/proc/self/ns/pid")


def local_path(given: PathLike) -> Path:
    """Makes a path out of what a user gave.

    An address such as `gs://bucket/a` gives its place in the shared mirror, which `opened` reads.
    """
    if not is_address(given):
        return Path(given).expanduser()
    if mirror_of(path := place_of(given)):
        mirror.refresh(path)
    return path


@contextmanager
def writing(target: Path) -> Iterator[None]:
    """Raises the system's errors as ours."""
    if (root := mirror_of(target)) and root.name == SHARED:  # Nothing there is ever uploaded.
        raise UsageError(f"Cannot write {address_of(target)}: this output needs a local path.")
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
    partial = folder / PARTIAL_PATTERN.replace(
        "*", f"{_machine()}-{os.getpid()}-{secrets.token_hex(4)}"
    )
    folder.mkdir(parents=True, exist_ok=True)
    try:
        yield partial
    finally:
        _remove(partial)


def sweep(folder: Path) -> None:
    """Removes the scratch files that killed commands left, and none that may be in use."""
    with suppress(OSError):
        for partial in folder.glob(PARTIAL_PATTERN):
            if _is_abandoned(partial):
                _remove(partial)


def _is_abandoned(partial: Path) -> bool:
    """Asks whether its writer still runs. Another machine's can only be judged by its age."""
    owner = re.fullmatch(rf"\.torchslim-{_machine()}-(\d{{1,9}})-\w+\.partial", partial.name)
    if not owner or os.name != "posix":
        return time.time() - partial.lstat().st_mtime > _ABANDONED_AFTER_SECS
    try:
        os.kill(int(owner[1]), 0)  # Sends nothing.
    except OSError as error:
        return isinstance(error, ProcessLookupError)
    return False


@functools.cache
def _machine() -> str:
    """Tells apart the hosts and containers within which process numbers mean the same."""
    namespace = _PID_NAMESPACE.stat().st_ino if _PID_NAMESPACE.exists() else 0
    return f"{zlib.crc32(f'{platform.node()} {namespace}'.encode()):08x}"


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
    except TorchslimError as error:
        error.args = (with_addresses(str(error)),)
        raise
    except IsADirectoryError as error:
        raise failure(f"{path} is a folder, where a file must be. Copy the file there.") from error
    except OSError as error:
        raise failure(
            f"Cannot read {error.filename or path}: {error.strerror or error}. "
            "Check the path and its permissions."
        ) from error


@contextmanager
def opened(path: Path, failure: type[TorchslimError]) -> Iterator[BinaryIO]:
    with reading(path, failure), mirror.open_file(path) as file:
        yield file


def visible(folder: Path) -> list[Path]:
    """A folder's entries in the same order on every file system, without hidden ones."""
    with reading(folder, DataError):
        names = sorted(os.listdir(folder))  # noqa: PTH208 (sorting strings is much faster)
    return [folder / name for name in names if not name.startswith((".", "__MACOSX"))]


def read_whole(path: Path, failure: type[TorchslimError], most: int = limits.RECORD_BYTES) -> bytes:
    with opened(path, failure) as file:
        if mirror.size_of(path) > most:
            raise failure(f"{path} is over the limit of {most:,} bytes. Is it the right file?")
        return file.read()


def read_text(path: Path, failure: type[TorchslimError]) -> str:
    data = read_whole(path, failure)
    if other_kind(data, "") or data.startswith(b"PK\3\4"):
        raise failure(not_a("the text that belongs there", path))
    try:
        return data.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise failure(f"{path} is not UTF-8 text. Save it again as UTF-8.") from error


def not_a(kind: str, path: Path) -> str:
    """Says that `path` is not a file of this kind, and what it is instead where that is known."""
    if not mirror.size_of(path):
        return f"{path} is empty. Copy or download it again."
    usual = f"not {kind}, or is damaged or cut short. Copy or download it again"
    return f"{path} is {other_kind_of(path, kind) or usual}."


def exists(path: Path) -> bool:
    """Raises if a folder on the way is closed. `Path.exists` hides that."""
    try:
        path.stat()
    except (FileNotFoundError, NotADirectoryError):
        return False
    return True
