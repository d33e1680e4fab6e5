"""MobileNet v2 (Sandler et al., "Inverted Residuals and Linear Bottlenecks", 2018)."""

from torchslim.nets import blueprint as bp
from torchslim.nets.activations import Activation
from torchslim.nets.blueprint import Blueprint
from torchslim.nets.mobilenet_parts import Block, Builder, numbered

# Expansion, width, repeats, and the first repeat's stride.
_ROWS = (
    (1, 16, 1, 1),
    (6, 24, 2, 2),
    (6, 32, 3, 2),
    (6, 64, 4, 2),
    (6, 96, 3, 1),
    (6, 160, 3, 2),
    (6, 320, 1, 1),
)


def describe(
    num_classes: int,
    *,
    dropout_keep_prob: float = 0.8,
    depth_multiplier: float = 1.0,
    finegrain_classification_mode: bool = False,
    min_depth: int = 8,
    divisible_by: int = 8,
    activation_fn: Activation = "relu6",
    output_stride: int | None = None,
    use_explicit_padding: bool = False,
    batch_norm_scale: bool = True,
) -> Blueprint:
    widths = depth_multiplier, finegrain_classification_mode
    net = Builder(
        *widths, output_stride, use_explicit_padding, batch_norm_scale, divisible_by, min_depth
    )
    blocks = [
        Block(3, expansion, width, 1 if repeat else stride, activation_fn)
        for expansion, width, repeats, stride in _ROWS
        for repeat in range(repeats)
    ]
    last = net.pointwise("Conv_1", net.width(1280, last=True), activation_fn)
    head = bp.conv_logits(net.style, bp.dropout("Dropout", dropout_keep_prob), num_classes)
    return Blueprint(
        numbered([*net.trunk(32, activation_fn, blocks), last]), [bp.mean_pool().tap()], [head]
    )
