"""Reads the constants of a frozen GraphDef. Nothing in the graph is executed."""

import math
from pathlib import Path
from typing import Any

import numpy as np
from google.protobuf.message import DecodeError

from torchslim.errors import CheckpointError
from torchslim.io import protos
from torchslim.io.checkpoint import Checkpoint, Entry
from torchslim.io.dtypes import DTYPE_OF_NUMBER, STRING, typed_values
from torchslim.io.files import not_a, opened
from torchslim.io.table import Malformed, parsing

_MOST_REPEATED = 1 << 28  # Values that a constant may stand for by repeating its last.


class FrozenGraph(Checkpoint):
    format = "frozen graph"

    def __init__(self, path: Path) -> None:
        self.path, self.entries, self._tensors = path, {}, dict[str, Any]()
        try:
            with opened(path, CheckpointError) as file:
                nodes = protos.Graph.FromString(file.read()).node
        except DecodeError:
            nodes = []
        if not nodes:
            raise CheckpointError(not_a("a frozen graph", path))
        for node in (node for node in nodes if node.op == b"Const"):
            for tensor in (each.value.tensor for each in node.attr if each.key == b"value"):
                name = node.name.decode(errors="replace")
                shape = tuple(dim.size for dim in tensor.tensor_shape.dim)
                if tensor.dtype in DTYPE_OF_NUMBER and min(shape, default=0) >= 0:
                    self.entries[name] = Entry(DTYPE_OF_NUMBER[tensor.dtype], shape)
                    self._tensors[name] = tensor
        has_variables = any(node.op.startswith((b"Variable", b"VarHandle")) for node in nodes)
        if has_variables and not any(name.endswith(("weights", "kernel")) for name in self.entries):
            raise CheckpointError(f"{path} is a graph without its weights. Pass its checkpoint.")

    def _read(self, name: str) -> np.ndarray:
        (dtype, shape), tensor = self.entries[name], self._tensors[name]
        count, content = math.prod(shape), tensor.tensor_content
        with parsing(self.path):
            if content and dtype != STRING:
                if len(content) != count * dtype.itemsize:
                    raise Malformed(f"the size of {name} does not match its shape")
                return np.frombuffer(bytearray(content), dtype).reshape(shape)
            values = typed_values(tensor, dtype)
            if not 0 <= count - len(values) <= _MOST_REPEATED:
                raise Malformed(f"the size of {name} does not match its shape")
        last = values[-1:] if len(values) else np.zeros(1, dtype)
        return np.concatenate([values, last.repeat(count - len(values))]).reshape(shape)
