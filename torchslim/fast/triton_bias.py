# mypy: allow-untyped-defs
# Triton reads a kernel's annotations itself, and knows only its own.
"""What follows a convolution with no batch norm, in one pass: its bias, a sum and a clamp.

In the kernels, a map has M rows of C channels, and a program takes tiles of BM by BC.
"""

from typing import Any

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from torchslim.fast.rewriting import UNBOUNDED, Bounds, first_order, new_map
from torchslim.fast.triton_maps import Tiling, clamp, load_tile, pixel_rows, store_tile
from torchslim.nets import layers
from torchslim.nets.window import Window


@triton.jit(do_not_specialize=["M"])
def add_bias(
    x, x_stride, plus, plus_stride, bias, out, low, high, M, C,
    ADDS: tl.constexpr, BM: tl.constexpr, BC: tl.constexpr,
):  # fmt: skip
    blocks = tl.cdiv(C, BC)
    columns = tl.program_id(0) % blocks * BC + tl.arange(0, BC)
    rows = tl.program_id(0) // blocks * BM + tl.arange(0, BM)
    mask = (rows < M)[:, None] & (columns < C)[None, :]
    y = load_tile(x, x_stride, rows, columns, mask)
    y += tl.load(bias + columns, columns < C, 0.0)[None, :]
    if ADDS:
        y += load_tile(plus, plus_stride, rows, columns, mask)
    store_tile(out, C, rows, columns, clamp(y, low, high), mask)


@triton.jit(do_not_specialize=["M", "P"])
def pass_gradient(
    y, grad, grad_stride, out, parts, low, high, M, C, P, BM: tl.constexpr, BC: tl.constexpr
):
    """Writes the gradient where the clamp lets it through, and its sum for each channel."""
    columns, part = tl.program_id(0) * BC + tl.arange(0, BC), tl.program_id(1)
    total = tl.zeros((BM, BC), tl.float32)
    for start in range(part * BM, M, P * BM):
        rows = start + tl.arange(0, BM)
        mask = (rows < M)[:, None] & (columns < C)[None, :]
        result = load_tile(y, C, rows, columns, mask)
        incoming = load_tile(grad, grad_stride, rows, columns, mask)
        passed = tl.where((result <= low) | (result >= high), 0.0, incoming)
        store_tile(out, C, rows, columns, passed, mask)
        total += passed
    tl.store(parts + part * C + columns, tl.sum(total, 0), columns < C)


class _AddBias(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, bias: Tensor, plus: Tensor | None, bounds: Bounds) -> Tensor:
        if plus is not None and plus.shape != x.shape:
            raise RuntimeError("Maps of different sizes cannot be added.")
        y, rows = new_map(x, *x.shape[1:]), pixel_rows(x)
        added, t = rows if plus is None else pixel_rows(plus), Tiling(*rows.shape)
        maps = rows, rows.stride(0), added, added.stride(0)
        add_bias[t.tiles](*maps, bias, y, *bounds, *rows.shape, plus is not None, t.height, t.width)
        ctx.save_for_backward(None if bounds == UNBOUNDED else y)
        ctx.bounds = bounds
        return y

    @staticmethod
    @first_order
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (y,), rows = ctx.saved_tensors, pixel_rows(grad)
        if y is None:
            return grad, rows.sum(0, dtype=torch.float32), grad, None
        passed, t = new_map(y, *y.shape[1:]), Tiling(*rows.shape)
        parts = y.new_empty(t.parts, y.shape[1], dtype=torch.float32)
        sizes = *rows.shape, t.parts, t.height // 2, t.width
        pass_gradient[t.blocks, t.parts](
            y, rows, rows.stride(0), passed, parts, *ctx.bounds, *sizes
        )
        return passed, parts.sum(0), passed if ctx.needs_input_grad[2] else None, None


def convolve(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    window: Window,
    groups: int,
    plus: Tensor | None = None,
    bounds: Bounds = UNBOUNDED,
) -> Tensor:
    """Gives what `rewriting.convolve_and_clamp` does. The convolution itself is cuDNN's."""
    if groups == 1 and (spare := -x.shape[1] % 8):
        # cuDNN's tensor-core kernels want the input's channels in eights.
        x, weight = (F.pad(each, (0, 0, 0, 0, 0, spare)) for each in (x, weight))
    if plus is None and bounds == UNBOUNDED:
        return layers.convolve(x, weight, bias, window, groups)
    bias = weight.new_zeros(len(weight)) if bias is None else bias
    return _AddBias.apply(layers.convolve(x, weight, None, window, groups), bias, plus, bounds)
