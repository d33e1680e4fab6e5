"""A net's training form on PyTorch's operators. The result shares the net's variables and modes."""

from torch import Tensor, nn

from torchslim.fast.rewriting import pool_then_pointwise, with_children
from torchslim.nets.containers import Container
from torchslim.nets.layers import Conv2d, Layer, convolve
from torchslim.nets.net import Net


def training_form(layer: nn.Module) -> nn.Module:
    if pair := pool_then_pointwise(layer):
        return _PoolAfter(*pair)
    return with_children(layer, training_form) if isinstance(layer, Container | Net) else layer


class _PoolAfter(Layer):
    def __init__(self, pool: Layer, conv: Conv2d) -> None:
        super().__init__()
        self.pool, self.conv = pool, conv

    def forward(self, x: Tensor) -> Tensor:
        conv = self.conv
        return conv.finish(self.pool(convolve(x, conv.weight, conv.bias, conv.window, conv.groups)))
