"""Inception v1, or GoogLeNet (Szegedy et al., "Going Deeper with Convolutions", 2014)."""

from dataclasses import replace

from torchslim.nets import blueprint as bp
from torchslim.nets.blueprint import Blueprint, Spec
from torchslim.nets.inception_parts import Convs, inception_norm, mixed, short_stem
from torchslim.nets.initializers import TruncatedNormal, variance_scaling
from torchslim.nets.layers import Style
from torchslim.nets.window import SAME


def describe(
    num_classes: int,
    *,
    dropout_keep_prob: float = 0.8,
    global_pool: bool = False,
    spatial_squeeze: bool = True,
    batch_norm_scale: bool = False,
) -> Blueprint:
    style = Style(inception_norm(batch_norm_scale), initializer=TruncatedNormal(0.01))
    conv = Convs(style)

    def block(
        tag: str, one: int, three: tuple[int, int], five: tuple[int, int], pooled: int
    ) -> Spec:
        return mixed(
            tag,
            [conv("0a", 1, one)],
            [conv("0a", 1, three[0]), conv("0b", 3, three[1])],
            # slim has 3x3 where the paper has 5x5, and misnames one of them.
            [conv("0a", 1, five[0]), conv("0a" if tag == "5b" else "0b", 3, five[1])],
            [bp.max_pool("MaxPool_0a_3x3", 3, 1, SAME), conv("0b", 1, pooled)],
        )

    body = [
        *short_stem(conv("1a", 7, 64, 2), conv("2b", 1, 64), conv("2c", 3, 192)),
        block("3b", 64, (96, 128), (16, 32), 32),
        block("3c", 128, (128, 192), (32, 96), 64),
        bp.max_pool("MaxPool_4a_3x3", 3, 2, SAME).tap(),
        block("4b", 192, (96, 208), (16, 48), 64),
        block("4c", 160, (112, 224), (24, 64), 64),
        block("4d", 128, (128, 256), (24, 64), 64),
        block("4e", 112, (144, 288), (32, 64), 64),
        block("4f", 256, (160, 320), (32, 128), 128),
        bp.max_pool("MaxPool_5a_2x2", 2, 2, SAME).tap(),
        block("5b", 256, (160, 320), (32, 128), 128),
        block("5c", 384, (192, 384), (48, 128), 128),
    ]
    pool = bp.mean_pool() if global_pool else bp.avg_pool("AvgPool_0a_7x7", 7, 1)
    head = bp.conv_logits(
        replace(style, initializer=variance_scaling),
        bp.dropout("Dropout_0b", dropout_keep_prob),
        num_classes,
        spatial_squeeze,
        "Conv2d_0c_1x1",
    )
    return Blueprint(body, [pool.tap()], [head])
