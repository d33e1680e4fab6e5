"""MobileNet v1 (Howard et al., "MobileNets", 2017)."""

from torchslim.errors import UsageError
from torchslim.nets import blueprint as bp
from torchslim.nets.blueprint import Blueprint
from torchslim.nets.initializers import TruncatedNormal
from torchslim.nets.layers import Norm, Style
from torchslim.nets.window import EXPLICIT, SAME

_STRIDES = 1, 2, 1, 2, 1, 2, 1, 1, 1, 1, 1, 2, 1
_WIDTHS = 64, 128, 128, 256, 256, 512, 512, 512, 512, 512, 512, 1024, 1024


def describe(
    num_classes: int,
    *,
    dropout_keep_prob: float = 0.999,
    depth_multiplier: float = 1.0,
    min_depth: int = 8,
    output_stride: int | None = None,
    use_explicit_padding: bool = False,
    global_pool: bool = False,
    spatial_squeeze: bool = True,
    batch_norm_scale: bool = True,
) -> Blueprint:
    if output_stride not in (None, 8, 16, 32):
        raise UsageError(f"output_stride must be 8, 16 or 32, not {output_stride}.")
    style = Style(Norm(0.9997, 0.001, batch_norm_scale), "relu6", TruncatedNormal(0.09))
    width, atrous = bp.scaled_width(depth_multiplier, min_depth), bp.Atrous(output_stride)
    padding = EXPLICIT if use_explicit_padding else SAME

    body = [bp.conv(style, "Conv2d_0", 3, width(32), atrous.take(2)[0], padding)]
    for n, (nominal_stride, channels) in enumerate(zip(_STRIDES, _WIDTHS, strict=True), 1):
        stride, rate = atrous.take(nominal_stride)
        body += [
            bp.depthwise(style, f"Conv2d_{n}_depthwise", 3, stride, padding, rate),
            bp.conv(style, f"Conv2d_{n}_pointwise", 1, width(channels)),
        ]
    dropout = bp.dropout("Dropout_1b", dropout_keep_prob)
    head = bp.conv_logits(style, dropout, num_classes, spatial_squeeze)
    return Blueprint(bp.tapped(*body), [bp.final_pool(7, global_pool)], [head])
