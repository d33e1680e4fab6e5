# mypy: allow-untyped-defs
# Triton reads a kernel's annotations itself, and knows only its own.
"""Max and average pools with TensorFlow's padding, in Triton, on channels-last maps.

The backward pass gathers, so it needs no atomics. In the kernels, a K by K window moves by S over
an H by W map to make one of OH by OW. A program writes a tile of BM by BC, out of M by C.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from torchslim.fast.rewriting import first_order, new_map
from torchslim.fast.triton_maps import Tiling, pixel_rows
from torchslim.nets.layers import MaxPool, Pool
from torchslim.nets.window import Shape

_TILE = 1024
_SIZES = ["M", "H", "W", "OH", "OW", "top", "left"]  # One compiled kernel serves every size.


@triton.jit
def _own_tile(M, C, H, W, BM: tl.constexpr, BC: tl.constexpr):
    """This program's rows and channels, each row's image, line and column, and the mask."""
    blocks = tl.cdiv(C, BC)
    channels = (tl.program_id(0) % blocks * BC + tl.arange(0, BC))[None, :]
    rows = (tl.program_id(0) // blocks * BM + tl.arange(0, BM))[:, None]
    mask = (rows < M) & (channels < C)
    return rows.to(tl.int64), channels, rows // (H * W), rows // W % H, rows % W, mask


@triton.jit
def _covered(place, pad, size, K: tl.constexpr, S: tl.constexpr):
    """How much of a window lies inside the map, along one axis."""
    return tl.minimum(place * S - pad + K, size) - tl.maximum(place * S - pad, 0)


@triton.jit(do_not_specialize=_SIZES)
def pool_forward(
    x, x_stride, y, winners, M, C, H, W, OH, OW, top, left,
    K: tl.constexpr, S: tl.constexpr, MAX: tl.constexpr, BM: tl.constexpr, BC: tl.constexpr,
):  # fmt: skip
    rows, channels, n, oh, ow, mask = _own_tile(M, C, OH, OW, BM, BC)
    absent: tl.constexpr = float("-inf") if MAX else 0.0
    result, winner = tl.full((BM, BC), absent, tl.float32), tl.zeros((BM, BC), tl.int32)
    for tap in tl.static_range(K * K):
        h, w = oh * S - top + tap // K, ow * S - left + tap % K
        inside = mask & (h >= 0) & (h < H) & (w >= 0) & (w < W)
        pixel = ((n * H + h) * W + w).to(tl.int64)
        value = tl.load(x + pixel * x_stride + channels, inside, absent).to(tl.float32)
        if MAX:
            better = (value > result) | (value != value)  # A NaN wins, as in PyTorch.
            result, winner = tl.where(better, value, result), tl.where(better, tap, winner)
        else:
            result += value
    if MAX:
        tl.store(winners + rows * C + channels, winner.to(tl.int8), mask)
    else:
        result /= _covered(oh, top, H, K, S) * _covered(ow, left, W, K, S)
    tl.store(y + rows * C + channels, result, mask)


@triton.jit(do_not_specialize=_SIZES)
def pool_backward(
    grad, grad_stride, out, winners, M, C, H, W, OH, OW, top, left,
    K: tl.constexpr, S: tl.constexpr, MAX: tl.constexpr, BM: tl.constexpr, BC: tl.constexpr,
):  # fmt: skip
    rows, channels, n, h, w, mask = _own_tile(M, C, H, W, BM, BC)
    reach: tl.constexpr = (K + S - 1) // S  # The windows that can hold a pixel, along one axis.
    total = tl.zeros((BM, BC), tl.float32)
    for window in tl.static_range(reach * reach):
        oh, ow = (h + top) // S - window // reach, (w + left) // S - window % reach
        down, across = h + top - oh * S, w + left - ow * S
        inside = mask & (oh >= 0) & (oh < OH) & (ow >= 0) & (ow < OW) & (down < K) & (across < K)
        pixel = ((n * OH + oh) * OW + ow).to(tl.int64)
        incoming = tl.load(grad + pixel * grad_stride + channels, inside, 0.0).to(tl.float32)
        if MAX:
            won = tl.load(winners + pixel * C + channels, inside, -1) == down * K + across
            total += tl.where(won, incoming, 0.0)
        else:
            covered = _covered(oh, top, H, K, S) * _covered(ow, left, W, K, S)
            total += incoming / tl.maximum(covered, 1)
    tl.store(out + rows * C + channels, total, mask)


def _launch(kernel: Any, source: Tensor, target: Tensor, winners: Tensor, geometry: Any) -> Tensor:
    source, (rows, channels) = pixel_rows(source), pixel_rows(target).shape
    t = Tiling(rows, channels, _TILE)
    kernel[t.tiles](
        source, source.stride(0), target, winners, rows, channels, *geometry, t.height, t.width
    )
    return target


class _Pool(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, layer: Pool) -> Tensor:
        window, is_max, ctx.shape = layer.window, isinstance(layer, MaxPool), Shape(*x.shape[1:])
        y = new_map(x, *layer.output_shape(ctx.shape))
        pads = window.pads(0, ctx.shape.height)[0], window.pads(1, ctx.shape.width)[0]
        ctx.winners = x.new_empty(y.numel() if is_max else 1, dtype=torch.int8)
        ctx.geometry = *x.shape[2:], *y.shape[2:], *pads, window.kernel[0], window.stride, is_max
        return _launch(pool_forward, x, y, ctx.winners, ctx.geometry)

    @staticmethod
    @first_order
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        out = new_map(grad, *ctx.shape)
        return _launch(pool_backward, grad, out, ctx.winners, ctx.geometry), None


def pool(layer: Pool, x: Tensor) -> Tensor:
    """Gives `layer(x)`. The zoo's pools all have square windows."""
    return _Pool.apply(x, layer)
