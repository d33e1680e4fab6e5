"""Chooses the device, and moves models and batches to it."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree

from torchslim.errors import TrainingError, UsageError


def choose_device(on_cpu: bool, local_rank: int | None = None) -> torch.device:
    """The GPU of this local rank, or the current one; the CPU if asked, or if there is none."""
    if on_cpu or not torch.cuda.is_available():
        return torch.device("cpu")
    if local_rank is not None and local_rank >= torch.cuda.device_count():
        raise UsageError(
            f"Each clone needs a GPU of its own, and there are {torch.cuda.device_count()}. "
            "Lower --num_clones, or pass --clone_on_cpu."
        )
    return torch.device("cuda", torch.cuda.current_device() if local_rank is None else local_rank)


def device_of(model: nn.Module) -> torch.device:
    """Where a model's tensors are. One with none counts as on the CPU."""
    tensors = (*model.parameters(), *model.buffers())
    return tensors[0].device if tensors else torch.device("cpu")


@contextmanager
def placed(
    model: nn.Module, device: torch.device, layout: torch.memory_format = torch.preserve_format
) -> Iterator[None]:
    """Moves a model to `device` in the memory format `layout`, and afterwards back."""
    home = device_of(model)
    model.to(device, memory_format=layout)  # type: ignore[call-overload]
    try:
        yield
    finally:
        usual = layout if layout == torch.preserve_format else torch.contiguous_format
        model.to(home, memory_format=usual)  # type: ignore[call-overload]


def to_device(value: Any, device: torch.device, layout: torch.memory_format) -> Any:
    """Moves every tensor in a nested value, and puts batches of images in `layout`."""

    def move(tensor: Tensor) -> Tensor:
        if device.type == "cuda" and tensor.is_cpu:
            tensor = tensor.pin_memory()  # Or the copy would wait for the device.
        tensor = tensor.to(device, non_blocking=device.type == "cuda")
        return tensor.contiguous(memory_format=layout) if tensor.ndim == 4 else tensor

    return pytree.tree_map_only(Tensor, move, value)


def generator_of(device: torch.device) -> torch.Generator:
    """The generator that dropout draws from on this device."""
    on_gpu = device.type == "cuda"
    return torch.cuda.default_generators[device.index] if on_gpu else torch.default_generator


@contextmanager
def explaining_memory(cure: str) -> Iterator[None]:
    """Turns running out of memory into an error that names the `cure`."""
    try:
        yield
    except RuntimeError as error:
        if isinstance(error, torch.OutOfMemoryError) or "can't allocate memory" in str(error):
            raise TrainingError(f"Out of memory. {cure}") from error
        raise
