"""The inference form of an imported graph: each convolution takes in its norm, sum and ReLU."""

import copy
import operator
from collections import Counter
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from torchslim.fast.fused import FusedConv
from torchslim.graphs import layers
from torchslim.graphs.lowering import Ref, Step
from torchslim.graphs.net import ImportedNet
from torchslim.nets.layers import convolve
from torchslim.nets.window import SAME, VALID, Shape, Window

_ACTIVATIONS = {F.relu: nn.ReLU, F.relu6: nn.ReLU6}


@torch.no_grad()
def optimized_graph(model: ImportedNet) -> ImportedNet:
    """A copy that gives the same outputs faster. It no longer trains or saves."""
    twin = copy.deepcopy(model, {id(model.other_variables): {}}).eval().requires_grad_(False)
    first, fused = len(twin.input_shapes), nn.ModuleList()
    reads = Counter(
        [*twin.results.values(), *(a for s in twin.steps for a in s.arguments if type(a) is Ref)]
    )
    unfinished: dict[Ref, FusedConv] = {}  # Those that can take in the one step that reads them.
    places, sums = dict[FusedConv, int](), set[Ref]()
    for number, (target, arguments, name) in enumerate(twin.steps):
        layer: Any = twin.get_submodule(target) if isinstance(target, str) else None
        conv = unfinished.get(arguments[0]) if arguments and type(arguments[0]) is Ref else None
        summed = [each for each in arguments if type(each) is Ref] if target is operator.add else []
        if len(summed) == 2 and (
            own := next((each for each in summed if each in unfinished and each not in sums), None)
        ):
            # The convolution moves here, and adds the other map as it writes its own.
            conv, place = unfinished[own], places[unfinished[own]]
            path, source, _ = twin.steps[place]
            twin.steps[place] = Step(_unchanged, source, name)
            twin.steps[number] = Step(path, (own, summed[summed[0] == own]), name)
            sums.add(Ref(first + number))
        elif type(layer) is layers.Conv2d and (window := _window_of(layer)):
            bias = layer.weight.new_zeros(len(layer.weight)) if layer.bias is None else layer.bias
            fused.append(conv := _Summing(layer.weight.data, bias.data, window, layer.groups, None))
            twin.steps[number] = Step(f"fused.{len(fused) - 1}", arguments, name)
            places[conv] = number
            del layer.weight
        elif (
            conv
            and type(layer) is layers.BatchNorm
            and layer.axis == 1
            and arguments[0] not in sums
        ):
            statistics = layer.running_mean, layer.running_var, layer.eps, layer.weight, layer.bias
            folded = nn.utils.fuse_conv_bn_weights(conv.weight, conv.bias, *statistics)  # type: ignore[arg-type]
            conv.weight, conv.bias = (each.data for each in folded)
            twin.steps[number] = Step(_unchanged, arguments, name)
        elif conv and target in _ACTIVATIONS:
            conv.activation = _ACTIVATIONS[target](inplace=True)
            twin.steps[number] = Step(_unchanged, arguments, name)
            continue
        else:
            continue
        if reads[Ref(first + number)] == 1:
            unfinished[Ref(first + number)] = conv
    twin.fused = fused
    return twin


class _Summing(FusedConv):
    """A fused convolution that also adds a map which must be broadcast."""

    def forward(self, x: Tensor, plus: Tensor | None = None, out: Tensor | None = None) -> Tensor:
        fits = plus is None or plus.shape == (len(x), *self.output_shape(Shape(*x.shape[1:])))
        # The kernels write only float32, and any of a graph's maps may be one of its outputs.
        if fits and not torch.is_autocast_enabled("cpu"):
            return super().forward(x, plus, out)
        y = convolve(x, self.weight, self.bias, self.window, self.groups)
        return self._activated(y if plus is None else y + plus)


def _window_of(conv: layers.Conv2d) -> Window | None:
    """A convolution's geometry, if it is one that the zoo's layers could have."""
    (stride, other_stride), (rate, other_rate) = conv.stride, conv.dilation
    same = Window((conv.kernel_size[0], conv.kernel_size[1]), stride, SAME, rate)
    if (stride, rate) != (other_stride, other_rate):
        return None
    if conv.pad == SAME or (stride == 1 and conv.pad == (same.pads(0, 1), same.pads(1, 1))):
        return same
    return (
        Window(same.kernel, stride, VALID, rate) if conv.pad in (VALID, ((0, 0), (0, 0))) else None
    )


def _unchanged(x: Tensor) -> Tensor:
    return x
