"""The inference form of an imported graph: batch norms folded, and activations in place."""

import copy
from collections import Counter
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from torchslim.graphs import layers
from torchslim.graphs.lowering import Ref, Step
from torchslim.graphs.net import ImportedNet

_IN_PLACE = F.relu, F.relu6


@torch.no_grad()
def optimized_graph(model: ImportedNet) -> ImportedNet:
    """A copy that gives the same outputs faster. It no longer trains or saves."""
    twin = copy.deepcopy(model, {id(model.other_variables): {}}).eval().requires_grad_(False)
    steps, first = list(twin.steps), len(twin.input_shapes)
    reads = Counter(
        [*twin.results.values(), *(a for step in steps for a in step.arguments if type(a) is Ref)]
    )
    makers: dict[int, nn.Module] = {}  # The layers whose fresh results these are.
    for number, (target, arguments, name) in enumerate(steps, first):
        source = arguments[0] if arguments and type(arguments[0]) is Ref else None
        maker = makers.get(source.index) if source and reads[source] == 1 else None
        layer = twin.get_submodule(target) if isinstance(target, str) else None
        if type(layer) is layers.BatchNorm and type(maker) is layers.Conv2d and layer.axis == 1:
            _fold(layer, maker)
            steps[number - first], makers[number] = Step(_unchanged, arguments, name), maker
        elif isinstance(layer, layers.Conv2d | layers.BatchNorm | nn.Linear):
            makers[number] = layer
        elif target in _IN_PLACE and maker:
            steps[number - first] = Step(target, (source, True), name)
    twin.steps, twin.held = steps, dict.fromkeys(twin.held, "the original of an optimised layer")
    return twin.to(memory_format=torch.channels_last)


def _fold(norm: Any, conv: layers.Conv2d) -> None:
    weight, bias = nn.utils.fuse_conv_bn_weights(
        conv.weight,
        conv.bias,
        norm.running_mean,
        norm.running_var,
        norm.eps,
        norm.weight,
        norm.bias,
    )
    del conv.weight, conv.bias
    conv.weight, conv.bias = weight, bias


def _unchanged(x: Tensor) -> Tensor:
    return x
