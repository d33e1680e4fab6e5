"""Where the arithmetic runs, and in which precision."""

import os
import warnings
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from typing import Any

import torch
from torch import nn

from torchslim.errors import TrainingError, UsageError
from torchslim.fast.inference import optimize
from torchslim.fast.rewriting import alteration
from torchslim.nets.net import Net

_REPAID_AFTER = 16  # Images.


def core_count() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def choose_device(on_cpu: bool, local_rank: int | None = None) -> torch.device:
    if on_cpu or not torch.cuda.is_available():
        return torch.device("cpu")
    if local_rank is not None and local_rank >= torch.cuda.device_count():
        raise UsageError(
            f"Each clone needs a GPU of its own, and there are {torch.cuda.device_count()}. "
            "Lower --num_clones, or pass --clone_on_cpu."
        )
    return torch.device("cuda", torch.cuda.current_device() if local_rank is None else local_rank)


def autocast(device: torch.device, dtype: torch.dtype | None) -> AbstractContextManager:
    return torch.autocast(device.type, dtype) if dtype else nullcontext()


def for_inference(model: nn.Module, image_count: int, device: torch.device) -> nn.Module:
    """The optimised form, where there are enough images to repay making it."""
    worth_it = isinstance(model, Net) and device.type == "cpu" and image_count >= _REPAID_AFTER
    return optimize(model) if worth_it and not alteration(model) else model  # type: ignore[arg-type]


def autocast_dtype(precision: str, device: torch.device) -> torch.dtype | None:
    if precision == "auto":
        fast = device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
        return torch.bfloat16 if fast else None
    return {"float32": None, "bf16": torch.bfloat16, "fp16": torch.float16}[precision]


def memory_format(model: nn.Module) -> torch.memory_format:
    """A user's module may call `view`, which channels-last tensors break."""
    return torch.channels_last if isinstance(model, Net) else torch.preserve_format


@contextmanager
def placed(model: nn.Module, device: torch.device) -> Iterator[None]:
    """Puts the model on `device` in its fastest layout, and afterwards back as it was."""
    home = next((tensor.device for tensor in model.state_dict().values()), device)
    model.to(device, memory_format=memory_format(model))  # type: ignore[call-overload]
    try:
        yield
    finally:
        layout = torch.contiguous_format if isinstance(model, Net) else torch.preserve_format
        model.to(home, memory_format=layout)  # type: ignore[call-overload]


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """Eval mode, no gradients and full float32. Each layer gets its own mode back."""
    modes = {layer: layer.training for layer in model.modules()}
    model.eval()
    try:
        with torch.no_grad(), full_float32():
            yield
    finally:
        for layer, training in modes.items():
            layer.training = training


def generator_of(device: torch.device) -> torch.Generator:
    on_gpu = device.type == "cuda"
    return torch.cuda.default_generators[device.index] if on_gpu else torch.default_generator


@contextmanager
def overriding(owner: Any, name: str, value: Any) -> Iterator[None]:
    before = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, before)


@contextmanager
def full_float32() -> Iterator[None]:
    """cuDNN rounds float32 to TF32 by default, which breaks agreement with TensorFlow."""
    backends: Any = torch.backends
    cudnn, onednn = backends.cudnn, backends.mkldnn
    owners = cudnn.conv, cudnn.rnn, backends.cuda.matmul, onednn.conv, onednn.matmul
    before, level = {owner: owner.fp32_precision for owner in owners}, "highest"
    # It refuses to answer once only the newer switches were set.
    with suppress(RuntimeError), warnings.catch_warnings(action="ignore"):
        level = torch.get_float32_matmul_precision()
    # The older switches set the newer ones too. The reverse leaves PyTorch in a state it refuses.
    _set_older_switches(False, "highest")
    onednn.conv.fp32_precision = "ieee"
    try:
        yield
    finally:
        _set_older_switches(before[cudnn.conv] == "tf32", level)
        for owner, precision in before.items():
            owner.fp32_precision = precision


def _set_older_switches(cudnn_tf32: bool, matmul_level: str) -> None:
    with warnings.catch_warnings(action="ignore"):  # torch 2.9 calls them deprecated.
        torch.backends.cudnn.allow_tf32 = cudnn_tf32
        torch.set_float32_matmul_precision(matmul_level)


@contextmanager
def explaining_memory(cure: str) -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        if isinstance(error, torch.OutOfMemoryError) or "can't allocate memory" in str(error):
            raise TrainingError(f"Out of memory. {cure}") from error
        raise
