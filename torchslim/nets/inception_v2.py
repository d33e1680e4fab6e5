"""Inception v2 (Ioffe and Szegedy, "Batch Normalization", 2015)."""

from torchslim.nets import blueprint as bp
from torchslim.nets.blueprint import Blueprint, Spec
from torchslim.nets.inception_parts import Convs, inception_norm, mixed, reduce, short_stem, smooth
from torchslim.nets.initializers import TruncatedNormal, variance_scaling
from torchslim.nets.layers import SeparableConv2d, Style
from torchslim.nets.window import SAME, Window

Widths = tuple[int, int]  # Of the 1x1 that starts a branch, and of the 3x3s after it.


def describe(
    num_classes: int,
    *,
    dropout_keep_prob: float = 0.8,
    depth_multiplier: float = 1.0,
    min_depth: int = 16,
    use_separable_conv: bool = True,
    global_pool: bool = False,
    spatial_squeeze: bool = True,
    batch_norm_scale: bool = False,
) -> Blueprint:
    style = Style(inception_norm(batch_norm_scale), initializer=variance_scaling)
    conv = Convs(style, bp.scaled_width(depth_multiplier, min_depth))
    narrow, project = (conv.styled(initializer=TruncatedNormal(s)) for s in (0.09, 0.1))

    def block(tag: str, one: int, three: Widths, double: Widths, pooled: int) -> Spec:
        pool = bp.max_pool("MaxPool_0a_3x3", 3, 1, SAME) if tag == "5c" else smooth()
        return mixed(
            tag,
            [conv("0a", 1, one)],
            [narrow("0a", 1, three[0]), conv("0b", 3, three[1])],
            [narrow("0a", 1, double[0]), conv("0b", 3, double[1]), conv("0c", 3, double[1])],
            [pool, project("0b", 1, pooled)],
        )

    def halve(tag: str, three: Widths, double: Widths) -> Spec:
        return mixed(
            tag,
            [narrow("0a", 1, three[0]), conv("1a", 3, three[1], 2)],
            [narrow("0a", 1, double[0]), conv("0b", 3, double[1]), conv("1a", 3, double[1], 2)],
            [reduce(2, SAME)],
        )

    first = conv.styled(initializer=TruncatedNormal(1.0))("1a", 7, 64, 2)
    if use_separable_conv:
        plain, width = Style(initializer=TruncatedNormal(1.0), regularized=()), conv.width(64)
        arguments = min(width // 3, 8), width, Window((7, 7), 2), plain
        first = Spec(first.name, lambda shape: SeparableConv2d(shape.channels, *arguments))
    body = [
        *short_stem(first, project("2b", 1, 64), conv("2c", 3, 192)),
        block("3b", 64, (64, 64), (64, 96), 32),
        block("3c", 64, (64, 96), (64, 96), 64),
        halve("4a", (128, 160), (64, 96)),
        block("4b", 224, (64, 96), (96, 128), 128),
        block("4c", 192, (96, 128), (96, 128), 128),
        block("4d", 160, (128, 160), (128, 160), 96),
        block("4e", 96, (128, 192), (160, 192), 96),
        halve("5a", (128, 192), (192, 256)),
        block("5b", 352, (192, 320), (160, 224), 128),
        block("5c", 352, (192, 320), (192, 224), 128),
    ]
    dropout = bp.dropout("Dropout_1b", dropout_keep_prob).tap("PreLogits")
    head = bp.conv_logits(style, dropout, num_classes, spatial_squeeze)
    return Blueprint(body, [bp.final_pool(7, global_pool)], [head])
