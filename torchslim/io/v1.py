"""Reads V1 checkpoints: one table per shard, with the values inside protobuf messages."""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from torchslim.io import protos
from torchslim.io.checkpoint import Checkpoint, Entry
from torchslim.io.dtypes import DTYPE_OF_NUMBER, typed_values
from torchslim.io.slices import Extents, extents_of, join, slice_key
from torchslim.io.table import Malformed, Table, parsing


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
                parts.append((extents, typed_values(saved.data.data, dtype)))
        with parsing(self.path):
            return join(shape, parts)
