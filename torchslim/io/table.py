"""The sorted key-value table (LevelDB's) inside a V1 checkpoint and a V2 index."""

import bisect
import struct
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

import cramjam
from google.protobuf.message import DecodeError

from torchslim import limits
from torchslim.errors import CheckpointError
from torchslim.io.crc import masked_crc
from torchslim.io.files import not_a, opened

_MAGIC = bytes.fromhex("57fb808b247547db")
_FOOTER_SIZE = 48
_BLOCK_SIZE = 1 << 18
_PLAIN, _SNAPPY = 0, 1
_MAX_SNAPPY_RATIO = 32  # The format cannot expand its input by more than about 21 times.


class Malformed(Exception):
    """Bytes that break the format. `parsing` adds the file's name."""


class TooLarge(Exception):
    """Something past one of `limits`. `parsing` adds the file's name."""


@contextmanager
def parsing(path: Path) -> Iterator[None]:
    try:
        yield
    except TooLarge as error:
        raise CheckpointError(f"{path} is refused: it has {error}. Is it damaged?") from error
    except (Malformed, DecodeError, UnicodeDecodeError, cramjam.DecompressionError) as error:
        raise CheckpointError(f"{path} is damaged: {error}. Copy or download it again.") from error


def check_count(tensors: int) -> None:
    if tensors > limits.TENSORS:
        raise TooLarge(f"more than {limits.TENSORS:,} tensors")


def read_varint(data: memoryview, position: int) -> tuple[int, int]:
    """The number at `position`, and the position after it."""
    value = 0
    for count, byte in enumerate(data[position : position + 10]):
        value |= (byte & 0x7F) << 7 * count
        if byte < 0x80:
            return value, position + count + 1
    raise Malformed("a number is cut short")


def varint(value: int) -> bytes:
    encoded = bytearray()
    while value >= 0x80:
        encoded.append(value & 0x7F | 0x80)
        value >>= 7
    return bytes([*encoded, value])


def is_table(path: Path) -> bool:
    with opened(path, CheckpointError) as file:
        if file.seek(0, 2) < _FOOTER_SIZE:
            return False
        file.seek(-len(_MAGIC), 2)
        return file.read() == _MAGIC


class SortedTable:
    """Reads blocks on demand and verifies each. Use it under `parsing`."""

    def __init__(self, path: Path) -> None:
        if not is_table(path):
            raise CheckpointError(not_a("a TensorFlow checkpoint", path))
        self.path = path
        with opened(path, CheckpointError) as file:
            self._end = file.seek(-_FOOTER_SIZE, 2)
            footer = memoryview(file.read())
        _, position = read_varint(footer, 0)  # The metaindex, which is always empty.
        _, position = read_varint(footer, position)
        self._blocks = list(self._read_block(footer[position:]).items())
        if sum(_span(handle)[1] for _, handle in self._blocks) > self._end:
            raise Malformed("its blocks overlap")
        self._recent: tuple[int, dict[bytes, memoryview]] = (-1, {})

    def get(self, key: bytes) -> memoryview | None:
        number = bisect.bisect_left(self._blocks, key, key=lambda block: block[0])
        if number == len(self._blocks):
            return None
        recent_number, entries = self._recent  # Small neighbours share a block.
        if recent_number != number:
            entries = self._read_block(self._blocks[number][1])
            if sum(map(len, entries.values())) < 16 * _BLOCK_SIZE:
                self._recent = number, entries
        return entries.get(key)

    def items(self) -> Iterator[tuple[bytes, memoryview]]:
        count = 0
        for _, handle in self._blocks:
            entries = self._read_block(handle)
            check_count(count := count + len(entries))
            yield from entries.items()

    def _read_block(self, handle: memoryview) -> dict[bytes, memoryview]:
        offset, size = _span(handle)
        if offset + size + 5 > self._end:
            raise Malformed("a block lies past the end of the file")
        with opened(self.path, CheckpointError) as file:
            file.seek(offset)
            stored = memoryview(file.read(size + 5))
        if masked_crc(stored[:-4]) != int.from_bytes(stored[-4:], "little"):
            raise Malformed(f"the checksum of the block at byte {offset} is wrong")
        block, compression = stored[:size], stored[size]
        if compression == _SNAPPY:
            if cramjam.snappy.decompress_raw_len(block) > _MAX_SNAPPY_RATIO * size:
                raise Malformed("a compressed block claims an impossible size")
            block = memoryview(cramjam.snappy.decompress_raw(block))
        elif compression != _PLAIN:
            raise Malformed(f"a block has the unknown compression {compression}")
        return dict(_entries(block))


def _span(handle: memoryview) -> tuple[int, int]:
    offset, position = read_varint(handle, 0)
    return offset, read_varint(handle, position)[0]


def _entries(block: memoryview) -> Iterator[tuple[bytes, memoryview]]:
    end = len(block) - 4 * (int.from_bytes(block[-4:], "little") + 1)
    position, key, count = 0, b"", 0
    while position < end:
        check_count(count := count + 1)
        shared, position = read_varint(block, position)
        fresh, position = read_varint(block, position)
        length, position = read_varint(block, position)
        start = position + fresh
        if shared > len(key) or start + length > end:
            raise Malformed("an entry runs past its block")
        if shared + fresh > limits.NAME_BYTES:
            raise TooLarge(f"a name of more than {limits.NAME_BYTES:,} bytes")
        key = key[:shared] + block[position:start]
        position = start + length
        yield key, block[start:position]


def encode_table(items: Iterable[tuple[bytes, bytes]]) -> bytes:
    """An uncompressed table. Keys share no prefix, so that every entry is a restart point."""
    table = bytearray()

    def append_block(entries: list[tuple[bytes, bytes]]) -> bytes:
        block, restarts = bytearray(), []
        for key, value in entries:
            restarts.append(len(block))
            block += varint(0) + varint(len(key)) + varint(len(value)) + key + value
        restarts = restarts or [0]
        block += struct.pack(f"<{len(restarts) + 1}IB", *restarts, len(restarts), _PLAIN)
        handle = varint(len(table)) + varint(len(block) - 1)
        table.extend(block + struct.pack("<I", masked_crc(block)))
        return handle

    index, pending, pending_size = [], [], 0
    ordered = sorted(items)
    for count, (key, value) in enumerate(ordered, 1):
        pending.append((key, value))
        pending_size += len(key) + len(value)
        if pending_size >= _BLOCK_SIZE or count == len(ordered):
            index.append((key, append_block(pending)))
            pending, pending_size = [], 0
    handles = append_block([]) + append_block(index)
    return bytes(table) + handles.ljust(_FOOTER_SIZE - len(_MAGIC), b"\0") + _MAGIC
