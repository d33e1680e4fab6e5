"""Batch norm in training, with its clamp, written straight into a block's joined map."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from torchslim.fast.rewriting import Pending, new_map

# A device's kernels. `launch(part, out)` fills `out` with the output, and returns the batch's
# statistics. `launch(part, out, (statistics, the output's gradient))` fills it with the input's
# gradient, and returns beta's and gamma's.
Launch = Callable[..., Tensor]


def normalise_and_join(launch: Launch, parts: Sequence[Pending]) -> Tensor:
    """Normalises and clamps each map that has a norm, and joins all along the channels."""
    parameters = [each for part in parts if part.norm for each in part.norm.parameters()]
    recipes = [(part.norm, part.bounds) for part in parts]
    return _NormaliseAndJoin.apply(launch, recipes, *(part.map for part in parts), *parameters)


class _NormaliseAndJoin(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, launch: Launch, recipes: list[tuple[Any, Any]], *tensors: Tensor
    ) -> Tensor:
        """`tensors` are the maps, and then the norms' parameters, so that those get gradients."""
        maps, ctx.launch = tensors[: len(recipes)], launch
        ctx.recipes, ctx.widths, ctx.stats = recipes, [x.shape[1] for x in maps], []
        joined = new_map(maps[0], sum(ctx.widths), *maps[0].shape[2:])
        for x, (norm, bounds), out in zip(maps, recipes, joined.split(ctx.widths, 1), strict=True):
            if x.shape != out.shape:
                raise RuntimeError("Maps of different sizes cannot be joined.")
            if norm is None:
                out.copy_(x)
            ctx.stats.append(norm and launch(Pending(x, norm, bounds), out))
        ctx.save_for_backward(*maps)
        return joined

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        of_maps, of_parameters = [], []
        columns = ctx.saved_tensors, ctx.recipes, ctx.stats, grad.split(ctx.widths, 1)
        for x, (norm, bounds), stats, incoming in zip(*columns, strict=True):
            if norm is None:
                of_maps.append(incoming)
                continue
            of_maps.append(new_map(x, *x.shape[1:]))
            beta, gamma = ctx.launch(Pending(x, norm, bounds), of_maps[-1], (stats, incoming))
            of_parameters += [gamma, beta] if norm.has_gamma else [beta]
        return None, None, *of_maps, *of_parameters
