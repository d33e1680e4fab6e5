"""`.pt` and `.safetensors` files: plain state dicts, with our metadata and checksums beside."""

import pickle
import zipfile
from collections import OrderedDict
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

from torchslim import limits
from torchslim.errors import CheckpointError
from torchslim.io import metadata_file
from torchslim.io.cache import require_plausible
from torchslim.io.crc import masked_crc
from torchslim.io.files import atomic_write, not_a, opened, staged, sync
from torchslim.weights.metadata import Metadata

_KEY = "torchslim"
_FLOATS = torch.float64, torch.float32, torch.float16, torch.bfloat16
_DTYPES = *_FLOATS, torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8, torch.bool


def write_state_file(path: Path, state: Mapping[str, Tensor], metadata: Metadata) -> None:
    tensors = OrderedDict((key, t.detach().cpu().contiguous()) for key, t in state.items())
    text = metadata_file.encode({**metadata.to_json(), "checksums": _checksums(tensors)})
    if path.suffix.lower() == ".safetensors":
        with staged(path) as partial:
            save_safetensors(tensors, partial, {_KEY: text})
        return
    # `load_state_dict` ignores unknown metadata, and `weights_only` loading keeps it.
    attached = {**getattr(state, "_metadata", {}), _KEY: {"description": text}}
    tensors._metadata = attached  # type: ignore[attr-defined]
    with atomic_write(path) as file:
        try:
            torch.save(tensors, file)
        except RuntimeError as error:  # How PyTorch reports a full disk.
            raise OSError(str(error.__context__ or error)) from error


def save_safetensors(tensors: dict[str, Tensor], path: Path, metadata: dict[str, str]) -> None:
    path.touch()
    usual_mode = path.stat().st_mode  # The library lets only the owner read its files.
    try:
        safetensors.torch.save_file(tensors, path, {"format": "pt", **metadata})
    except safetensors.SafetensorError as error:
        raise OSError(str(error)) from error
    with suppress(OSError):  # Not every file system has modes.
        path.chmod(usual_mode)
    sync(path)


def read_state_file(path: Path) -> tuple[dict[str, Tensor], Metadata | None]:
    with opened(path, CheckpointError):
        read = _read_safetensors if path.suffix.lower() == ".safetensors" else _read_pickle
        state, text = read(path)
    _check_structure(state, path)
    if text is None:
        return state, None
    content = metadata_file.decode(text, path)
    expected, actual = content.pop("checksums", {}), _checksums(state)
    for key in (expected := expected if isinstance(expected, dict) else {}) | actual:
        if expected.get(key) != actual.get(key):
            raise CheckpointError(
                f"{path} is damaged: the checksum of {key} is wrong. Copy it again or, if you "
                "changed it on purpose, save it as a plain dict."
            )
    return state, Metadata.from_json(content, path)


def _check_structure(state: Mapping[str, Tensor], path: Path) -> None:
    if not 0 < len(state) <= limits.TENSORS:
        raise CheckpointError(
            f"{path} must hold 1 to {limits.TENSORS:,} tensors, not {len(state)}."
        )
    for key, tensor in state.items():
        dense = tensor.layout == torch.strided and tensor.is_cpu and not tensor.is_nested
        # A stride of zero lets a few bytes stand for any number of values.
        backed = dense and tensor.nbytes <= tensor.untyped_storage().nbytes()
        if not (backed and tensor.dtype in _DTYPES and tensor.ndim <= limits.TENSOR_RANK):
            raise CheckpointError(
                f"{key} in {path} is not a dense tensor of plain numbers. Save the state dict of a "
                "model that is neither quantised nor sparse."
            )


def _read_safetensors(path: Path) -> tuple[dict[str, Tensor], str | None]:
    try:
        with safetensors.safe_open(path, "pt") as file:
            keys, metadata = file.keys(), file.metadata() or {}
            state = {key: file.get_tensor(key) for key in keys}
    except (safetensors.SafetensorError, RuntimeError) as error:
        raise CheckpointError(not_a("a safetensors file", path)) from error
    # The header has no checksum, so one changed letter could pass our file off as a plain one.
    if _KEY not in metadata:
        with path.open("rb") as file:
            if rb"\"checksums\"" in file.read(int.from_bytes(file.read(8), "little")):
                raise CheckpointError(not_a("a safetensors file", path))
    return state, metadata.get(_KEY)


def _check_zip(path: Path) -> None:
    """`torch.load` believes the stated sizes, and ignores the checksums."""
    with zipfile.ZipFile(path) as archive:
        members = archive.infolist()
        total = sum(member.file_size for member in members)
        require_plausible(total, path, CheckpointError, path.stat().st_size)
        for member in members:
            with archive.open(member) as file:
                while member.CRC and file.read(1 << 22):  # Zero if it was saved without.
                    pass


def _read_pickle(path: Path) -> tuple[dict[str, Tensor], str | None]:
    try:
        if zipfile.is_zipfile(path):
            _check_zip(path)
        state: Any = torch.load(path, "cpu", weights_only=True)
    except CheckpointError:
        raise
    except Exception as error:  # Damaged pickles raise almost anything.
        if isinstance(error, pickle.UnpicklingError) and "GLOBAL" in str(error):
            raise CheckpointError(
                f"{path} holds Python objects, and loading them would run code. Save "
                "model.state_dict() instead, or use torchslim.save."
            ) from error
        with path.open("rb") as file:
            if "zipfile format" in str(error) and file.read(2) == b"\x80\x02":
                raise CheckpointError(
                    f"{path} has the format of before PyTorch 1.6, which this PyTorch does not "
                    "load safely. If you trust it, load it yourself and save it again."
                ) from error
        raise CheckpointError(not_a("a PyTorch file", path)) from error
    for wrapper in "state_dict", "model_state_dict", "model":
        if isinstance(state, dict) and isinstance(state.get(wrapper), dict):
            state = state[wrapper]
    if not isinstance(state, dict) or not all(
        isinstance(key, str) and isinstance(value, Tensor) for key, value in state.items()
    ):
        raise CheckpointError(f"{path} is not a state dict. Save model.state_dict() instead.")
    match getattr(state, "_metadata", None):
        case {"torchslim": {"description": str(text)}}:
            return state, text
    return state, None


def _checksums(state: Mapping[str, Tensor]) -> dict[str, int]:
    return {
        key: masked_crc(
            f"{tensor.dtype}{list(tensor.shape)}".encode(),
            tensor.detach().contiguous().reshape(-1).view(torch.uint8).numpy(),
        )
        for key, tensor in state.items()
    }
