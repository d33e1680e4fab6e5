"""VGG (Simonyan and Zisserman, "Very Deep Convolutional Networks", 2014)."""

from torchslim.errors import UsageError
from torchslim.nets import blueprint as bp
from torchslim.nets.blueprint import Blueprint, Spec
from torchslim.nets.fc_head import with_fc_head
from torchslim.nets.layers import Style
from torchslim.nets.window import SAME, VALID, Padding

_WIDTHS = 64, 128, 256, 512, 512
_CONVS_PER_BLOCK = {"vgg_a": (1, 1, 2, 2, 2), "vgg_16": (2, 2, 3, 3, 3), "vgg_19": (2, 2, 4, 4, 4)}


def describe(
    num_classes: int,
    scope: str,
    *,
    dropout_keep_prob: float = 0.5,
    fc_conv_padding: Padding = VALID,
    global_pool: bool = False,
    spatial_squeeze: bool = True,
) -> Blueprint:
    if fc_conv_padding not in (SAME, VALID):
        raise UsageError(f"fc_conv_padding must be SAME or VALID, not {fc_conv_padding!r}.")
    style = Style()
    body: list[Spec] = []
    for block, (count, width) in enumerate(zip(_CONVS_PER_BLOCK[scope], _WIDTHS, strict=True), 1):
        convs = [bp.conv(style, f"conv{block}_{n + 1}", 3, width) for n in range(count)]
        body += [
            bp.chain(f"conv{block}", *bp.tapped(*convs, prefix=f"{scope}/conv{block}/")),
            bp.max_pool(f"pool{block}", 2).tap(f"{scope}/pool{block}"),
        ]
    fc6 = bp.conv(style, "fc6", 7, 4096, 1, fc_conv_padding)
    return with_fc_head(
        scope, body, fc6, style, num_classes, dropout_keep_prob, global_pool, spatial_squeeze
    )
