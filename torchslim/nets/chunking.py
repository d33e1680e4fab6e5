"""Takes a batch through layers on a CPU a few images at a time, while its maps are large.

Small activations stay in the processor's cache, and in memory that the allocator has kept.
"""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from torchslim.nets.containers import Chain
from torchslim.nets.layers import Layer
from torchslim.nets.window import Shape

_CHUNK_BYTES = 4 << 20  # For each thread.
_GROWTH, _LARGEST_CHUNK = 2, 64

_MOST_PLANS = 64

Tiers = list[tuple[int, slice]]  # Runs of layers, each with how many images it takes at once.


class Chunking:
    """Runs layers in which no image affects another. It keeps a plan for each input size."""

    def __init__(self) -> None:
        self._plans: dict[tuple[Shape, int, int], Tiers] = {}

    def run(self, layers: Sequence[Layer], images: Tensor) -> Any:
        """The last layer's result. Maps come out channels last."""
        key = Shape(*images.shape[1:]), len(layers), torch.get_num_threads()
        if (tiers := self._plans.get(key)) is None:
            prime_allocator()
            if len(self._plans) >= _MOST_PLANS:
                self._plans.clear()
            tiers = self._plans[key] = _plan(layers, key[0])
        if len(images) <= tiers[0][0]:  # No tier would split it.
            tiers = [(tiers[0][0], slice(None))]
        return _run(layers, tiers, images)


def _plan(layers: Sequence[Layer], shape: Shape) -> Tiers:
    """The number of images at a time only ever grows."""
    sizes = list(itertools.accumulate(layers, lambda s, each: each.output_shape(s), initial=shape))
    peaks = [_peak(layer, size) for layer, size in zip(layers, sizes, strict=False)]
    budget, tiers = _CHUNK_BYTES * torch.get_num_threads(), Tiers()
    for n in range(len(layers)):
        image_bytes, chunk = max(peaks[n:]) * torch.float32.itemsize, 1
        while _GROWTH * chunk * image_bytes <= budget and chunk < _LARGEST_CHUNK:
            chunk *= _GROWTH
        start = tiers.pop()[1].start if tiers and tiers[-1][0] == chunk else n
        tiers.append((chunk, slice(start, n + 1)))
    return tiers


def _peak(layer: Layer, shape: Shape) -> int:
    """The values in the largest map of a layer. MobileNet's are inside its blocks."""
    peak = max(math.prod(shape), math.prod(layer.output_shape(shape)))
    if isinstance(layer, Chain) and type(layer).output_shape is Chain.output_shape:
        for part in layer:
            peak, shape = max(peak, _peak(part, shape)), part.output_shape(shape)
    return peak


def _run(layers: Sequence[Layer], tiers: Tiers, images: Tensor) -> Any:
    *earlier, (chunk, span) = tiers
    results = []
    for x in images.split(chunk):
        x = _run(layers, earlier, x) if earlier else channels_last(x)
        for layer in layers[span]:
            x = layer(x)
        results.append(x)
    return joined(results)


def joined(results: Sequence[Any]) -> Any:
    """The results of some parts of a batch, as one. NASNet's cells give pairs."""
    return pytree.tree_map(lambda *xs: torch.cat(xs), *results) if len(results) > 1 else results[0]


def channels_last(x: Tensor) -> Tensor:
    """A batch of maps in that layout. Unlike `contiguous`, this also works under `vmap`."""
    return x.permute(0, 2, 3, 1).contiguous().permute(0, 3, 1, 2) if x.ndim == 4 else x


def prime_allocator() -> None:
    """glibc keeps freed blocks up to the size of the largest that it has seen freed, 32 MB at most.
    The pages of this one are never touched, so it costs nothing, and it changes no setting."""
    torch.empty(31 << 20, dtype=torch.uint8, device="cpu")
