"""Writes that are all or nothing, and reads that explain their failures."""

import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from torchslim.errors import TorchslimError, UsageError

PathLike = str | os.PathLike[str]
PARTIAL_PATTERN = ".torchslim-*.partial"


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
def staged(target: Path) -> Iterator[Path]:
    """A hidden path beside `target` for a file or folder, renamed to `target` on success."""
    partial = target.with_name(PARTIAL_PATTERN.replace("*", secrets.token_hex(6)))
    try:
        with writing(target):
            target.parent.mkdir(parents=True, exist_ok=True)
            yield partial
            partial.replace(target)
    finally:
        if os.path.isdir(partial):  # noqa: PTH112 (Path.is_dir raises without permission)
            shutil.rmtree(partial)
        elif os.path.lexists(partial):
            partial.unlink()


@contextmanager
def atomic_write(target: Path) -> Iterator[BinaryIO]:
    """A file that appears at `target` once it is whole and on the disk."""
    with staged(target) as partial, partial.open("wb") as file:
        yield file
        flush_to_disk(file)


def spare_inputs(output: PathLike | None, *inputs: PathLike | None) -> None:
    """Refuses an output that would replace an input, or a file inside an input folder."""
    target = Path(output or "").expanduser().resolve()
    for given in filter(None, inputs):
        if target.is_file() and target.is_relative_to(Path(given).expanduser().resolve()):
            raise UsageError(
                f"Writing {output} would replace a file of {given}. Choose another name."
            )


def flush_to_disk(file: BinaryIO) -> None:
    file.flush()
    os.fsync(file.fileno())


@contextmanager
def opened(path: Path, failure: type[TorchslimError]) -> Iterator[BinaryIO]:
    """`path` open for reading, with the system's errors raised as `failure`."""
    try:
        with path.open("rb") as file:
            yield file
    except OSError as error:
        raise failure(
            f"Cannot read {path}: {error.strerror or error}. Check the path and its permissions."
        ) from error


def read_text(path: Path, failure: type[TorchslimError]) -> str:
    with opened(path, failure) as file:
        try:
            return file.read().decode("utf-8-sig")
        except UnicodeDecodeError as error:
            raise failure(f"{path} is not UTF-8 text. Save it again as UTF-8.") from error


def not_a(kind: str, path: Path) -> str:
    """Says that `path` is not a file of this kind, naming the usual impostors."""
    with path.open("rb") as file:
        head = file.read(64).lstrip().lower()
    if path.stat().st_size == 0:
        return f"{path} is empty. Copy or download it again."
    if head.startswith(b"version https://git-lfs"):
        return f"{path} is a Git LFS pointer, not {kind}. Run `git lfs pull`."
    if head.startswith((b"<!doctype", b"<html", b"<?xml")):
        return f"{path} is a web page, not {kind}. Download it again."
    return f"{path} is not {kind}, or is damaged or cut short. Copy or download it again."
