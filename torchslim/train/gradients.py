"""Gradients between the backward pass and the optimizer: fp16's scaling, and the ranks' mean."""

from collections.abc import Sequence
from contextlib import ExitStack

import torch
from torch import Tensor

from torchslim.runtime.distributed import DistContext

_FIRST_SCALE, _GROWTH_INTERVAL = 2.0**10, 1000


class Gradients:
    """Does what `GradScaler` and `DistributedDataParallel` do, with no decision on the host.

    Where either is needed, the gradients are views of one flat buffer for each dtype. One
    all-reduce then averages them, in an order that is the same after resuming.
    """

    def __init__(
        self, parameters: Sequence[Tensor], context: DistContext, scaled: bool, stack: ExitStack
    ) -> None:
        self._parameters, self._context, self._scaled = parameters, context, scaled
        self._scale = torch.full((), _FIRST_SCALE, device=context.device)
        self._good_steps = torch.zeros((), dtype=torch.int64, device=context.device)
        self._buffers: list[Tensor] = []
        self._views: dict[Tensor, Tensor] = {}
        self._used: set[Tensor] = set()  # Those that this rank has had a gradient for.
        self._unused: list[Tensor] = []  # Those that no rank has.
        if scaled or context.world_size > 1:
            self._unused = list(parameters)
            for dtype in dict.fromkeys(each.dtype for each in parameters):
                self._add_buffer([each for each in parameters if each.dtype == dtype])
            for parameter in parameters:
                stack.enter_context(parameter.register_post_accumulate_grad_hook(self._used.add))

    def state(self) -> dict[str, Tensor]:
        """What a checkpoint keeps, under the names of TensorFlow's `DynamicLossScale`."""
        scaling = {"current_loss_scale": self._scale, "good_steps": self._good_steps}
        return scaling if self._scaled else {}

    def clear(self) -> None:
        for buffer in self._buffers:
            buffer.zero_()
        for parameter in self._parameters:
            parameter.grad = self._views.get(parameter)

    def backward(self, loss: Tensor) -> None:
        (loss * self._scale if self._scaled else loss).backward()

    @torch.no_grad()
    def reduce(self) -> None:
        """Averages over the ranks, and unscales. If fp16 overflowed, the gradients become zero."""
        for buffer in self._buffers:
            self._context.average_(buffer)
        self._drop_unused()
        if not self._scaled:
            return
        overflowed = ~torch.stack([buffer.isfinite().all() for buffer in self._buffers]).all()
        for buffer in self._buffers:
            buffer.div_(self._scale).masked_fill_(overflowed, 0)
        grown = self._good_steps + 1 >= _GROWTH_INTERVAL
        self._scale.mul_(torch.where(overflowed, 0.5, torch.where(grown, 2.0, 1.0))).clamp_(min=1)
        self._good_steps.add_(1).masked_fill_(overflowed | grown, 0)

    def _add_buffer(self, parameters: Sequence[Tensor]) -> None:
        sizes = [each.numel() for each in parameters]
        self._buffers.append(parameters[0].new_zeros(sum(sizes)))
        for parameter, part in zip(parameters, self._buffers[-1].split(sizes), strict=True):
            strides = torch.empty_like(parameter, device="meta").stride()
            self._views[parameter] = part.as_strided(parameter.shape, strides)

    def _drop_unused(self) -> None:
        """Takes the zeros from layers that have never run, so that they do not decay."""
        capturing = self._context.device.type == "cuda" and torch.cuda.is_current_stream_capturing()
        if self._unused and not capturing:  # By the time of a capture, it is settled.
            used = self._context.any(*(each in self._used for each in self._unused))
            self._unused = [each for each, has in zip(self._unused, used, strict=True) if not has]
        for parameter in self._unused:
            parameter.grad = None
