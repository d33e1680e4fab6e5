"""The `checkpoint` file, in which TensorFlow looks up a folder's latest checkpoint."""

import re
from collections.abc import Sequence
from pathlib import Path

from google.protobuf import text_format

from torchslim.io import protos
from torchslim.io.files import atomic_write

NAME = "checkpoint"
_SIGNATURE = b"# Follows the checkpoints that torchslim saves here.\n"


def split_step(name: str) -> tuple[str, int]:
    """`model.ckpt-300` as `model.ckpt` and 300. A name with no step gets -1."""
    match = re.fullmatch(r"(.*)-(\d{1,18})", name)
    return (match[1], int(match[2])) if match else (name, -1)


def read_state(folder: Path) -> list[str]:
    """The paths that it lists, the latest last. Like TensorFlow, takes a bad file as none."""
    try:
        text = (folder / NAME).read_text(encoding="utf-8-sig")
        state = text_format.Parse(text, protos.CheckpointState(), allow_unknown_field=True)
    except (OSError, ValueError, RecursionError, text_format.ParseError):
        return []
    latest = state.model_checkpoint_path
    earlier = [path for path in state.all_model_checkpoint_paths if path != latest]
    return [*earlier, latest] if latest else []


def write_state(folder: Path, names: Sequence[str], header: bytes = b"") -> None:
    """Writes the state file. Its names are relative, so that the folder can move."""
    state = protos.CheckpointState(
        model_checkpoint_path=names[-1], all_model_checkpoint_paths=names
    )
    with atomic_write(folder / NAME) as file:
        file.write(header + text_format.MessageToBytes(state, as_utf8=False))


def is_ours(folder: Path) -> bool:
    """Whether `announce` wrote the folder's state file."""
    return (folder / NAME).read_bytes().startswith(_SIGNATURE)


def announce(prefix: Path) -> None:
    """Makes `prefix` its folder's latest, unless the state file belongs to other checkpoints.

    It belongs to this one if this function wrote it for an earlier step of the same series.
    """
    path = prefix.parent / NAME
    if not path.exists():
        write_state(prefix.parent, [prefix.name], _SIGNATURE)
    elif (names := read_state(prefix.parent)) and is_ours(prefix.parent):
        (series, step), (latest_series, latest_step) = map(split_step, (prefix.name, names[-1]))
        if series == latest_series and 0 <= latest_step < step:
            write_state(prefix.parent, [*names, prefix.name], _SIGNATURE)
