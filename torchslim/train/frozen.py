"""A model as a step runs it: a frozen trunk in inference form, and then the part that trains."""

import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, cast

from torch import Tensor, nn

from torchslim.eval.adapter import AdaptedModel
from torchslim.fast.inference import Stages
from torchslim.fast.rewriting import numbered
from torchslim.nets.containers import Chain
from torchslim.nets.layers import Layer
from torchslim.nets.net import AUX, Net


class Forked(nn.Module):
    """A stem and the branches that read it. Given an input for each branch, it skips the stem."""

    def __init__(self, stem: nn.Module, branches: Iterable[nn.Module]) -> None:
        super().__init__()
        self.stem, self.branches = stem, nn.ModuleList(branches)

    def forward(self, *inputs: Any) -> list[Any]:
        if len(inputs) == 1:
            inputs = (self.stem(inputs[0]),) * len(self.branches)
        return [branch(x) for branch, x in zip(self.branches, inputs, strict=True)]


class Network(nn.Module):
    """Gives a list of outputs: the model's own, and then its auxiliary head's if that trains."""

    def __init__(self, trunk: Forked | None, rest: nn.Module) -> None:
        super().__init__()
        self.trunk, self.rest = trunk, rest

    def forward(self, *inputs: Any) -> list[Any]:
        return self.rest(*(self.trunk(*inputs) if self.trunk else inputs))

    def without_trunk(self) -> "Network":
        """The network that takes the trunk's outputs."""
        return Network(None, self.rest)

    def rewritten(self, rewrite: Callable[[nn.Module], nn.Module]) -> "Network":
        """The network with a pass applied to the layers that train. It shares their variables."""
        rest = cast(Forked, self.rest)
        return Network(self.trunk, Forked(rewrite(rest.stem), map(rewrite, rest.branches)))


class _WithAux(nn.Module):
    def __init__(self, net: nn.Module) -> None:
        super().__init__()
        self.net = net

    def forward(self, images: Tensor) -> list[Tensor]:
        return list(self.net(images, aux=True))


def build_network(model: AdaptedModel, uses_aux: bool, may_rewrite: bool) -> Network:
    """Splits a net of the zoo at its first live variable. Any other module runs as it is."""
    if may_rewrite and (net := model.rewritable):
        return _split(net, uses_aux)
    module = model.module
    return Network(None, _WithAux(module) if uses_aux else Forked(module, [nn.Identity()]))


def _split(net: Net, uses_aux: bool) -> Network:
    stages: list[Layer] = [getattr(net, name) for name in net.stage_names]
    fork = net.stage_names.index(net.aux_source or "") + 1 if uses_aux else len(stages)
    aux = [list(cast(Chain, net.get_submodule(AUX)))] if uses_aux else []
    cut = _frozen_count(stages)
    if not any(list(stage.parameters()) for stage in stages[:cut]):
        return Network(None, _forked(_chain, stages[:fork], stages[fork:], *aux))
    if cut < fork or not aux:
        trunk = _forked(Stages, stages[:cut], [])
        return Network(trunk, _forked(_chain, stages[cut:fork], stages[fork:], *aux))
    aux_cut = _frozen_count(aux[0])  # The trunk reaches past the fork, into both branches.
    trunk = _forked(Stages, stages[:fork], stages[fork:cut], aux[0][:aux_cut])
    return Network(trunk, _forked(_chain, [], stages[cut:], aux[0][aux_cut:]))


def _frozen_count(layers: Iterable[Layer]) -> int:
    def is_frozen(layer: Layer) -> bool:
        drops = any(isinstance(each, nn.Dropout) and each.p > 0 for each in layer.modules())
        return not drops and not any(parameter.requires_grad for parameter in layer.parameters())

    return len(list(itertools.takewhile(is_frozen, layers)))


def _forked(join: Callable[[Sequence[Layer]], nn.Module], *parts: Sequence[Layer]) -> Forked:
    stem, *branches = map(join, parts)
    return Forked(stem, branches)


def _chain(layers: Sequence[Layer]) -> Chain:
    return Chain(numbered(layers))
