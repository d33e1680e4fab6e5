"""Chooses the fastest form of the training step that gives the plain one's result."""

import logging
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from typing import Protocol

import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree

from torchslim.data.loader import Batch
from torchslim.eval.adapter import AdaptedModel
from torchslim.eval.task import Task
from torchslim.fast import fused_training
from torchslim.fast.training import training_form
from torchslim.runtime import capture
from torchslim.runtime.capture import CapturedFunction, can_capture, runs_python_of_its_own
from torchslim.runtime.distributed import DistContext
from torchslim.settings.train import TrainSettings
from torchslim.train.frozen import Network
from torchslim.train.logger import CLONE_LOSS

log = logging.getLogger(__name__)

Metrics = dict[str, Tensor]
Step = Callable[[list[Batch]], Metrics]

# A fast step may differ from the plain one by this share of the plain one's size, and by this
# many times what rounding the inputs another way does to the plain one.
_SLACK, _NOISE_FACTOR = 0.05, 2


class Steps(Protocol):
    """What this file needs of the trainer."""

    settings: TrainSettings
    context: DistContext
    model: AdaptedModel
    task: Task
    network: Network
    dtype: torch.dtype | None
    stack: ExitStack

    def set_schedule(self, learning_rate: float | None = None) -> float: ...
    def train_step(self, batches: list[Batch], network: Network | None = None) -> Metrics: ...
    def backward(self, batches: list[Batch], network: Network) -> Metrics: ...
    def overflows(self, batch: Batch) -> bool: ...
    def state_tensors(self) -> list[Tensor]: ...


def fastest_step(trainer: Steps, batches: list[Batch], learning_rate: float) -> Step:
    """Returns the function that makes each step. The trainer's state is left as it was.

    On a GPU, each fast form in turn takes a step on `batches` beside the plain one.
    """
    s = trainer.settings
    if not (s.switches.fast_forms or s.compile):
        return trainer.train_step
    if not can_capture(trainer.context.device):
        network = trainer.network
        if s.switches.fast_forms and trainer.model.rewritable:
            network = network.rewritten(_cpu_pass(trainer))
        return partial(trainer.train_step, network=_compiled(network) if s.compile else network)
    captured = s.switches.fast_forms if s.cuda_graph is None else s.cuda_graph
    if s.cuda_graph is None and runs_python_of_its_own(trainer.model.module, trainer.task):
        log.info("Your own code runs on each step. If it has no state, --cuda_graph is faster")
        captured = False
    forms = list(_forms(trainer))
    if not captured and forms[0][1] is trainer.network:
        return trainer.train_step
    comparison = _Comparison(trainer, batches, learning_rate)
    for title, network in forms:
        title = f"{title} in one CUDA graph" if captured else title
        try:
            step = comparison.attempt(network, captured)
        except _Rejected as fault:
            log.warning("Not running %s: %s", title, fault)
        else:
            log.info("Each step runs %s", title)
            return step
    log.warning("Going on with plain steps")
    return trainer.train_step


def _cpu_pass(trainer: Steps) -> Callable[[nn.Module], nn.Module]:
    """The CPU's kernels take float32 alone, and a compiler writes its own."""
    weights = list(trainer.model.module.parameters())
    suits = trainer.dtype is None and all(w.is_cpu and w.dtype == torch.float32 for w in weights)
    has_maps = any(w.requires_grad and w.shape[2:] > (1, 1) for w in weights)  # A head has none.
    if (
        suits
        and has_maps
        and not trainer.settings.compile
        and (kernels := fused_training.cpu_kernels())
    ):
        return partial(fused_training.fuse, kernels=kernels)
    return training_form


def _forms(trainer: Steps) -> Iterator[tuple[str, Network]]:
    """The networks to try on a GPU, the fastest first."""
    s, network = trainer.settings, trainer.network
    if s.switches.fast_forms and trainer.model.rewritable:
        if not s.compile and (kernels := fused_training.triton_kernels()):
            yield (
                "fused Triton kernels",
                network.rewritten(partial(fused_training.fuse, kernels=kernels)),
            )
        network = network.rewritten(training_form)
    if s.compile:
        yield "the compiled net", _compiled(network)
    yield "PyTorch's operators", network


def _compiled(network: Network) -> Network:
    twin = Network(network.trunk, network.rest)
    # With its own random numbers, the compiler would drop other values than the plain step.
    twin.compile(dynamic=False, options={"fallback_random": True})
    return twin


class _Rejected(Exception):
    """Why a fast form is not used."""


class _Comparison:
    """Takes trial steps from one state, and puts that state back after each."""

    def __init__(self, trainer: Steps, batches: list[Batch], learning_rate: float) -> None:
        self._trainer, self._batches, self._learning_rate = trainer, batches, learning_rate
        # On the host, so that the trial takes no more of the device's memory than training does.
        self._saved = {each: each.detach().to("cpu", copy=True) for each in trainer.state_tensors()}
        self._expected = self._effect(trainer.train_step, batches)
        # Deep nets magnify rounding, so the yardstick is the plain step's own sensitivity.
        nudge = 1 + max(torch.finfo(trainer.dtype or torch.float16).eps, 1e-3)
        nudged = [
            ([_scaled(each, nudge) for each in inputs], targets) for inputs, targets in batches
        ]
        self._noise = self._distances(self._effect(trainer.train_step, nudged))

    def attempt(self, network: Network, captured: bool) -> Step:
        """Returns a step function with this network, or on every rank raises `_Rejected`."""
        trainer, batches = self._trainer, self._batches
        step: Step = partial(trainer.train_step, network=network)
        backward = partial(trainer.backward, batches, network)
        with ExitStack() as resources:
            with self._agreeing():  # No collective runs yet, so none can be left waiting.
                stream = capture.warm_up(backward) if captured else backward()
            if captured:
                with self._agreeing():
                    step = resources.enter_context(closing(CapturedFunction(step, batches, stream)))
            with self._agreeing():
                for what, distance in self._distances(self._effect(step, batches)).items():
                    if not distance <= _SLACK + _NOISE_FACTOR * self._noise[what]:
                        raise _Rejected(
                            f"it differs from the plain step by {distance:.0%} in the {what}"
                        )
                trainer.overflows(batches[-1])  # Each save runs this, beside the graph's memory.
            trainer.stack.enter_context(resources.pop_all())
        return step

    @contextmanager
    def _agreeing(self) -> Iterator[None]:
        """Puts the state back after the block, and rejects on all ranks if it failed on any."""
        fault = ""
        try:
            yield
        except Exception as error:  # Compilers, drivers and users' modules raise anything.
            fault = (str(error).strip() or type(error).__name__).splitlines()[0]
        self._restore()
        if self._trainer.context.any(bool(fault))[0]:
            raise _Rejected(fault or "it failed on another rank")

    def _effect(self, step: Step, batches: list[Batch]) -> dict[str, Tensor]:
        """The loss of one step, and how it moves the weights and the rest of the state."""
        self._trainer.set_schedule(self._learning_rate)  # A warm-up's first rate is zero.
        effect = {"loss": step(batches)[CLONE_LOSS].to("cpu", copy=True)}
        module = self._trainer.model.module
        for what, tensors in ("weights", module.parameters()), ("statistics", module.buffers()):
            if own := [self._move_of(tensor) for tensor in tensors if tensor in self._saved]:
                effect[what] = torch.cat(own)
                # In 16 bits, rounding turns a move far more than it changes its length.
                effect[f"lengths of the moves of the {what}"] = torch.stack([x.norm() for x in own])
        self._restore()
        return effect

    def _move_of(self, tensor: Tensor) -> Tensor:
        return (tensor.detach().cpu().float() - self._saved[tensor].float()).flatten()

    def _distances(self, effect: dict[str, Tensor]) -> dict[str, float]:
        return {
            what: float((effect[what] - expected).norm() / expected.norm().clamp(min=1e-30))
            for what, expected in self._expected.items()
        }

    @torch.no_grad()
    def _restore(self) -> None:
        for tensor, saved in self._saved.items():
            tensor.copy_(saved)


def _scaled(inputs: object, factor: float) -> object:
    def scale(x: Tensor) -> Tensor:
        return x * factor if x.is_floating_point() else x

    return pytree.tree_map_only(Tensor, scale, inputs)
