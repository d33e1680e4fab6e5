"""`.pt` and `.safetensors` files: plain state dicts, with our description and checksums beside."""

import pickle
from collections import OrderedDict
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

from torchslim.errors import CheckpointError
from torchslim.io import side_file
from torchslim.io.crc import masked_crc
from torchslim.io.files import atomic_write, flush_to_disk, not_a, opened, staged
from torchslim.weights.card import Card

_KEY = "torchslim"


def write_state_file(path: Path, state: Mapping[str, Tensor], card: Card) -> None:
    tensors = OrderedDict((key, t.detach().cpu().contiguous()) for key, t in state.items())
    description = side_file.encode({**card.to_json(), "checksums": _checksums(tensors)})
    if path.suffix.lower() == ".safetensors":
        with staged(path) as partial:
            try:
                safetensors.torch.save_file(tensors, partial, {"format": "pt", _KEY: description})
            except safetensors.SafetensorError as error:
                raise OSError(str(error)) from error
            with partial.open("r+b") as written:
                flush_to_disk(written)
        return
    # `load_state_dict` ignores unknown metadata, and `weights_only` loading keeps it.
    metadata = {**getattr(state, "_metadata", {}), _KEY: {"description": description}}
    tensors._metadata = metadata  # type: ignore[attr-defined]
    with atomic_write(path) as file:
        try:
            torch.save(tensors, file)
        except RuntimeError as error:  # How PyTorch reports a full disk.
            raise OSError(str(error.__context__ or error)) from error


def read_state_file(path: Path) -> tuple[dict[str, Tensor], Card | None]:
    with opened(path, CheckpointError):
        read = _read_safetensors if path.suffix.lower() == ".safetensors" else _read_pickle
        state, description = read(path)
    if description is None:
        return state, None
    content = side_file.decode(description, path)
    expected, actual = content.pop("checksums", {}), _checksums(state)
    for key in expected | actual:
        if expected.get(key) != actual.get(key):
            raise CheckpointError(
                f"{path} is damaged: the checksum of {key} is wrong. Copy it again or, if you "
                "changed it on purpose, save it as a plain dict."
            )
    return state, Card.from_json(content, path)


def _read_safetensors(path: Path) -> tuple[dict[str, Tensor], str | None]:
    try:
        with safetensors.safe_open(path, "pt") as file:
            keys, metadata = file.keys(), file.metadata() or {}
            return {key: file.get_tensor(key) for key in keys}, metadata.get(_KEY)
    except safetensors.SafetensorError as error:
        raise CheckpointError(not_a("a safetensors file", path)) from error


def _read_pickle(path: Path) -> tuple[dict[str, Tensor], str | None]:
    try:
        state: Any = torch.load(path, "cpu", weights_only=True)
    except Exception as error:  # Damaged pickles raise almost anything.
        if isinstance(error, pickle.UnpicklingError) and "GLOBAL" in str(error):
            raise CheckpointError(
                f"{path} holds Python objects, and loading them would run code. Save "
                "model.state_dict() instead, or use torchslim.save."
            ) from error
        raise CheckpointError(not_a("a PyTorch file", path)) from error
    for wrapper in "state_dict", "model_state_dict", "model":
        if isinstance(state, dict) and isinstance(state.get(wrapper), dict):
            state = state[wrapper]
    if not isinstance(state, dict) or not all(
        isinstance(key, str) and isinstance(value, Tensor) for key, value in state.items()
    ):
        raise CheckpointError(f"{path} is not a state dict. Save model.state_dict() instead.")
    return state, getattr(state, "_metadata", {}).get(_KEY, {}).get("description")


def _checksums(state: Mapping[str, Tensor]) -> dict[str, int]:
    return {
        key: masked_crc(
            f"{tensor.dtype}{list(tensor.shape)}".encode(),
            tensor.detach().contiguous().reshape(-1).view(torch.uint8).numpy(),
        )
        for key, tensor in state.items()
    }
