"""AlexNet v2 (Krizhevsky, "One weird trick for parallelizing convolutional networks", 2014)."""

from dataclasses import replace

from torchslim.nets import blueprint as bp
from torchslim.nets.blueprint import Blueprint
from torchslim.nets.fc_head import with_fc_head
from torchslim.nets.initializers import TruncatedNormal
from torchslim.nets.layers import Style
from torchslim.nets.window import VALID


def describe(
    num_classes: int,
    *,
    dropout_keep_prob: float = 0.5,
    global_pool: bool = False,
    spatial_squeeze: bool = True,
) -> Blueprint:
    style = Style(initial_bias=0.1)
    body = bp.tapped(
        bp.conv(style, "conv1", 11, 64, 4, VALID),
        bp.max_pool("pool1", 3),
        bp.conv(style, "conv2", 5, 192),
        bp.max_pool("pool2", 3),
        bp.conv(style, "conv3", 3, 384),
        bp.conv(style, "conv4", 3, 384),
        bp.conv(style, "conv5", 3, 256),
        bp.max_pool("pool5", 3),
        prefix="alexnet_v2/",
    )
    dense = replace(style, initializer=TruncatedNormal(0.005))
    fc6 = bp.conv(dense, "fc6", 5, 4096, 1, VALID)
    return with_fc_head(
        "alexnet_v2", body, fc6, dense, num_classes, dropout_keep_prob, global_pool, spatial_squeeze
    )
