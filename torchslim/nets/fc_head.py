"""The three dense layers that end AlexNet, OverFeat and VGG, which slim writes as convolutions."""

from collections.abc import Sequence
from dataclasses import replace

from torchslim.nets import blueprint as bp
from torchslim.nets.blueprint import Blueprint, Spec
from torchslim.nets.layers import Style


def with_fc_head(
    scope: str,
    body: Sequence[Spec],
    fc6: Spec,
    style: Style,
    num_classes: int,
    keep_prob: float,
    global_pool: bool,
    spatial_squeeze: bool,
) -> Blueprint:
    neck = [
        fc6.tap(f"{scope}/fc6"),
        bp.dropout("dropout6", keep_prob),
        bp.conv(style, "fc7", 1, 4096).tap(f"{scope}/fc7"),
        *([bp.mean_pool().tap()] if global_pool else []),
    ]
    head = [
        bp.dropout("dropout7", keep_prob),
        bp.conv(replace(bp.linear(style), initial_bias=0), "fc8", 1, num_classes),
        *bp.squeeze(spatial_squeeze),
    ]
    return Blueprint(body, neck, [*head[:-1], head[-1].tap(f"{scope}/fc8")], predictions="")
