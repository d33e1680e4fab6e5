"""Compiles a kernel on first use, and runs it on PyTorch's threads.

A kernel is a function `(part, parts, ...)` that does one of `parts` shares of a job. Its other
arguments are integers, floats and named tuples of them, and their annotations say which. Nothing
checks an address inside a kernel, so each one has a wrapper that checks the tensors.
"""

import ctypes
import functools
import hashlib
import logging
import struct
import sys
import threading
import typing
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numba
import torch
from numba import types
from numba.core import event
from numba.core.registry import cpu_target
from torch import Tensor

from torchslim.fast.cpu.simd import LANES, copy, jit

log = logging.getLogger(__name__)

Address = int  # A tensor or None, as the kernel gets it.

_LIBRARY = {"win32": "torch_cpu.dll", "darwin": "libtorch_cpu.dylib"}.get(
    sys.platform, "libtorch_cpu.so"
)
# Part of PyTorch's stable C interface. Threads of our own would fight its threads for the cores.
_parallel_for = ctypes.CDLL(str(Path(torch.__file__).parent / "lib" / _LIBRARY)).torch_parallel_for
_parallel_for.argtypes = *[ctypes.c_int64] * 3, ctypes.c_void_p, ctypes.c_char_p
_local, _compiling = threading.local(), threading.Lock()


class Layout(NamedTuple):
    """The sizes of a batch of maps, and the floats from one image, row and pixel to the next."""

    images: int
    channels: int
    height: int
    width: int
    image_step: int
    row_step: int
    pitch: int


def layout_of(x: Tensor) -> Layout:
    (images, channels, height, width), (image_step, _, row_step, pitch) = x.shape, x.stride()
    if width == 1:  # PyTorch leaves any stride on an axis of length one.
        pitch = row_step if height > 1 else image_step if images > 1 else channels
    return Layout(images, channels, height, width, image_step, row_step, pitch)


def channels_last_layout(images: int, channels: int, height: int, width: int) -> Layout:
    return Layout(
        images, channels, height, width, height * width * channels, width * channels, channels
    )


def as_pixels(x: Tensor) -> Tensor:
    """`x` with each pixel's channels side by side, and all pixels equally far apart.

    A slice of the channels of a channels-last batch is so already, and is not copied.
    """
    if x.is_contiguous(memory_format=torch.channels_last):
        return x
    images, channels, height, width, image_step, row_step, pitch = layout_of(x)
    is_even = (height == 1 or row_step == width * pitch) and (
        images == 1 or image_step == height * width * pitch
    )
    is_even &= x.stride(1) == 1 and pitch >= channels
    return x if is_even else x.contiguous(memory_format=torch.channels_last)


def target_features() -> set[str]:
    """The instruction sets that kernels are compiled for, by LLVM's names."""
    _, _, features = cpu_target.target_context.codegen().magic_tuple()
    return {each[1:] for each in features.split(",") if each.startswith("+")}


def scratch(size: int) -> Tensor:
    """At least `size` floats, which the calling thread's next launch may overwrite."""
    if getattr(_local, "size", -1) < size:
        _local.floats, _local.size = torch.empty(size, dtype=torch.float32, device="cpu"), size
    return _local.floats


def bind(kernel: Callable[..., None], parts: int, *last: Any) -> Callable[..., None]:
    """Fixes a kernel's last arguments. The result takes the first ones, all tensors or None."""
    with _compiling:  # Or two threads might each compile it, and one's code be freed while in use.
        entry, formats = _compiled(kernel)
    count = len(formats) - len(last)
    fixed = struct.pack("".join(formats[count:]), *_numbers(last))
    pack, address = struct.Struct(f"{count}q{len(fixed)}s").pack, entry.address

    def run(*tensors: Tensor | None) -> None:
        addresses = [0 if each is None else each.data_ptr() >> 2 for each in tensors]
        if _parallel_for(0, parts, 1, address, pack(parts, *addresses, fixed)):
            raise RuntimeError(f"PyTorch could not start the kernel {kernel.__name__}.")

    run.keeps_alive = last  # type: ignore[attr-defined]
    return run


def launch(kernel: Callable[..., None], parts: int, *arguments: Any) -> None:
    bind(kernel, parts, *arguments)()


def works() -> bool:
    """Runs one small kernel, which shows whether these releases of Numba and PyTorch suit it."""
    if numba.config.DISABLE_JIT:
        return False
    source, target = torch.eye(2, LANES + 3, dtype=torch.float32, device="cpu")
    launch(_copy, 1, source, target, len(source))
    return torch.equal(source, target)


@jit
def _copy(part: int, parts: int, source: Address, target: Address, count: int) -> None:
    copy(source, target, count)


def _numbers(values: tuple) -> list[int | float]:
    numbers: list[int | float] = []
    for value in values:
        if type(value) is int:
            numbers.append(value)
        elif isinstance(value, tuple):
            numbers += _numbers(value)
        else:
            numbers.append(value.data_ptr() >> 2 if isinstance(value, Tensor) else value or 0)
    return numbers


def _format(kind: Any) -> str:
    """As `struct` writes it."""
    if isinstance(kind, types.BaseTuple):
        return "".join(map(_format, kind))
    return "d" if kind == types.float64 else "q"


def _numba_type(annotation: Any) -> Any:
    if annotation in (int, bool, float):
        return types.float64 if annotation is float else types.int64
    fields = typing.get_type_hints(annotation).values()
    return types.BaseTuple.from_types([*map(_numba_type, fields)], annotation)


@functools.cache
def _compiled(kernel: Callable[..., None]) -> tuple[Any, list[str]]:
    _, *annotations, _ = typing.get_type_hints(kernel).values()
    kinds = [*map(_numba_type, annotations)]
    formats = [*map(_format, kinds)]

    def entry(first: int, last: int, arguments: Any) -> None:
        for part in range(first, last):
            kernel(part, *arguments[0])

    # Numba names its cache file after the function, and would not notice a change to a helper.
    entry.__qualname__ = f"{kernel.__module__.rpartition('.')[2]}{kernel.__name__}_{_version()}"
    signature = types.void(types.int64, types.int64, types.CPointer(types.Tuple(kinds)))
    with event.install_listener("numba:compile", _Notice()):
        try:
            return numba.cfunc(signature, cache=True)(entry), formats
        except (RuntimeError, OSError):  # There is no folder in which it may write.
            return numba.cfunc(signature)(entry), formats


class _Notice(event.Listener):
    """Says why the first run after an install pauses."""

    is_given = False

    def on_start(self, _: Any) -> None:
        if not _Notice.is_given:
            log.warning("Compiling kernels for this processor, which later runs will reuse")
        _Notice.is_given = True

    def on_end(self, _: Any) -> None:
        pass


@functools.cache
def _version() -> str:
    sources = b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py")))
    return f"{LANES}_{hashlib.sha256(sources).hexdigest()[:12]}"
