"""List the nets."""

from collections.abc import Sequence

from torchslim.cli.flags import Flags
from torchslim.cli.printing import show, show_table
from torchslim.nets.registry import ZOO
from torchslim.weights.releases import ARCHIVES


def run(argv: Sequence[str]) -> None:
    Flags("models", __doc__, argv).parse()

    from torchslim.nets.net import AUX, Net

    rows = []
    for name, each in ZOO.items():
        parameters = Net(name, num_classes=each.num_classes or 1000).named_parameters()
        count = sum(tensor.numel() for key, tensor in parameters if not key.startswith(AUX))
        rows.append(
            [name, each.image_size, count, each.preprocessing, "yes" if name in ARCHIVES else "no"]
        )
    show_table(["name", "size", "parameters", "preprocessing", "weights"], rows)
    show("\n`--ckpt NAME` fetches the weights. Parameters leave out any auxiliary head.")
