"""Lists, reads, writes and deletes remote files through fsspec, and outlasts passing faults."""

import errno
import io
import logging
import os
import secrets
import time
from collections.abc import Callable
from contextlib import suppress
from datetime import datetime
from pathlib import Path
from typing import Any, NamedTuple

from torchslim.errors import TorchslimError, UsageError
from torchslim.io.extras import install_command

log = logging.getLogger(__name__)


_GCS, _S3 = ("gcs", "gcsfs"), ("s3", "s3fs")  # The extra, and its package.
_EXTRAS = {"gs": _GCS, "gcs": _GCS, "s3": _S3, "s3a": _S3}
_LASTING = PermissionError, IsADirectoryError, NotADirectoryError, NotImplementedError, ValueError
_FIRST_PAUSE, _LONGEST_PAUSE, _FIRST_CONTACT_SECS = 0.25, 30, 2
_SMALL_FILE = 64 << 20
_FIRST_BLOCK, _LARGEST_BLOCK = 128 << 10, 16 << 20
_UNSTATED_VERSION = secrets.token_hex(8)  # So that no other process trusts a copy of such a file.

_answered: set[str] = set()  # The protocols whose store has answered this process.


class StorageError(TorchslimError):
    """A store cannot be reached, or refuses. It says nothing about the files in it."""


class Entry(NamedTuple):
    """What a store says of a file or a folder."""

    is_folder: bool
    size: int
    version: str  # Changes whenever the file does.
    modified: int  # In seconds since 1970.


def number_in_environment(name: str, default: float) -> float:
    try:
        return float(os.environ.get(name) or default)
    except ValueError:
        raise UsageError(f"{name} must be a number, not {os.environ[name]!r}.") from None


def entry_at(address: str) -> Entry | None:
    """What is at an address, if anything is."""
    with suppress(FileNotFoundError):
        return _call("read", address, lambda fs, path: _entry(fs, fs.info(path)))
    return None


def entries_in(address: str) -> dict[str, Entry]:
    """A folder's entries by name. fsspec's `find` would report a network fault as no files."""

    def listed(fs: Any, path: str) -> dict[str, Entry]:
        entries = {}
        # A store can hold a file and a folder of one name. The file then only marks the folder.
        for info in sorted(fs.ls(path, detail=True), key=lambda each: each["type"] == "directory"):
            parent, _, name = info["name"].rstrip("/").rpartition("/")
            if parent.strip("/") == path.strip("/") and name == Path(name).name not in ("", ".."):
                entries[name] = _entry(fs, info)
        return entries

    with suppress(FileNotFoundError):
        return _call("list", address, listed)
    return {}


def download(address: str, target: Path, size: int, progress: Callable[[int], object]) -> None:
    """Copies a remote file that was listed with `size` bytes. `progress` hears of each chunk."""
    from fsspec.callbacks import Callback

    reported = 0

    def report(_size: int, arrived: int) -> None:
        nonlocal reported
        progress(arrived - reported)  # Negative when a second try starts over.
        reported = arrived

    def get(fs: Any, path: str) -> None:
        fs.get_file(path, str(target), callback=Callback(hooks={"report": report}))
        arrived = target.stat().st_size
        if arrived != size and arrived != fs.size(path):
            raise OSError("the connection closed early")
        report(size, size)

    _call("read", address, get)


def upload(source: Path, address: str) -> Entry:
    """Copies a file to the store. An object store shows it only once it is whole."""

    def put(fs: Any, path: str) -> Entry:
        if source.stat().st_size < _SMALL_FILE:  # In one piece, since an event file may be growing.
            fs.pipe_file(path, source.read_bytes())
        else:
            fs.put_file(str(source), path)
        return _entry(fs, fs.info(path))

    try:
        return _call("write", address, put)
    except FileNotFoundError:
        raise StorageError(f"Cannot write {address}: there is no such bucket. Create it.") from None


def delete(address: str) -> None:
    with suppress(FileNotFoundError):
        _call("delete", address, lambda fs, path: fs.rm_file(path))


class Stream(io.BufferedIOBase):
    """Reads a remote file by ranges. They grow for as long as it is read in order."""

    def __init__(self, address: str, size: int) -> None:
        self._address, self._size, self._position = address, size, 0
        self._block, self._block_start = b"", 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = 0) -> int:
        self._position = int(offset) + (0, self._position, self._size)[whence]
        return self._position

    def read(self, count: int | None = -1) -> bytes:
        start = self._position
        stop = self._size if count is None or count < 0 else min(start + count, self._size)
        if stop <= start:
            return b""
        if start < self._block_start or stop > self._block_start + len(self._block):
            self._load(start, stop)
        self._position = stop
        return self._block[start - self._block_start : stop - self._block_start]

    def _load(self, start: int, stop: int) -> None:
        follows = 0 <= start - self._block_start <= len(self._block)
        kept = self._block[start - self._block_start :] if follows else b""
        ahead = min(2 * len(self._block), _LARGEST_BLOCK) if follows and start else 0
        if len(self._block) <= _FIRST_BLOCK and stop - start > _FIRST_BLOCK:
            ahead = stop - start + 16  # Most likely one large record: take only its checksum too.
        first, end = start + len(kept), min(max(stop, start + max(ahead, _FIRST_BLOCK)), self._size)

        def get(fs: Any, path: str) -> bytes:
            data = fs.cat_file(path, start=first, end=end)
            if len(data) != end - first:
                raise OSError("the file has changed, or the connection closed early")
            return data

        self._block, self._block_start = kept + _call("read", self._address, get), start


def _entry(fs: Any, info: dict[str, Any]) -> Entry:
    # Not `created`, which some stores keep when a file is overwritten.
    stamp = next(filter(None, (info.get(key) for key in ("LastModified", "mtime", "updated"))), 0)
    if not stamp and info["type"] != "directory":
        with suppress(NotImplementedError, FileNotFoundError):
            stamp = fs.modified(info["name"])
    stamp = stamp.timestamp() if isinstance(stamp, datetime) else stamp
    seconds = stamp if isinstance(stamp, int | float) else 0
    tags = (info.get(key) for key in ("generation", "ETag", "etag"))
    version = str(next(filter(None, tags), stamp) or _UNSTATED_VERSION)
    return Entry(info["type"] == "directory", info.get("size") or 0, version, int(seconds))


def _call[Result](verb: str, address: str, action: Callable[[Any, str], Result]) -> Result:
    """Runs `action` on the address's file system and path, again and again while that may help.

    A store that has never answered gets little patience: its address or keys are most likely wrong.
    """
    import fsspec

    protocol = address.partition(":")[0]
    _require_driver(protocol)
    patience = number_in_environment("TORCHSLIM_RETRY_SECS", 300)
    patience = patience if protocol in _answered else min(patience, _FIRST_CONTACT_SECS)
    deadline, pause = None, _FIRST_PAUSE
    while True:
        try:
            fs, path = fsspec.url_to_fs(address)
            fs.invalidate_cache(path)  # Other machines write there too.
            result = action(fs, path)
            _answered.add(protocol)
            return result
        except FileNotFoundError:
            raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), address) from None
        except Exception as error:  # Each driver's HTTP client has errors of its own.
            reason = (str(error).strip() or type(error).__name__).splitlines()[0].rstrip(".")
            deadline = deadline or time.monotonic() + patience
            if _is_lasting(error) or time.monotonic() >= deadline:
                raise StorageError(
                    f"Cannot {verb} {address}: {reason}. "
                    "Check the address, the credentials and the connection."
                ) from error
            log.warning("Cannot %s %s: %s. Trying again", verb, address, reason)
            time.sleep(pause)
            pause = min(2 * pause, _LONGEST_PAUSE)


def _is_lasting(error: Exception) -> bool:
    is_full = getattr(error, "errno", None) == errno.ENOSPC
    # gcsfs raises a plain OSError for the status 403.
    return isinstance(error, _LASTING) or is_full or str(error).startswith("Forbidden")


def _require_driver(protocol: str) -> None:
    import fsspec

    try:
        fsspec.get_filesystem_class(protocol)
    except ValueError:
        raise UsageError(
            f"{protocol}:// is no kind of address that fsspec knows. Check its spelling."
        ) from None
    except ImportError as error:
        if protocol not in _EXTRAS:
            raise StorageError(f"{protocol}:// addresses need another package: {error}") from error
        extra, package = _EXTRAS[protocol]
        raise StorageError(
            f"{protocol}:// addresses need torchslim's `{extra}` extra. Install it with:\n  "
            + install_command(extra, [package])
        ) from error
