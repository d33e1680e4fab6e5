"""What every reader of named arrays offers."""

import math
from abc import abstractmethod
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from torchslim import limits
from torchslim.io.dtypes import DTYPE_OF_NUMBER
from torchslim.io.table import Malformed, TooLarge


class Entry(NamedTuple):
    dtype: np.dtype
    shape: tuple[int, ...]

    @classmethod
    def stated(cls, dtype_number: int, shape_message: Any) -> "Entry":
        """Makes an entry from what a file claims, within the limits. Use it under `parsing`."""
        if len(shape_message.dim) > limits.TENSOR_RANK:
            raise TooLarge(f"a tensor of more than {limits.TENSOR_RANK} dimensions")
        dtype, shape = DTYPE_OF_NUMBER[dtype_number], tuple(dim.size for dim in shape_message.dim)
        if min(shape, default=0) < 0:
            raise Malformed("a shape is negative")
        if math.prod(filter(None, shape)) * dtype.itemsize > limits.TENSOR_BYTES:
            raise TooLarge(f"a tensor of more than {limits.TENSOR_BYTES >> 30} GiB")
        return cls(dtype, shape)


class Checkpoint(Mapping[str, np.ndarray]):
    """Arrays by variable name, each read and verified when it is asked for.

    `entries` gives every dtype and shape without reading any values.
    """

    format: str
    path: Path
    entries: dict[str, Entry]

    @abstractmethod
    def _read(self, name: str) -> np.ndarray: ...

    def verify(self) -> None:
        """Reads every array, one at a time, and raises at the first that is damaged."""
        for name in self.entries:
            self._read(name)

    def __getitem__(self, name: str) -> np.ndarray:
        if name not in self.entries:
            raise KeyError(name)
        return self._read(name)

    def __contains__(self, name: object) -> bool:
        return name in self.entries

    def __iter__(self) -> Iterator[str]:
        return iter(self.entries)

    def __len__(self) -> int:
        return len(self.entries)

    def __repr__(self) -> str:
        return f"<{self.format} checkpoint {self.path} with {len(self)} variables>"


class ArrayCheckpoint(Checkpoint):
    """Arrays that another library has already read or mapped."""

    def __init__(self, path: Path, format: str, arrays: Mapping[str, np.ndarray]) -> None:
        self.path, self.format, self._arrays = path, format, arrays
        self.entries = {name: Entry(array.dtype, array.shape) for name, array in arrays.items()}

    def _read(self, name: str) -> np.ndarray:
        return self._arrays[name]
