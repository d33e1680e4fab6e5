"""Gradients between the backward pass and the optimizer: fp16's scaling, and the ranks' mean."""

from collections.abc import Sequence

import torch
from torch import Tensor

from torchslim.runtime.distributed import DistContext

_FIRST_SCALE, _GROWTH_INTERVAL = 2.0**10, 1000


class Gradients:
    """Does what `GradScaler` and `DistributedDataParallel` do, with no decision on the host.

    Where either is needed, the gradients are views of one flat buffer for each dtype. One
    all-reduce then averages them, in an order that is the same after resuming.
    """

    def __init__(self, parameters: Sequence[Tensor], context: DistContext, scaled: bool) -> None:
        self._parameters, self._context, self._scaled = parameters, context, scaled
        self._scale = torch.full((), _FIRST_SCALE, device=context.device)
        self._good_steps = torch.zeros((), dtype=torch.int64, device=context.device)
        dtypes = dict.fromkeys(each.dtype for each in parameters)
        self._buffers = [
            _flat_gradients([each for each in parameters if each.dtype == dtype])
            for dtype in (dtypes if scaled or context.world_size > 1 else ())
        ]

    def state(self) -> dict[str, Tensor]:
        """What a checkpoint keeps, under the names of TensorFlow's `DynamicLossScale`."""
        scaling = {"current_loss_scale": self._scale, "good_steps": self._good_steps}
        return scaling if self._scaled else {}

    def clear(self) -> None:
        if self._buffers:
            torch._foreach_zero_(self._buffers)
        else:
            for parameter in self._parameters:
                parameter.grad = None

    def backward(self, loss: Tensor) -> None:
        (loss * self._scale if self._scaled else loss).backward()

    @torch.no_grad()
    def reduce(self) -> None:
        """Averages over the ranks, and unscales. If fp16 overflowed, the gradients become zero."""
        for buffer in self._buffers:
            self._context.average_(buffer)
        if not self._scaled:
            return
        overflowed = ~torch.stack([buffer.isfinite().all() for buffer in self._buffers]).all()
        for buffer in self._buffers:
            buffer.div_(self._scale).masked_fill_(overflowed, 0)
        grown = self._good_steps + 1 >= _GROWTH_INTERVAL
        self._scale.mul_(torch.where(overflowed, 0.5, torch.where(grown, 2.0, 1.0))).clamp_(min=1)
        self._good_steps.add_(1).masked_fill_(overflowed | grown, 0)


def _flat_gradients(parameters: Sequence[Tensor]) -> Tensor:
    """Gives each parameter a gradient, laid out as it is, in the buffer that it returns."""
    sizes = [each.numel() for each in parameters]
    buffer = parameters[0].new_zeros(sum(sizes))
    for parameter, part in zip(parameters, buffer.split(sizes), strict=True):
        parameter.grad = part.as_strided(
            parameter.shape, torch.empty_like(parameter, device="meta").stride()
        )
    return buffer
