"""MobileNet v3 (Howard et al., "Searching for MobileNetV3", 2019)."""

from dataclasses import replace

from torchslim.nets import blueprint as bp
from torchslim.nets.blueprint import Blueprint
from torchslim.nets.mobilenet_parts import Block, Builder, numbered

RE, HS, SE, NO = "relu", "hardswish", True, False

# Kernel, expanded width, output width, squeeze-excite, activation, stride.
_ROWS = {
    "large": (
        (3, 16, 16, NO, RE, 1),
        (3, 64, 24, NO, RE, 2),
        (3, 72, 24, NO, RE, 1),
        (5, 72, 40, SE, RE, 2),
        (5, 120, 40, SE, RE, 1),
        (5, 120, 40, SE, RE, 1),
        (3, 240, 80, NO, HS, 2),
        (3, 200, 80, NO, HS, 1),
        (3, 184, 80, NO, HS, 1),
        (3, 184, 80, NO, HS, 1),
        (3, 480, 112, SE, HS, 1),
        (3, 672, 112, SE, HS, 1),
        (5, 672, 160, SE, HS, 2),
        (5, 960, 160, SE, HS, 1),
        (5, 960, 160, SE, HS, 1),
    ),
    "small": (
        (3, 16, 16, SE, RE, 2),
        (3, 72, 24, NO, RE, 2),
        (3, 88, 24, NO, RE, 1),
        (5, 96, 40, SE, HS, 2),
        (5, 240, 40, SE, HS, 1),
        (5, 240, 40, SE, HS, 1),
        (5, 120, 48, SE, HS, 1),
        (5, 144, 48, SE, HS, 1),
        (5, 288, 96, SE, HS, 2),
        (5, 576, 96, SE, HS, 1),
        (5, 576, 96, SE, HS, 1),
    ),
}
_LAST_WIDTHS = {"large": (960, 1280), "small": (576, 1024)}


def describe(
    num_classes: int,
    size: str,
    minimalistic: bool = False,
    *,
    dropout_keep_prob: float = 0.8,
    depth_multiplier: float = 1.0,
    finegrain_classification_mode: bool = False,
    output_stride: int | None = None,
    use_explicit_padding: bool = False,
    batch_norm_scale: bool = True,
) -> Blueprint:
    widths = depth_multiplier, finegrain_classification_mode
    net = Builder(*widths, output_stride, use_explicit_padding, batch_norm_scale)
    blocks, inputs, outer = [], 16, RE if minimalistic else HS
    for kernel, expanded, width, excites, activation, stride in _ROWS[size]:
        block, inputs = Block(kernel, expanded / inputs, width, stride, activation, excites), width
        blocks.append(
            block._replace(kernel=3, activation=RE, excites=NO) if minimalistic else block
        )
    before_pool, after_pool = _LAST_WIDTHS[size]
    biased = replace(net.style, norm=None, activation=outer)
    *body, pool, last = numbered(
        [
            *net.trunk(16, outer, blocks),
            net.pointwise("Conv_1", net.width(before_pool), outer),
            bp.mean_pool("AvgPool2D"),
            bp.conv(biased, "Conv_2", 1, net.width(after_pool, last=True)),
        ]
    )
    head = bp.conv_logits(net.style, bp.dropout("Dropout", dropout_keep_prob), num_classes)
    return Blueprint(body, [pool, last.tap("global_pool")], [head])
