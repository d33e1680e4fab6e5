"""Batch norm in training, with its clamp, written straight into a block's joined map."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from torchslim.fast.rewriting import UNBOUNDED, Pending, first_order, new_map, through_clamp

# A device's kernels. `launch(part, out)` fills `out` with the output, and returns the batch's
# statistics. `launch(part, out, (statistics, the output's gradient))` fills it with the input's
# gradient, and returns beta's and gamma's.
Launch = Callable[..., Tensor]


def normalise_and_join(launch: Launch, parts: Sequence[Pending]) -> Tensor:
    """Finishes each map that has a norm, and joins all along the channels."""
    parameters = [
        each for part in parts if part.norm for each in (part.norm.weight, part.norm.bias)
    ]
    maps = [*(part.map for part in parts), *(part.plus for part in parts)]
    return _NormaliseAndJoin.apply(launch, parts, *maps, *parameters)


class _NormaliseAndJoin(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, launch: Launch, parts: Sequence[Pending], *_: Tensor) -> Tensor:
        """The parts' tensors follow them as arguments, so that those get gradients."""
        ctx.launch, ctx.widths, ctx.recipes = launch, [part.map.shape[1] for part in parts], []
        joined = new_map(parts[0].map, sum(ctx.widths), *parts[0].map.shape[2:])
        for part, out in zip(parts, joined.split(ctx.widths, 1), strict=True):
            adds = part.plus is not None
            if any(each is not None and each.shape != out.shape for each in (part.map, part.plus)):
                raise RuntimeError("Maps of different sizes cannot be joined.")
            if part.norm is None:
                out.copy_(part.map)
            ctx.recipes.append((part.norm, part.bounds, adds, part.norm and launch(part, out)))
        # After a sum, only the output shows where the clamp acted.
        clamps_a_sum = any(adds and bounds != UNBOUNDED for _, bounds, adds, _ in ctx.recipes)
        ctx.save_for_backward(joined if clamps_a_sum else None, *(part.map for part in parts))
        return joined

    @staticmethod
    @first_order
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (joined, *maps), of_maps, of_sums = ctx.saved_tensors, [], []
        of_parameters: list[Tensor] = []
        outputs = maps if joined is None else joined.split(ctx.widths, 1)
        columns = maps, outputs, ctx.recipes, grad.split(ctx.widths, 1)
        for x, y, (norm, bounds, adds, stats), incoming in zip(*columns, strict=True):
            if adds:
                incoming, bounds = through_clamp(incoming, y, bounds), UNBOUNDED
            of_sums.append(incoming if adds else None)
            if norm is None:
                of_maps.append(incoming)
                continue
            of_maps.append(new_map(x, *x.shape[1:]))
            beta, gamma = ctx.launch(Pending(x, norm, bounds), of_maps[-1], (stats, incoming))
            of_parameters += gamma, beta
        return None, None, *of_maps, *of_sums, *of_parameters
