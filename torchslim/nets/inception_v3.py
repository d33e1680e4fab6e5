"""Inception v3 (Szegedy et al., "Rethinking the Inception Architecture", 2015)."""

from dataclasses import replace

from torchslim.nets import blueprint as bp
from torchslim.nets.blueprint import Blueprint, Kernel, Spec
from torchslim.nets.inception_parts import (
    Convs,
    aux_head,
    fork,
    inception_norm,
    mixed,
    named,
    reduce,
    smooth,
    stem,
)
from torchslim.nets.initializers import TruncatedNormal, variance_scaling
from torchslim.nets.layers import Style
from torchslim.nets.window import VALID


def describe(
    num_classes: int,
    *,
    dropout_keep_prob: float = 0.8,
    create_aux_logits: bool = True,
    aux_kernel_size: Kernel | None = None,
    depth_multiplier: float = 1.0,
    min_depth: int = 16,
    global_pool: bool = False,
    spatial_squeeze: bool = True,
    batch_norm_scale: bool = False,
) -> Blueprint:
    style = Style(inception_norm(batch_norm_scale), initializer=variance_scaling)
    conv = Convs(style, bp.scaled_width(depth_multiplier, min_depth))

    def aux_rest(kernel: Kernel) -> list[Spec]:
        last = bp.linear(replace(style, initializer=TruncatedNormal(0.001)))
        return [
            conv.styled(initializer=TruncatedNormal(0.01))("2a", kernel, 768, 1, VALID),
            bp.conv(last, "Conv2d_2b_1x1", 1, num_classes),
            *bp.squeeze(spatial_squeeze),
        ]

    dropout = bp.dropout("Dropout_1b", dropout_keep_prob).tap("PreLogits")
    aux = "Mixed_6e", aux_head(conv, aux_kernel_size, aux_rest, most=5)
    return Blueprint(
        body=[*stem(conv), *_at_35(conv), *_at_17(conv), *_at_8(conv)],
        neck=[bp.final_pool(8, global_pool)],
        head=[bp.conv_logits(style, dropout, num_classes, spatial_squeeze)],
        aux=aux if create_aux_logits else None,
    )


def _at_35(conv: Convs) -> list[Spec]:
    five = [conv("0a", 1, 48), conv("0b", 5, 64)]
    five_in_5c = [conv("0b", 1, 48), named("Conv_1_0c_5x5", five[1])]
    return [
        mixed(
            tag,
            [conv("0a", 1, 64)],
            five_in_5c if tag == "5c" else five,
            [conv("0a", 1, 64), conv("0b", 3, 96), conv("0c", 3, 96)],
            [smooth(), conv("0b", 1, pooled)],
        )
        for tag, pooled in [("5b", 32), ("5c", 64), ("5d", 64)]
    ]


def _at_17(conv: Convs) -> list[Spec]:
    def halve(channels: int) -> Spec:
        return named("Conv2d_1a_1x1", conv("1a", 3, channels, 2, VALID))

    wide, tall = (1, 7), (7, 1)
    return [
        mixed("6a", [halve(384)], [conv("0a", 1, 64), conv("0b", 3, 96), halve(96)], [reduce()]),
        *(
            mixed(
                tag,
                [conv("0a", 1, 192)],
                [conv("0a", 1, inner), conv("0b", wide, inner), conv("0c", tall, 192)],
                [
                    conv("0a", 1, inner),
                    conv("0b", tall, inner),
                    conv("0c", wide, inner),
                    conv("0d", tall, inner),
                    conv("0e", wide, 192),
                ],
                [smooth(), conv("0b", 1, 192)],
            )
            for tag, inner in [("6b", 128), ("6c", 160), ("6d", 160), ("6e", 192)]
        ),
    ]


def _at_8(conv: Convs) -> list[Spec]:
    wide, tall = (1, 3), (3, 1)
    return [
        mixed(
            "7a",
            [conv("0a", 1, 192), conv("1a", 3, 320, 2, VALID)],
            [
                conv("0a", 1, 192),
                conv("0b", (1, 7), 192),
                conv("0c", (7, 1), 192),
                conv("1a", 3, 192, 2, VALID),
            ],
            [reduce()],
        ),
        *(
            mixed(
                tag,
                [conv("0a", 1, 320)],
                fork(conv("0a", 1, 384), conv("0b", wide, 384), conv(tall_tag, tall, 384)),
                fork(
                    conv("0a", 1, 448),
                    conv("0b", 3, 384),
                    conv("0c", wide, 384),
                    conv("0d", tall, 384),
                ),
                [smooth(), conv("0b", 1, 192)],
            )
            for tag, tall_tag in [("7b", "0b"), ("7c", "0c")]
        ),
    ]
