"""What every reader of named arrays offers."""

from abc import abstractmethod
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np


class Entry(NamedTuple):
    dtype: np.dtype
    shape: tuple[int, ...]


class Checkpoint(Mapping[str, np.ndarray]):
    """Arrays by variable name, each read and verified when it is asked for.

    `entries` gives every dtype and shape without reading any values.
    """

    format: str
    path: Path
    entries: dict[str, Entry]

    @abstractmethod
    def _read(self, name: str) -> np.ndarray: ...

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
