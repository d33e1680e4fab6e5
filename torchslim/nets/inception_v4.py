"""Inception v4 (Szegedy et al., "Inception-v4, Inception-ResNet...", 2016)."""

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
from torchslim.nets.initializers import variance_scaling
from torchslim.nets.layers import Style
from torchslim.nets.window import VALID

WIDE, TALL = (1, 7), (7, 1)


def describe(
    num_classes: int,
    *,
    dropout_keep_prob: float = 0.8,
    create_aux_logits: bool = True,
    aux_kernel_size: Kernel | None = None,
    batch_norm_scale: bool = False,
) -> Blueprint:
    conv = Convs(Style(inception_norm(batch_norm_scale), initializer=variance_scaling))
    classify = bp.dense(Style(activation=None), "Logits", num_classes)

    def aux_rest(kernel: Kernel) -> list[Spec]:
        whole_map = named("Conv2d_2a", conv("2a", kernel, 768, 1, VALID))
        return [whole_map, bp.flatten(), named("Aux_logits", classify)]

    dropout, flatten = bp.dropout("Dropout_1b", dropout_keep_prob), bp.flatten("PreLogitsFlatten")
    return Blueprint(
        body=[*stem(conv)[:3], *_to_35(conv), *_at_17(conv), *_at_8(conv)],
        neck=[bp.mean_pool().tap()],
        head=[bp.chain("Logits", dropout, flatten.tap(), classify).tap()],
        aux=("Mixed_6h", aux_head(conv, aux_kernel_size, aux_rest)) if create_aux_logits else None,
    )


def _to_35(conv: Convs) -> list[Spec]:
    last = conv("1a", 3, 96, 1, VALID)
    return [
        mixed("3a", [named("MaxPool_0a_3x3", reduce())], [conv("0a", 3, 96, 2, VALID)]),
        mixed(
            "4a",
            [conv("0a", 1, 64), last],
            [conv("0a", 1, 64), conv("0b", WIDE, 64), conv("0c", TALL, 64), last],
        ),
        mixed("5a", [conv("1a", 3, 192, 2, VALID)], [reduce()]),
        *(
            mixed(
                f"5{letter}",
                [conv("0a", 1, 96)],
                [conv("0a", 1, 64), conv("0b", 3, 96)],
                [conv("0a", 1, 64), conv("0b", 3, 96), conv("0c", 3, 96)],
                [smooth(), conv("0b", 1, 96)],
            )
            for letter in "bcde"
        ),
    ]


def _at_17(conv: Convs) -> list[Spec]:
    return [
        mixed(
            "6a",
            [conv("1a", 3, 384, 2, VALID)],
            [conv("0a", 1, 192), conv("0b", 3, 224), conv("1a", 3, 256, 2, VALID)],
            [reduce()],
        ),
        *(
            mixed(
                f"6{letter}",
                [conv("0a", 1, 384)],
                [conv("0a", 1, 192), conv("0b", WIDE, 224), conv("0c", TALL, 256)],
                [
                    conv("0a", 1, 192),
                    conv("0b", TALL, 192),
                    conv("0c", WIDE, 224),
                    conv("0d", TALL, 224),
                    conv("0e", WIDE, 256),
                ],
                [smooth(), conv("0b", 1, 128)],
            )
            for letter in "bcdefgh"
        ),
    ]


def _at_8(conv: Convs) -> list[Spec]:
    return [
        mixed(
            "7a",
            [conv("0a", 1, 192), conv("1a", 3, 192, 2, VALID)],
            [
                conv("0a", 1, 256),
                conv("0b", WIDE, 256),
                conv("0c", TALL, 320),
                conv("1a", 3, 320, 2, VALID),
            ],
            [reduce()],
        ),
        *(
            mixed(
                f"7{letter}",
                [conv("0a", 1, 256)],
                fork(conv("0a", 1, 384), conv("0b", (1, 3), 256), conv("0c", (3, 1), 256)),
                fork(
                    conv("0a", 1, 384),
                    conv("0b", (3, 1), 448),
                    conv("0c", (1, 3), 512),
                    conv("0d", (1, 3), 256),
                    conv("0e", (3, 1), 256),
                ),
                [smooth(), conv("0b", 1, 256)],
            )
            for letter in "bcd"
        ),
    ]
