"""Splits a net into its frozen trunk, which runs in inference form, and the part that trains."""

import itertools
from collections.abc import Iterable, Sequence
from typing import cast

from torch import Tensor, nn

from torchslim.fast.inference import Stages
from torchslim.fast.training import training_form
from torchslim.nets.containers import Chain
from torchslim.nets.layers import Layer
from torchslim.nets.net import AUX, Net


class Trunk(nn.Module):
    """Gives features, then the auxiliary head's own input if its source is frozen too."""

    def __init__(self, shared: Sequence[Layer], main: Sequence[Layer], aux: Sequence[Layer] | None):
        super().__init__()
        self.shared = Stages(shared)
        self.branches = nn.ModuleList(Stages(each) for each in (main, aux) if each is not None)

    def forward(self, images: Tensor) -> list[Tensor]:
        features = self.shared(images)
        return [branch(features) for branch in self.branches]


class Rest(nn.Module):
    """Gives the logits, then the auxiliary ones if there are any."""

    def __init__(self, shared: Sequence[Layer], main: Sequence[Layer], aux: Sequence[Layer] | None):
        super().__init__()
        self.shared = _trainable_chain(shared)
        self.branches = nn.ModuleList(_trainable_chain(e) for e in (main, aux) if e is not None)

    def forward(self, *inputs: Tensor) -> list[Tensor]:
        if len(inputs) == 1:
            inputs = (self.shared(inputs[0]),) * len(self.branches)
        return [branch(x) for branch, x in zip(self.branches, inputs, strict=True)]


def split(net: Net, uses_aux: bool, freeze: bool) -> tuple[Trunk | None, Rest]:
    """Without `freeze`, or with nothing frozen at the front, everything is in the rest."""
    stages: list[Layer] = [getattr(net, name) for name in net.stage_names]
    fork = net.stage_names.index(net.aux_source or "") + 1 if uses_aux else len(stages)
    aux = list(cast(Chain, net.get_submodule(AUX))) if uses_aux else None
    cut = _fixed_count(stages) if freeze else 0
    if not any(True for stage in stages[:cut] for _ in stage.parameters()):
        return None, Rest(stages[:fork], stages[fork:], aux)
    if aux is None or cut < fork:
        return Trunk(stages[:cut], [], None), Rest(stages[cut:fork], stages[fork:], aux)
    aux_cut = _fixed_count(aux)
    return Trunk(stages[:fork], stages[fork:cut], aux[:aux_cut]), Rest(
        [], stages[cut:], aux[aux_cut:]
    )


def _fixed_count(layers: Iterable[Layer]) -> int:
    def is_fixed(layer: Layer) -> bool:
        drops = any(isinstance(each, nn.Dropout) and each.p > 0 for each in layer.modules())
        return not drops and not any(parameter.requires_grad for parameter in layer.parameters())

    return len(list(itertools.takewhile(is_fixed, layers)))


def _trainable_chain(layers: Sequence[Layer]) -> Chain:
    return Chain((str(n), cast(Layer, training_form(layer))) for n, layer in enumerate(layers))
