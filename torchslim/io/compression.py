"""GZIP and ZLIB record files, unpacked once into the cache so that one reader serves all."""

import logging
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from torchslim.errors import DataError
from torchslim.io.cache import cache_path, digest, require_plausible, require_space, stamp
from torchslim.io.file_kinds import other_kind_of
from torchslim.io.files import atomic_write, not_a, opened
from torchslim.io.records import HEADER, is_header

log = logging.getLogger(__name__)

_CHUNK = 1 << 22
_GZIP_OR_ZLIB = zlib.MAX_WBITS | 32


def record_compression(path: Path) -> bool | None:
    """Whether a record file is compressed; None if its first bytes are not a record's."""
    with opened(path, DataError) as file:
        head = file.read(4096)
    if is_header(head):  # First, since a plain length can look like either wrapper's magic.
        return False
    try:
        inner = zlib.decompressobj(_GZIP_OR_ZLIB)
        start = inner.decompress(head, HEADER.size)
    except zlib.error:
        return None
    return True if is_header(start) or (inner.eof and not start) else None


def plain_records(path: Path, salvage: bool = False) -> Path:
    """An uncompressed file with the records of `path`. `salvage` keeps what precedes damage."""
    compressed = record_compression(path)
    if compressed is None and not salvage:
        cure = "" if other_kind_of(path, "") else " --skip_bad_records goes on without it."
        raise DataError(not_a("a TFRecord file", path) + cure)
    if not compressed:
        return path
    folder = cache_path("records", path.resolve())
    target = folder / digest(stamp(path))
    if target.exists():
        return target
    log.info("Unpacking %s into %s", path, folder)
    for outdated in folder.glob("[!.]*"):
        if not outdated.name.startswith(target.name):
            outdated.unlink(missing_ok=True)
    try:
        _unpack(path, target, salvage=False)
    except (zlib.error, EOFError) as error:
        if not salvage:
            raise DataError(
                f"{path} is damaged or cut short ({error}). Copy it again, or pass "
                "--skip_bad_records to use what is readable."
            ) from error
        target = target.with_suffix(".salvaged")
        _unpack(path, target, salvage=True)
    return target


def _unpack(path: Path, target: Path, salvage: bool) -> None:
    with opened(path, DataError) as source, atomic_write(target) as file:
        require_space(target.parent, path.stat().st_size, path)
        try:
            for chunk in _inflate(source):
                require_space(target.parent, 16 * _CHUNK, path)  # Stops before the disk is full.
                require_plausible(file.tell() + len(chunk), path, DataError, source.tell())
                file.write(chunk)
        except (zlib.error, EOFError):
            if not salvage:
                raise
            file.write(b"\xff")  # Whatever was lost now counts as one bad record.


def _inflate(source: BinaryIO) -> Iterator[bytes]:
    """Also reads streams laid end to end, which is what `cat a.gz b.gz` makes."""
    data = source.read(1 << 16)
    while data:
        stream = zlib.decompressobj(_GZIP_OR_ZLIB)
        while not stream.eof:
            chunk = stream.decompress(data, _CHUNK)
            if not (data or chunk):
                raise EOFError("the compressed stream does not end")
            yield chunk
            data = stream.unused_data if stream.eof else stream.unconsumed_tail
            data = data or source.read(1 << 16)
