"""The ways in which slim's nets combine layers. A child's name is its variable scope."""

from collections.abc import Iterable, Iterator
from typing import cast

import torch
from torch import Tensor

from torchslim.nets.layers import Layer
from torchslim.nets.window import Shape


class Container(Layer):
    def __init__(self, layers: Iterable[tuple[str, Layer]]) -> None:
        super().__init__()
        for name, layer in layers:
            self.add_module(name, layer)

    def __iter__(self) -> Iterator[Layer]:
        return iter(cast(Iterable[Layer], self._modules.values()))


class Chain(Container):
    """One after another."""

    def forward(self, x: Tensor) -> Tensor:
        for layer in self:
            x = layer(x)
        return x

    def output_shape(self, shape: Shape) -> Shape:
        for layer in self:  # A user may have put a layer of PyTorch's in, most often as the head.
            shape = layer.output_shape(shape) if isinstance(layer, Layer) else shape
        return shape

    def up_to(self, end_point: str) -> Layer | None:
        if end_point in self.end_point_names:
            return self
        before: list[tuple[str, Layer]] = []
        for name, layer in zip(self._modules, self, strict=True):
            if isinstance(layer, Layer) and (part := layer.up_to(end_point)) is not None:
                return Chain([*before, (name, part)])
            before.append((name, layer))
        return None


class Branches(Container):
    """Side by side on one input, joined along the channels."""

    def forward(self, x: Tensor) -> Tensor:
        return torch.cat([branch(x) for branch in self], 1)

    def output_shape(self, shape: Shape) -> Shape:
        return joined_shape(branch.output_shape(shape) for branch in self)


class Fork(Container):
    """A chain whose last two layers run side by side."""

    def forward(self, x: Tensor) -> Tensor:
        *stem, left, right = self
        for layer in stem:
            x = layer(x)
        return torch.cat([left(x), right(x)], 1)

    def output_shape(self, shape: Shape) -> Shape:
        *stem, left, right = self
        for layer in stem:
            shape = layer.output_shape(shape)
        return joined_shape([left.output_shape(shape), right.output_shape(shape)])


def joined_shape(shapes: Iterable[Shape]) -> Shape:
    channels, heights, widths = zip(*shapes, strict=True)
    return Shape(sum(channels), min(heights), min(widths))
