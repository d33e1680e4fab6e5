"""What a checkpoint says about itself beyond its variables."""

import dataclasses
from pathlib import Path
from typing import Any

from torchslim.errors import CheckpointError

CUSTOM = "<custom>"  # Stands for an option that was code, which no file of ours holds.


@dataclasses.dataclass
class Metadata:
    """The net, its preprocessing and its classes. The names are keys in stored files."""

    net: str | None = None  # None for a module of the user's own.
    options: dict[str, Any] = dataclasses.field(default_factory=dict)
    preprocessing: str | None = None
    image_size: int | None = None
    labels: list[str] | None = None
    labels_offset: int = 0
    global_step: int = 0
    input_shape: list[int] | None = None  # Of a module of the user's own, where it is known.
    run: dict[str, Any] | None = None  # The trainer's position, in a run folder.

    def to_json(self) -> dict[str, Any]:
        options = {name: CUSTOM if callable(v) else v for name, v in self.options.items()}
        return {**vars(self), "options": options}

    @classmethod
    def from_json(cls, content: dict[str, Any], path: Path) -> "Metadata":
        kinds: dict[str, Any] = {
            "net": str | None,
            "options": dict,
            "preprocessing": str | None,
            "image_size": int | None,
            "labels": list | None,
            "labels_offset": int,
            "global_step": int,
            "input_shape": list | None,
            "run": dict | None,
        }
        members = {"labels": str, "input_shape": int}
        for name, value in content.items():
            fits = isinstance(value, kinds.get(name, ()))
            if not fits or (name in members and {*map(type, value or ())} - {members[name]}):
                raise CheckpointError(
                    f"The metadata of {path} has a bad {name!r} entry. Copy it again."
                )
        metadata = cls(**content)
        metadata.options = {
            k: tuple(v) if isinstance(v, list) else v for k, v in metadata.options.items()
        }
        return metadata
