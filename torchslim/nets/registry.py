"""The zoo: what is known about each net before it is built."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from torchslim.errors import UsageError, suggestion


@dataclass(frozen=True)
class Architecture:
    family: str  # The module in this package whose `describe` lays the net out.
    scope: str  # slim's top variable scope.
    stem: str  # The first kernel, by its name under the top scope.
    classifier: str  # The last kernel.
    image_size: int
    preprocessing: str
    num_classes: int = 1000  # slim's constructor default.
    in_channels: int = 3
    learning_rate: float = 0.01  # slim's, unless the net diverges with it.
    options: Mapping[str, Any] = field(default_factory=dict)

    def having(self, **options: Any) -> "Architecture":
        return replace(self, options={**self.options, **options})


_MOBILENET_V1 = Architecture(
    "mobilenet_v1", "MobilenetV1", "Conv2d_0", "Logits/Conv2d_1c_1x1", 224, "inception"
)

ZOO: dict[str, Architecture] = {
    "cifarnet": Architecture("cifarnet", "CifarNet", "conv1", "logits", 32, "cifarnet", 10),
    "inception_resnet_v2": Architecture(
        "inception_resnet_v2",
        "InceptionResnetV2",
        "Conv2d_1a_3x3",
        "Logits/Logits",
        299,
        "inception",
        num_classes=1001,
    ),
    "inception_v3": Architecture(
        "inception_v3", "InceptionV3", "Conv2d_1a_3x3", "Logits/Conv2d_1c_1x1", 299, "inception"
    ),
    "lenet": Architecture("lenet", "LeNet", "conv1", "fc4", 28, "lenet", 10, in_channels=1),
    "mobilenet_v1": _MOBILENET_V1,
    "mobilenet_v1_075": _MOBILENET_V1.having(depth_multiplier=0.75),
    "mobilenet_v1_050": _MOBILENET_V1.having(depth_multiplier=0.5),
    "mobilenet_v1_025": _MOBILENET_V1.having(depth_multiplier=0.25),
    "vgg_16": Architecture(
        "vgg", "vgg_16", "conv1/conv1_1", "fc8", 224, "vgg", learning_rate=0.001
    ),
}


def list_models() -> list[str]:
    """The names that `create_model` takes."""
    return list(ZOO)


def canonical_name(name: str) -> str:
    """slim's spelling of a net's name, so that `vgg16` and `Inception-V3` work."""

    def letters(spelling: str) -> str:
        return spelling.lower().replace("_", "").replace("-", "")

    for known in ZOO:
        if letters(known) == letters(name):
            return known
    raise UsageError(f"There is no net named {name!r}. {suggestion(name, ZOO)}")
