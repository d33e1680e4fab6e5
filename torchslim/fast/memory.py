"""Keeps freed activations in the process, so that each step does not fault them in again."""

import ctypes
import platform
from collections.abc import Iterator
from contextlib import contextmanager

import torch

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_MMAP_MAX = -1, -3, -4


@contextmanager
def reusing_memory() -> Iterator[None]:
    """glibc gives large blocks straight back to the system. Other allocators are left alone."""
    if platform.libc_ver()[0] != "glibc":
        yield
        return
    libc = ctypes.CDLL(None)
    libc.mallopt(_M_MMAP_MAX, 0)
    libc.mallopt(_M_TRIM_THRESHOLD, -1)
    try:
        yield
    finally:  # To where glibc's own adjustment ends up in a program that frees large blocks.
        libc.mallopt(_M_MMAP_MAX, 65536)
        libc.mallopt(_M_MMAP_THRESHOLD, 32 << 20)
        libc.mallopt(_M_TRIM_THRESHOLD, 64 << 20)
        libc.malloc_trim(0)


def prime_allocator() -> None:
    """glibc keeps freed blocks up to the size of the largest that it has seen freed, 32 MB at most.
    The pages of this one are never touched, so it costs nothing, and it changes no setting."""
    torch.empty(31 << 20, dtype=torch.uint8, device="cpu")
