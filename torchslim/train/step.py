"""One update of the weights: slim's loss, its gradient, and the optimizer."""

from collections.abc import Iterator
from contextlib import ExitStack, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree

from torchslim.fast.memory import reusing_memory
from torchslim.fast.rewriting import alteration
from torchslim.nets.net import Net
from torchslim.nets.registry import ZOO
from torchslim.train import batches, devices, recipe, trunk
from torchslim.train.batches import Batch
from torchslim.train.feeding import Feed
from torchslim.train.job import Job
from torchslim.train.monitor import AUX_LOSS, CLONE_LOSS, L2_LOSS, MAIN_LOSS
from torchslim.train.ranks import Ranks
from torchslim.train.state import Averages, TrainingState
from torchslim.train.statistics import Statistics
from torchslim.weights.naming import variables_of

_SLIMS_RATE = 0.01


def _default_rate(job: Job) -> float:
    net = job.model
    if not isinstance(net, Net) or job.settings.strict_slim:
        return _SLIMS_RATE
    return ZOO[net.name].learning_rates[job.trains_body]


class _Whole(nn.Module):
    """The model as it is, giving a list of outputs as `trunk.Rest` does."""

    def __init__(self, model: nn.Module, uses_aux: bool) -> None:
        super().__init__()
        self.model, self.uses_aux = model, uses_aux

    def forward(self, inputs: Any) -> list[Any]:
        return list(self.model(inputs, aux=True)) if self.uses_aux else [self.model(inputs)]


class Stepper:
    """Puts the model on its device and freezes it. `stack` undoes all that when it closes."""

    def __init__(self, job: Job, loss: recipe.Loss | None, ranks: Ranks, stack: ExitStack) -> None:
        self.job, self.ranks, self.settings = job, ranks, job.settings
        s, model, device = job.settings, job.model, ranks.device
        replicas = s.replicas_to_aggregate if s.sync_replicas else 1
        self.accumulation = s.accumulate_steps * max(replicas * s.num_clones // ranks.count, 1)
        self.step_size = s.batch_size * self.accumulation * ranks.count
        # As in slim, clones play no part in the schedule.
        self.steps_per_epoch = len(job.training) / (s.batch_size * s.accumulate_steps * replicas)
        self.base_rate = _default_rate(job) if s.learning_rate is None else s.learning_rate
        self.dtype = None if s.strict_slim else devices.autocast_dtype(s.precision, device)
        self.scaler = torch.amp.GradScaler(device.type, enabled=self.dtype == torch.float16)
        self.loss = loss or self._cross_entropy()
        self.loss_sum = torch.zeros((), device=device)  # Carries any NaN to the next sync.
        self._take_over(stack)
        self.state = self._new_state()
        self.regularized = recipe.regularized(model)
        frozen = None
        self.trained_part: nn.Module = _Whole(model, job.uses_aux)
        if isinstance(model, Net) and not (s.strict_slim or alteration(model)):
            freeze = device.type == "cpu" or bool(s.cache_features)
            frozen, self.trained_part = trunk.split(model, job.uses_aux, freeze)
        self.feed = Feed(job, frozen, self.dtype, ranks)
        self.parallel: Any = ranks.parallel(self.trained_part, all_used=isinstance(model, Net))
        if s.compile:
            graphs = device.type == "cuda" and self.accumulation == 1
            self.parallel.compile(mode="reduce-overhead" if graphs else None, dynamic=False)

    def _cross_entropy(self) -> recipe.Loss:
        text, classes, weights = self.settings.class_weights, self.job.start.classes, None
        if text and classes:
            weights = recipe.class_weights_from(text, self.job.training.labels, classes.count)
            weights = weights.to(self.ranks.device)
        return recipe.cross_entropy(self.settings.label_smoothing, weights)

    def _take_over(self, stack: ExitStack) -> None:
        s, model, device = self.settings, self.job.model, self.ranks.device
        for module in (model, self.loss):
            if isinstance(module, nn.Module):
                stack.enter_context(devices.placed(module, device))
        if device.type == "cpu":
            stack.enter_context(reusing_memory())
        stack.enter_context(
            devices.overriding(torch.backends.cudnn, "benchmark", not s.strict_slim)
        )
        if s.strict_slim or s.precision == "float32":
            stack.enter_context(devices.full_float32())
        tensors = model.state_dict(keep_vars=True)
        self.ranks.take_from_chief(
            [each.detach() for each in (*model.parameters(), *model.buffers())]
        )
        live = {tensors[key] for key in self.job.trainable}
        for parameter in model.parameters():
            stack.enter_context(devices.overriding(parameter, "requires_grad", parameter in live))
        stack.callback(model.zero_grad)
        model.train()
        self.statistics = Statistics(nn.Identity() if s.strict_slim else model, live, stack)

    def _new_state(self) -> TrainingState:
        job, s = self.job, self.settings
        variables, averages = variables_of(job.model, job.flatten), None
        if s.moving_average_decay:
            starts = job.start.initial_values or [variable.tensor for variable in variables]
            averages = Averages(variables, starts, s.moving_average_decay)
        optimizer = recipe.make_optimizer([p for p in job.model.parameters() if p.requires_grad], s)
        state = TrainingState(job.model, variables, optimizer, averages, job.position)
        if job.resumed:
            state.resume(job.resumed, job.start.prefix)
        return state

    def step(self, stream: Iterator[Batch], reporting: bool) -> dict[str, Any]:
        """Nothing here waits for the device, except fp16's check for overflow."""
        s, state = self.settings, self.state
        if state.averages:  # slim does not order this, and TensorFlow runs it before the update.
            state.averages.update(state.step)
        values: dict[str, Any] = {}
        for part in range(self.accumulation):
            with self.statistics.averaging(state.step - state.position.statistics_since):
                for name, value in self._backward(*next(stream), part).items():
                    values[name] = values.get(name, 0) + value / self.accumulation
        self.loss_sum += values[CLONE_LOSS]
        rate = recipe.learning_rate_at(state.step, self.base_rate, self.steps_per_epoch, s)
        values["learning_rate"] = state.optimizer.param_groups[0]["lr"] = rate
        if reporting:
            values[L2_LOSS] = recipe.l2_loss(self.regularized, s.weight_decay)
        self.scaler.unscale_(state.optimizer)
        self._add_l2_gradient()
        self.scaler.step(state.optimizer)
        self.scaler.update()
        state.optimizer.zero_grad()
        state.step += 1
        state.position.samples_seen += self.step_size
        return values

    def _backward(self, inputs: list[Any], targets: Any, part: int) -> dict[str, Tensor]:
        s, ranks, self._last_inputs = self.settings, self.ranks, inputs
        position = (
            self.state.position.samples_seen + (part * ranks.count + ranks.rank) * s.batch_size
        )
        devices.generator_of(ranks.device).manual_seed(
            batches.seed_for(s.seed, batches.DROPOUT, position)
        )
        is_last = ranks.count == 1 or part + 1 == self.accumulation
        with nullcontext() if is_last else self.parallel.no_sync():
            with devices.autocast(ranks.device, self.dtype):
                outputs = self.parallel(*inputs)
            logits, *aux = pytree.tree_map_only(Tensor, self._in_float32, outputs)
            losses = {MAIN_LOSS: self.loss(logits, targets)}
            for aux_logits in aux:
                losses[AUX_LOSS] = recipe.AUX_LOSS_WEIGHT * self.loss(aux_logits, targets)
            losses[CLONE_LOSS] = torch.stack(list(losses.values())).sum()
            self.scaler.scale(losses[CLONE_LOSS] / self.accumulation).backward()
        values = {name: loss.detach() for name, loss in losses.items()}
        if self.job.classifies:
            values["train/Accuracy"] = (logits.argmax(1) == targets).float().mean()
        return values

    def _in_float32(self, output: Tensor) -> Tensor:
        return output.float() if output.dtype == self.dtype else output

    @torch.no_grad()
    def _add_l2_gradient(self) -> None:
        """After the ranks' gradients are averaged, so that it enters once, as in slim."""
        weights = [weight for weight in self.regularized if weight.grad is not None]
        if weights and self.settings.weight_decay:
            grads: Any = [weight.grad for weight in weights]
            torch._foreach_add_(grads, weights, alpha=self.settings.weight_decay)

    def is_sound(self) -> bool:
        """Waits for the device. Weights can be finite, yet so large that the outputs are not."""
        with devices.evaluating(self.job.model), devices.autocast(self.ranks.device, self.dtype):
            outputs = pytree.tree_leaves(self.trained_part.forward(*self._last_inputs))
        usable = all((each < torch.inf).all() for each in outputs if isinstance(each, Tensor))
        return usable and bool(self.loss_sum.isfinite()) and self.state.is_finite()
