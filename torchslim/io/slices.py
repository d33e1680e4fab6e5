"""Partitioned variables: the key that each part is stored under, and joining the parts."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from torchslim.io.table import Malformed

Extents = tuple[tuple[int, int], ...]  # Start and length on each axis.
_WHOLE_AXIS = -1


def extents_of(message: Any) -> Extents:
    return tuple(
        (axis.start, axis.length if axis.HasField("length") else _WHOLE_AXIS)
        for axis in message.extent
    )


def slice_key(name: str, extents: Extents) -> bytes:
    """TensorFlow's order-preserving encoding of a name and a slice."""
    escaped = name.encode().replace(b"\0", b"\0\xff")  # UTF-8 never holds ff, the other escape.
    rank = len(extents).to_bytes((len(extents).bit_length() + 7) // 8, "big")
    numbers = b"".join(map(_signed, itertools.chain.from_iterable(extents)))
    return b"\0" + escaped + b"\0\x01" + bytes([len(rank)]) + rank + numbers


def _signed(value: int) -> bytes:
    size = (value if value >= 0 else ~value).bit_length() // 7 + 1
    length_marker = ((1 << size) - 1) << 7 * size
    return (value % (1 << 8 * size) ^ length_marker).to_bytes(size, "big")


def join(shape: tuple[int, ...], parts: Sequence[tuple[Extents, np.ndarray]]) -> np.ndarray:
    """The whole variable from its flattened parts, which must cover it exactly."""
    if not parts or sum(values.size for _, values in parts) != math.prod(shape):
        raise Malformed("a variable's stored values do not fill its shape")
    if len(parts) == 1:
        return parts[0][1].reshape(shape)
    whole, covered = np.empty(shape, parts[0][1].dtype), np.zeros(shape, bool)
    for extents, values in parts:
        region = tuple(
            slice(None) if length == _WHOLE_AXIS else slice(start, start + length)
            for start, length in extents
        )
        if len(region) != len(shape) or whole[region].size != values.size:
            raise Malformed("a part does not fit its variable")
        whole[region] = values.reshape(whole[region].shape)
        covered[region] = True
    if not covered.all():
        raise Malformed("a variable's parts overlap")
    return whole
