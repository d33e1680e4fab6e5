"""Reads V1 checkpoints: one table per shard, with the values inside protobuf messages."""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from torchslim.io import protos
from torchslim.io.checkpoint import Checkpoint, Entry
from torchslim.io.dtypes import DTYPE_OF_NUMBER, typed_values
from torchslim.io.slices import Extents, extents_of, join, slice_key
from torchslim.io.table import Malformed, SortedTable, check_count, parsing


class V1Checkpoint(Checkpoint):
    format = "TensorFlow V1"

    def __init__(self, path: Path, shards: Sequence[Path]) -> None:
        self.path, self.entries = path, {}
        self._parts: dict[str, dict[Extents, SortedTable]] = defaultdict(dict)
        for shard in shards:
            with parsing(shard):
                self._list_variables(SortedTable(shard))

    def _list_variables(self, table: SortedTable) -> None:
        header = protos.SavedTensorSlices.FromString(table.get(b"") or b"")
        if not header.HasField("meta"):
            raise Malformed("it has no list of variables")
        check_count(len(self.entries) + len(header.meta.tensor))
        for tensor in header.meta.tensor:
            if tensor.type in DTYPE_OF_NUMBER:
                name, entry = tensor.name.decode(), Entry.stated(tensor.type, tensor.shape)
                if self.entries.setdefault(name, entry) != entry:
                    raise Malformed(f"it has {name} in two shapes")
                self._parts[name] |= {extents_of(part): table for part in tensor.slice}

    def _read(self, name: str) -> np.ndarray:
        dtype, shape = self.entries[name]
        parts = []
        for extents, table in self._parts[name].items():
            with parsing(table.path):
                saved = protos.SavedTensorSlices.FromString(
                    table.get(slice_key(name, extents)) or b""
                )
                parts.append((extents, typed_values(saved.data.data, dtype)))
        with parsing(self.path):
            return join(shape, parts)
