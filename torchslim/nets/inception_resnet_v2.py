"""Inception-ResNet-v2 (Szegedy et al., "Inception-v4, Inception-ResNet...", 2016)."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from torchslim.errors import UsageError
from torchslim.nets import blueprint as bp
from torchslim.nets.activations import Activation, activation_module
from torchslim.nets.blueprint import Blueprint, Kernel, Spec
from torchslim.nets.containers import Container, joined_shape
from torchslim.nets.inception_parts import (
    Branch,
    Convs,
    aux_head,
    build_branches,
    inception_norm,
    mixed,
    named,
    reduce,
    smooth,
    stem,
)
from torchslim.nets.layers import Layer, Style
from torchslim.nets.window import SAME, VALID, Shape


class ScaledResidual(Container):
    """Adds the joined branches, projected back to the input's width and scaled, to the input."""

    def __init__(
        self, layers: Sequence[tuple[str, Layer]], scale: float, activation: Activation
    ) -> None:
        super().__init__(layers)
        self.branch_count, self.scale = len(layers) - 1, scale
        self.activation = activation_module(activation)

    def parts(self) -> list[Layer]:
        """The branches, then the projection."""
        return list(self)[: self.branch_count + 1]

    def forward(self, x: Tensor) -> Tensor:
        *branches, project = self.parts()
        return self.add(x, project(torch.cat([branch(x) for branch in branches], 1)))

    def add(self, x: Tensor, residual: Tensor) -> Tensor:
        x = torch.add(x, residual, alpha=self.scale)
        return x if self.activation is None else self.activation(x)


def describe(
    num_classes: int,
    *,
    dropout_keep_prob: float = 0.8,
    create_aux_logits: bool = True,
    aux_kernel_size: Kernel | None = None,
    activation_fn: Activation = "relu",
    conv_activation_fn: Activation = "relu",
    output_stride: int = 16,
    align_feature_maps: bool = False,
    batch_norm_scale: bool = False,
) -> Blueprint:
    """Lays out Inception-ResNet-v2.

    As in slim, `activation_fn` follows the residual sums. `conv_activation_fn` is the
    arg scope's, which follows the convolutions.
    """
    if output_stride not in (8, 16):
        raise UsageError(f"output_stride must be 8 or 16, not {output_stride}.")
    style = Style(inception_norm(batch_norm_scale), conv_activation_fn)
    style = replace(style, regularized=("weight", "bias"))
    conv, atrous = Convs(style), Convs(style, rate=16 // output_stride)
    edge, stride = SAME if align_feature_maps else VALID, output_stride // 8

    def unit(name: str, scale: float, activation: Activation, branches: Sequence[Branch]) -> Spec:
        def make(shape: Shape) -> Layer:
            built = build_branches(branches, shape)
            joined = joined_shape(branch.output_shape(shape) for _, branch in built)
            project = bp.conv(bp.linear(style), "Conv2d_1x1", 1, shape.channels).build(joined)
            return ScaledResidual([*built, ("Conv2d_1x1", project)], scale, activation)

        return Spec(name, make)

    def repeat(scope: str, name: str, count: int, scale: float, branches: Sequence[Branch]) -> Spec:
        units = (unit(f"{name}_{n + 1}", scale, activation_fn, branches) for n in range(count))
        return bp.chain(scope, *units)

    block35 = [
        [conv("", 1, 32)],
        [conv("0a", 1, 32), conv("0b", 3, 32)],
        [conv("0a", 1, 32), conv("0b", 3, 48), conv("0c", 3, 64)],
    ]
    block17 = [
        [conv("", 1, 192)],
        [conv("0a", 1, 128), atrous("0b", (1, 7), 160), atrous("0c", (7, 1), 192)],
    ]
    block8 = [
        [conv("", 1, 192)],
        [conv("0a", 1, 192), conv("0b", (1, 3), 224), conv("0c", (3, 1), 256)],
    ]
    body = [
        *stem(conv, edge),
        mixed(
            "5b",
            [conv("", 1, 96)],
            [conv("0a", 1, 48), conv("0b", 5, 64)],
            [conv("0a", 1, 64), conv("0b", 3, 96), conv("0c", 3, 96)],
            [smooth(), conv("0b", 1, 64)],
        ),
        repeat("Repeat", "block35", 10, 0.17, block35),
        mixed(
            "6a",
            [conv("1a", 3, 384, stride, edge)],
            [conv("0a", 1, 256), conv("0b", 3, 256), conv("1a", 3, 384, stride, edge)],
            [reduce(stride, edge)],
        ),
        repeat("Repeat_1", "block17", 20, 0.10, block17).tap("PreAuxLogits"),
    ]
    if output_stride == 8:  # slim defines nothing further at this stride.
        return Blueprint(body, neck=[], head=[])
    body += [
        mixed(
            "7a",
            [conv("0a", 1, 256), conv("1a", 3, 384, 2, edge)],
            [conv("0a", 1, 256), conv("1a", 3, 288, 2, edge)],
            [conv("0a", 1, 256), conv("0b", 3, 288), conv("1a", 3, 320, 2, edge)],
            [reduce(2, edge)],
        ),
        repeat("Repeat_2", "block8", 9, 0.20, block8),
        unit("Block8", 1.0, None, block8),
        conv("7b", 1, 1536).tap(),
    ]
    classify = bp.dense(bp.linear(style), "Logits", num_classes)

    def aux_rest(kernel: Kernel) -> list[Spec]:
        return [named("Conv2d_2a_5x5", conv("2a", kernel, 768, 1, VALID)), bp.flatten(), classify]

    dropout = bp.dropout("Dropout", dropout_keep_prob).tap("PreLogitsFlatten")
    return Blueprint(
        body,
        neck=[bp.mean_pool().tap()],
        head=[bp.chain("Logits", bp.flatten(), dropout, classify).tap()],
        aux=("Repeat_1", aux_head(conv, aux_kernel_size, aux_rest)) if create_aux_logits else None,
    )
