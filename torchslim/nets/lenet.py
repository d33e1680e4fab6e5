"""slim's variant of LeNet, for MNIST."""

from torchslim.nets import blueprint as bp
from torchslim.nets.blueprint import Blueprint
from torchslim.nets.initializers import TruncatedNormal
from torchslim.nets.layers import Style


def describe(num_classes: int, *, dropout_keep_prob: float = 0.5) -> Blueprint:
    style = Style(initializer=TruncatedNormal(0.1))
    return Blueprint(
        body=bp.tapped(
            bp.conv(style, "conv1", 5, 32),
            bp.max_pool("pool1", 2),
            bp.conv(style, "conv2", 5, 64),
            bp.max_pool("pool2", 2),
        ),
        neck=bp.tapped(bp.flatten(), bp.dense(style, "fc3", 1024)),
        head=[
            bp.dropout("dropout3", dropout_keep_prob).tap(),
            bp.dense(bp.linear(style), "fc4", num_classes).tap("Logits"),
        ],
    )
