"""Reads V1 checkpoints: one table per shard, with the values inside protobuf messages."""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from torchslim.io import protos
from torchslim.io.checkpoint import Checkpoint, Entry
from torchslim.io.dtypes import DTYPE_OF_NUMBER, STRING
from torchslim.io.slices import Extents, extents_of, join, slice_key
from torchslim.io.table import Malformed, Table, parsing

_RAW_FIELDS = {
    "float32": "float_val",
    "float64": "double_val",
    "complex64": "scomplex_val",
    "complex128": "dcomplex_val",
}


class V1Checkpoint(Checkpoint):
    format = "TensorFlow V1"

    def __init__(self, path: Path, shards: Sequence[Path]) -> None:
        self.path, self.entries = path, {}
        self._parts: dict[str, list[tuple[Table, Extents]]] = defaultdict(list)
        for shard in shards:
            with parsing(shard):
                self._list_variables(Table(shard))

    def _list_variables(self, table: Table) -> None:
        header = protos.SavedTensorSlices.FromString(table.get(b"") or b"")
        if not header.HasField("meta"):
            raise Malformed("it has no list of variables")
        for tensor in header.meta.tensor:
            if tensor.type in DTYPE_OF_NUMBER:
                name, shape = tensor.name.decode(), tuple(dim.size for dim in tensor.shape.dim)
                self.entries[name] = Entry(DTYPE_OF_NUMBER[tensor.type], shape)
                self._parts[name] += [(table, extents_of(part)) for part in tensor.slice]

    def _read(self, name: str) -> np.ndarray:
        dtype, shape = self.entries[name]
        parts = []
        for table, extents in self._parts[name]:
            with parsing(table.path):
                saved = protos.SavedTensorSlices.FromString(
                    table.get(slice_key(name, extents)) or b""
                )
                parts.append((extents, _values(saved.data.data, dtype)))
        with parsing(self.path):
            return join(shape, parts)


def _values(tensor: Any, dtype: np.dtype) -> np.ndarray:
    if dtype.name in _RAW_FIELDS:
        data = bytearray().join(getattr(tensor, _RAW_FIELDS[dtype.name]))
        return np.frombuffer(data, dtype, len(data) // dtype.itemsize)
    if dtype == STRING:
        return np.array(list(tensor.string_val), STRING)
    if dtype.name in ("float16", "bfloat16"):  # Stored as bit patterns.
        return np.array(tensor.half_val, np.int64).astype(np.uint16).view(dtype)
    field = {"int64": "int64_val", "bool": "bool_val"}.get(dtype.name, "int_val")
    return np.array(getattr(tensor, field), np.int64).astype(dtype)
