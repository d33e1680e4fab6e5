"""The precision that the arithmetic runs in."""

import warnings
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from typing import Any

import torch
from torch import nn

_LARGE_NET = 10_000_000  # Parameters.


def autocast_dtype(precision: str, device: torch.device) -> torch.dtype | None:
    """The 16-bit type that `--precision` asks for on this device; None for float32."""
    if precision == "auto":
        fast = device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
        return torch.bfloat16 if fast else None
    return {"float32": None, "bf16": torch.bfloat16, "fp16": torch.float16}[precision]


def frozen_dtype(precision: str, device: torch.device, model: nn.Module) -> torch.dtype | None:
    """The same for frozen layers that feed a head. A large net uses bf16 on a CPU that has it.

    A small one would gain little time, and MobileNet's features come out a tenth off in bf16.
    """
    is_native = getattr(torch.cpu, "_is_avx512_bf16_supported", bool)  # Emulating it is slower.
    is_large = sum(each.numel() for each in model.parameters()) > _LARGE_NET
    if precision == "auto" and device.type == "cpu" and is_large and is_native():
        return torch.bfloat16
    return autocast_dtype(precision, device)


def autocast(device: torch.device, dtype: torch.dtype | None) -> AbstractContextManager:
    """Mixed precision in `dtype`, if there is one."""
    # A CUDA graph would go on reading the cached casts of weights that have since changed.
    return torch.autocast(device.type, dtype, cache_enabled=False) if dtype else nullcontext()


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


@contextmanager
def full_float32() -> Iterator[None]:
    """Turns TF32 off. cuDNN rounds to it by default, which breaks agreement with TensorFlow."""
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
    with warnings.catch_warnings(action="ignore"):  # Some releases call them deprecated.
        torch.backends.cudnn.allow_tf32 = cudnn_tf32
        torch.set_float32_matmul_precision(matmul_level)
