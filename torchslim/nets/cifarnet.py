"""slim's small net for CIFAR-10."""

from torchslim.nets import blueprint as bp
from torchslim.nets.blueprint import Blueprint, Spec
from torchslim.nets.initializers import TruncatedNormal
from torchslim.nets.layers import LocalResponseNorm, Style


def describe(num_classes: int, *, dropout_keep_prob: float = 0.5) -> Blueprint:
    convs = Style(initializer=TruncatedNormal(0.05), regularized=())
    hidden = Style(initializer=TruncatedNormal(0.04), initial_bias=0.1)
    last = Style(activation=None, initializer=TruncatedNormal(1 / 192), regularized=())

    def norm(name: str) -> Spec:
        return Spec(name, lambda _: LocalResponseNorm(9, alpha=0.001, beta=0.75, k=1))

    return Blueprint(
        body=[
            bp.conv(convs, "conv1", 5, 64).tap(),
            bp.max_pool("pool1", 2).tap(),
            norm("norm1"),
            bp.conv(convs, "conv2", 5, 64).tap(),
            norm("norm2"),
            bp.max_pool("pool2", 2).tap(),
        ],
        neck=[
            bp.flatten().tap(),
            bp.dense(hidden, "fc3", 384).tap(),
            bp.dropout("dropout3", dropout_keep_prob),
            bp.dense(hidden, "fc4", 192).tap(),
        ],
        head=[bp.dense(last, "logits", num_classes).tap("Logits")],
    )
