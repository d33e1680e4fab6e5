"""OverFeat's fast model (Sermanet et al., "OverFeat", 2014)."""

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
    style, dense = Style(), Style(initializer=TruncatedNormal(0.005), initial_bias=0.1)
    body = bp.tapped(
        bp.conv(style, "conv1", 11, 64, 4, VALID),
        bp.max_pool("pool1", 2),
        bp.conv(style, "conv2", 5, 256, 1, VALID),
        bp.max_pool("pool2", 2),
        bp.conv(style, "conv3", 3, 512),
        bp.conv(style, "conv4", 3, 1024),
        bp.conv(style, "conv5", 3, 1024),
        bp.max_pool("pool5", 2),
        prefix="overfeat/",
    )
    fc6 = bp.conv(dense, "fc6", 6, 3072, 1, VALID)
    return with_fc_head(
        "overfeat", body, fc6, dense, num_classes, dropout_keep_prob, global_pool, spatial_squeeze
    )
