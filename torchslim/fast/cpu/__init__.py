"""Kernels for x86 processors, written in Python and compiled by Numba, as Triton's are for a GPU.

They work on float32 maps that are channels last, and run on PyTorch's own threads. Importing any
module of this package imports Numba, so callers first ask `serves`.
"""

import functools
import importlib
import logging

import torch
from torch import Tensor
from torch.utils._python_dispatch import is_in_torch_dispatch_mode

log = logging.getLogger(__name__)


def serves(x: Tensor) -> bool:
    """Whether the kernels can take `x`, with no compiler or tracer that must see the work."""
    if torch.compiler.is_compiling() or torch.jit.is_tracing() or is_in_torch_dispatch_mode():
        return False
    is_plain = type(x) is Tensor and x.is_cpu and x.dtype == torch.float32
    if torch.is_autocast_enabled("cpu"):
        is_plain = (
            is_plain and torch.get_autocast_dtype("cpu") == torch.bfloat16 and _leads_in_bf16()
        )
    return is_plain and x.ndim == 4 and x.numel() > 0 and _is_addressable(x) and is_available()


def _is_addressable(x: Tensor) -> bool:
    try:
        return x.data_ptr() % x.itemsize == 0
    except RuntimeError:  # Under `vmap` it has no address.
        return False


@functools.cache
def is_available() -> bool:
    """Whether the kernels run here. If not, PyTorch's operators give the same results."""
    if torch.backends.cpu.get_cpu_capability() not in ("AVX2", "AVX512"):
        return False
    try:
        return importlib.import_module(f"{__name__}.launch").works()
    except Exception as error:  # A compiler raises anything.
        log.warning("Running without the fast CPU kernels: %s", error)
        return False


@functools.cache
def _leads_in_bf16() -> bool:
    """Whether the processor has AVX-512's bf16 product, and no AMX, which only PyTorch uses."""
    if not is_available() or torch.backends.cpu.get_cpu_capability() != "AVX512":
        return False
    features = importlib.import_module(f"{__name__}.launch").target_features()
    return "avx512bf16" in features and "amx-bf16" not in features
