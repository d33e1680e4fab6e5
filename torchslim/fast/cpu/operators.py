"""Convolutions and pools of tensors. It checks them, and chooses a kernel for each shape."""

import itertools
import threading
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from torchslim.fast.cpu import channelwise, direct, separable, winograd
from torchslim.fast.cpu.geometry import MOST_TAPS, Geometry, geometry_of
from torchslim.fast.cpu.launch import Layout, as_pixels, channels_last_layout, layout_of
from torchslim.fast.rewriting import UNBOUNDED, Bounds
from torchslim.nets.window import VALID, Window

Run = Callable[[Tensor, Tensor, Tensor | None], None]  # Of the input, the output and a map to add.

_THIN = 4  # Channels.
_MOST_SHAPES = 64  # For which an operator keeps its plan.


def can_convolve(weight: Tensor, bias: Tensor | None, window: Window, groups: int) -> bool:
    """Whether there is a kernel for it: it is dense, or depthwise with one output a channel."""
    outputs, inputs, rows, columns = weight.shape
    is_known = groups == 1 or (groups == outputs and inputs == 1)
    is_plain = weight.is_cpu and weight.dtype == torch.float32
    fits = (rows, columns) == window.kernel and (bias is None or bias.shape == (outputs,))
    return is_known and is_plain and fits and outputs * inputs > 0 and rows * columns <= MOST_TAPS


def is_thin(weight: Tensor, window: Window, groups: int) -> bool:
    """Whether a convolution reads an image, which is best padded beforehand.

    Each row of a window is then one run of floats, and not many runs of three.
    """
    return (
        weight.shape[1] <= _THIN
        and groups == 1
        and window.padding != VALID
        and window.kernel[1] > 1
    )


def padded(x: Tensor, window: Window) -> Tensor:
    return F.pad(x, (*window.pads(1, x.shape[3]), *window.pads(0, x.shape[2])))


class Operator:
    """Slides a window over maps of any size. It keeps a plan for each size that it has met."""

    pads_for: Window | None = None  # The window whose padding is added to the input beforehand.

    def __init__(self, window: Window, bounds: Bounds) -> None:
        self.window, self.bounds = window, bounds
        self._plans: dict[Any, tuple[Any, Any, Run]] = {}
        self._planning = threading.Lock()

    def __call__(self, x: Tensor, plus: Tensor | None = None, out: Tensor | None = None) -> Tensor:
        """Adds `plus` before the clamp. `out` may be some channels of a wider map."""
        x = as_pixels(x if self.pads_for is None else padded(x, self.pads_for))
        key: Any = x.shape, x.stride(), torch.get_num_threads(), torch.is_autocast_enabled("cpu")
        if plus is not None or out is not None:
            plus = None if plus is None else as_pixels(plus)
            key = key, _form(plus), _form(out)
        if (plan := self._plans.get(key)) is None:
            with self._planning:  # Or each stream would pack the weight for itself.
                plan = self._plans.get(key) or self._new_plan(key, x, plus, out)
        shape, strides, run = plan
        y = x.new_empty_strided(shape, strides) if out is None else out
        run(x, y, plus)
        return y

    def _new_plan(self, key: Any, x: Tensor, plus: Tensor | None, out: Tensor | None) -> Any:
        y = self.output(layout_of(x))
        shape, strides = y[:4], (y.image_step, 1, y.row_step, y.pitch)
        for each in plus, out:
            is_plain = each is None or (
                each.is_cpu and each.dtype == x.dtype and as_pixels(each) is each
            )
            if not is_plain or (each is not None and each.shape != shape):
                raise RuntimeError(f"A map does not fit a result of {list(shape)} in float32.")
        if len(self._plans) >= _MOST_SHAPES:
            self._plans.clear()
        y, plus_pitch = (
            y if out is None else layout_of(out),
            0 if plus is None else layout_of(plus).pitch,
        )
        plan = self._plans[key] = shape, strides, self.plan(layout_of(x), y, plus_pitch)
        return plan

    def geometry(self, x: Layout) -> Geometry:
        return geometry_of(self.window, x.height, x.width)

    def output(self, x: Layout) -> Layout:
        g = self.geometry(x)
        return channels_last_layout(x.images, self.output_channels(x.channels), g.height, g.width)

    def output_channels(self, inputs: int) -> int:
        return inputs

    def plan(self, x: Layout, y: Layout, plus_pitch: int) -> Run:
        raise NotImplementedError


def _form(x: Tensor | None) -> Any:
    return None if x is None else (x.shape, x.stride(), x.dtype, x.is_cpu)


class Pool(Operator):
    def __init__(self, window: Window, is_maximum: bool, bounds: Bounds = UNBOUNDED) -> None:
        super().__init__(window, bounds)
        self.kind = channelwise.MAXIMUM if is_maximum else channelwise.AVERAGE

    def plan(self, x: Layout, y: Layout, plus_pitch: int) -> Run:
        return channelwise.planned(
            channelwise.Job(self.kind, 0, 0, x, y, self.geometry(x), *self.bounds)
        )


class Convolution(Operator):
    """For a weight that `can_convolve` takes. Only a dense one takes `plus`, which may be `out`."""

    flipped = training = False

    def __init__(
        self,
        weight: Tensor,
        bias: Tensor | None,
        window: Window,
        groups: int,
        bounds: Bounds = UNBOUNDED,
    ) -> None:
        if not self.training and is_thin(weight, window, groups):
            self.pads_for, window = window, replace(window, padding=VALID)
        super().__init__(window, bounds)
        self.weight, self.groups = weight.detach(), groups
        # Plans keep its address, and a module's own memory moves when it is shared with a process.
        self.bias: Any = None if bias is None else bias.detach().to(torch.float32, copy=True)
        self._packed: dict[Any, Any] = {}

    def output_channels(self, inputs: int) -> int:
        if inputs != (expected := self.weight.shape[1] * self.groups):
            raise RuntimeError(f"The convolution takes {expected} channels, not {inputs}.")
        return len(self.weight)

    def plan(self, x: Layout, y: Layout, plus_pitch: int) -> Run:
        g = self.geometry(x)
        if self.groups > 1:
            return channelwise.planned(self.depthwise_job(x, y))
        rounds = torch.is_autocast_enabled("cpu") and x.channels % 2 == 0
        # For a kernel of one line, bf16 saves as much as Winograd would.
        may_transform = not plus_pitch and (g.rows == g.columns or not rounds)
        if may_transform and winograd.pays(x, y.channels, g, self.training):
            return winograd.planned(self._packed_by(winograd), self.bias, x, y, g, self.bounds)
        if rounds:
            return self._plan_in_bf16(x, y, plus_pitch)
        return direct.planned(self.direct_job(x, y, plus_pitch))

    def _plan_in_bf16(self, x: Layout, y: Layout, plus_pitch: int) -> Run:
        """Only the factors are rounded. Sums and maps stay in float32."""
        if "pairs" not in self._packed:
            self._packed["pairs"] = direct.packed(direct.in_pairs(self.weight), self.flipped)
        x, g = channels_last_layout(x.images, x.channels // 2, x.height, x.width), self.geometry(x)
        job = direct.job_of(self._packed["pairs"], self.bias, x, y, plus_pitch, g, self.bounds)
        run = direct.planned(job, paired=True)
        return lambda x, y, plus: run(direct.in_pairs(x), y, plus)

    def direct_job(self, x: Layout, y: Layout, plus_pitch: int = 0) -> direct.Job:
        return direct.job_of(
            self._packed_by(direct), self.bias, x, y, plus_pitch, self.geometry(x), self.bounds
        )

    def depthwise_job(self, x: Layout, y: Layout) -> channelwise.Job:
        weight: Any = channelwise.packed(self.weight)
        return channelwise.Job(
            channelwise.DEPTHWISE, weight, self.bias, x, y, self.geometry(x), *self.bounds
        )

    def _packed_by(self, method: Any) -> Tensor:
        if method not in self._packed:
            self._packed[method] = method.packed(self.weight, self.flipped)
        return self._packed[method]


class Separable(Operator):
    """A dense convolution or none, a depthwise one, and a 1x1 one with stride 1."""

    def __init__(self, convs: Sequence[Convolution]) -> None:
        super().__init__(convs[-2].window, UNBOUNDED)
        self.convs, self.pads_for = convs, convs[0].pads_for

    def _layouts(self, x: Layout) -> list[Layout]:
        return list(itertools.accumulate(self.convs, lambda x, conv: conv.output(x), initial=x))

    def output(self, x: Layout) -> Layout:
        return self._layouts(x)[-1]

    def plan(self, x: Layout, y: Layout, plus_pitch: int) -> Run:
        (*first, middle, last), (*_, wide, filtered, _) = self.convs, self._layouts(x)
        return separable.planned(
            first[0].direct_job(x, wide) if first else None,
            middle.depthwise_job(wide, filtered),
            last.direct_job(filtered, y, plus_pitch),
        )
