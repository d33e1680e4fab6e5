"""The training loop. It is the same code alone, under `num_clones` and under `torchrun`."""

import logging
import math
import signal
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from torchslim.errors import DataError, TrainingError
from torchslim.train import batches, devices, recipe
from torchslim.train.batches import Batch
from torchslim.train.job import Job, default_learning_rate
from torchslim.train.monitor import AUX_LOSS, MAIN_LOSS, Monitor
from torchslim.train.ranks import Ranks
from torchslim.train.scores import Scores, score
from torchslim.train.state import Averages, TrainingState
from torchslim.train.stopping import Stopped, handling_stop_signals
from torchslim.weights.naming import variables_of

log = logging.getLogger(__name__)

_FEWEST_STEPS = 100
# Batch norm averages over about the last twentieth of the run, until slim's decay is shorter.
_STATISTICS_WARM_UP = 20
_MEMORY_CURE = (
    "Lower --batch_size (and raise --accumulate_steps to keep the step's size), lower "
    "--train_image_size, or train fewer layers with --trainable_scopes."
)


class Trainer:
    """Entering it puts the model on its device and freezes it; leaving undoes both."""

    def __init__(self, job: Job, loss: recipe.Loss | None, ranks: Ranks) -> None:
        self.job, self.ranks, self.settings, self.model = job, ranks, job.settings, job.model
        s = job.settings
        workers = s.replicas_to_aggregate * s.num_clones // ranks.count if s.sync_replicas else 1
        self.accumulation = s.accumulate_steps * max(workers, 1)
        self.step_size = s.batch_size * self.accumulation * ranks.count
        # As in slim, clones play no part in the schedule.
        replicas = s.replicas_to_aggregate if s.sync_replicas else 1
        self.steps_per_epoch = len(job.training) / (s.batch_size * s.accumulate_steps * replicas)
        self.base_rate = default_learning_rate(self.model, s)
        self.dtype = None if s.strict_slim else devices.autocast_dtype(s.precision, ranks.device)
        self.scaler = torch.amp.GradScaler(ranks.device.type, enabled=self.dtype == torch.float16)
        self.own_loss, self.loss = loss, loss or self._cross_entropy()
        self.scores: Scores | None = None

    def _cross_entropy(self) -> recipe.Loss:
        text, classes, weights = self.settings.class_weights, self.job.start.classes, None
        if text and classes:
            weights = recipe.class_weights_from(text, self.job.training.labels, classes.count)
            weights = weights.to(self.ranks.device)
        return recipe.cross_entropy(self.settings.label_smoothing, weights)

    def run(self) -> int:
        """Trains to the last step, which it returns, and leaves the scored weights in the model."""
        with ExitStack() as stack:
            stack.enter_context(devices.explaining_memory(_MEMORY_CURE))
            self._set_up(stack)
            last_step, requests = self._last_step(), list[int]()
            if self.state.step >= last_step:
                log.warning(
                    "The run has reached its last step. Raise --max_number_of_steps to go on"
                )
            monitor = Monitor(
                self.job, self.state.step, last_step, self.step_size, self.ranks.is_chief
            )
            self.monitor = stack.enter_context(closing(monitor))
            with handling_stop_signals(requests.append), closing(self._batches()) as stream:  # type: ignore[type-var]
                self._loop(stream, last_step, requests)
            self._validate()
            if self.ranks.is_chief:
                self.job.folder.announce(self.state.step)
                self.job.folder.prune(self.state.step, self.settings.max_to_keep)
            if self.state.averages and self.settings.weights != "raw":
                self.state.averages.apply()
        return self.state.step

    def _set_up(self, stack: ExitStack) -> None:
        job, s, model, device = self.job, self.settings, self.model, self.ranks.device
        stack.enter_context(devices.placed(model, device))
        stack.enter_context(
            devices.overriding(torch.backends.cudnn, "benchmark", not s.strict_slim)
        )
        if s.strict_slim or s.precision == "float32":
            stack.enter_context(devices.full_float32())
        variables = variables_of(model, job.flatten)
        trained = {variable.tensor for variable in variables if variable.key in job.trainable}
        for parameter in model.parameters():
            stack.enter_context(
                devices.overriding(parameter, "requires_grad", parameter in trained)
            )
        stack.callback(model.zero_grad)
        model.train()
        self.norms: dict[Any, float] = {}  # Those whose decay warms up, with their own momentum.
        for layer in model.modules() if not s.strict_slim else ():
            if isinstance(layer, nn.modules.batchnorm._BatchNorm):
                layer.training = (
                    any(p.requires_grad for p in layer.parameters()) or not layer.affine
                )
                if layer.training and layer.momentum is not None:
                    stack.enter_context(devices.overriding(layer, "momentum", layer.momentum))
                    self.norms[layer] = layer.momentum
        self.regularized = recipe.regularized(model)
        optimizer = recipe.make_optimizer([p for p in model.parameters() if p.requires_grad], s)
        self.parallel = self.ranks.parallel(model)
        averages = None
        if s.moving_average_decay:
            starts = job.start.initial_values or [variable.tensor for variable in variables]
            averages = Averages(variables, starts, s.moving_average_decay)
        self.state = TrainingState(model, variables, optimizer, averages, job.position)
        if job.resumed:
            self.state.resume(job.resumed, job.start.prefix)
        self.saved_step = self.state.step if job.resumed else None

    def _last_step(self) -> int:
        job, s = self.job, self.settings
        wanted = job.position.epochs * len(job.training) - job.position.samples_seen
        by_epochs = self.state.step + math.ceil(wanted / self.step_size)
        last_step = s.max_number_of_steps or max(by_epochs, _FEWEST_STEPS)
        precision = str(self.dtype or torch.float32).removeprefix("torch.")
        log.info(
            "Training to step %d in %s: %d images a step, %s at rate %g, %s on %d x %s",
            *(last_step, job.folder.path, self.step_size, s.optimizer, self.base_rate),
            *(precision, self.ranks.count, self.ranks.device.type),
        )
        return last_step

    def _batches(self) -> Iterator[Batch]:
        s, examples, seen = self.settings, self.job.training, self.job.position.samples_seen
        draws = batches.shuffled_draws(len(examples), s.seed, seen, s.batch_size, self.ranks)
        return batches.batches(examples, draws, s.num_workers, self.ranks)

    def _loop(self, stream: Iterator[Batch], last_step: int, stop_requests: list[int]) -> None:
        s, state, first_step, saved_at = (
            self.settings,
            self.state,
            self.state.step,
            time.monotonic(),
        )
        self.loss_sum = torch.zeros(
            (), device=self.ranks.device
        )  # Carries any NaN to the next sync.
        while state.step < last_step:
            reporting = (state.step + 1) % s.log_every_n_steps == 0
            reporting |= state.step in (first_step, last_step - 1)
            values = self._step(stream, reporting)
            self.monitor.stepped()
            if reporting:
                self._report(values)
            time_to_save = 0 < s.save_interval_secs <= time.monotonic() - saved_at
            stopping, time_to_save = self.ranks.any(bool(stop_requests), time_to_save)
            scoring = _is_due(state.step, s.eval_every_n_steps)
            scoring |= time_to_save and s.eval_every_n_steps is None
            finished = state.step == last_step
            if (
                finished
                or stopping
                or time_to_save
                or scoring
                or _is_due(state.step, s.save_every_n_steps)
            ):
                with self.monitor.paused():
                    self._save(validating=scoring and not stopping and not finished)
                saved_at = time.monotonic()
            if stopping and not finished:
                log.warning("Stopped at step %d. The same command resumes", state.step)
                raise Stopped(stop_requests[0] if stop_requests else signal.SIGTERM)

    def _step(self, stream: Iterator[Batch], reporting: bool) -> dict[str, Any]:
        """One update. Nothing here waits for the device, except fp16's check for overflow."""
        s, state = self.settings, self.state
        if state.averages:  # slim does not order this, and TensorFlow runs it before the update.
            state.averages.update(state.step)
        age = state.step - state.position.statistics_since
        for layer, momentum in self.norms.items():
            layer.momentum = max(momentum, _STATISTICS_WARM_UP / (_STATISTICS_WARM_UP + 1 + age))
        values: dict[str, Any] = {}
        for part in range(self.accumulation):
            with self.monitor.waiting_for_data():
                batch = next(stream)
            for name, value in self._backward(batch, part).items():
                values[name] = values.get(name, 0) + value / self.accumulation
        self.loss_sum += values["Losses/clone_loss"]
        rate = recipe.learning_rate_at(state.step, self.base_rate, self.steps_per_epoch, s)
        values["learning_rate"] = state.optimizer.param_groups[0]["lr"] = rate
        if reporting:
            values["Losses/regularization_loss"] = recipe.l2_loss(self.regularized, s.weight_decay)
        self.scaler.unscale_(state.optimizer)
        self._add_l2_gradient()
        self.scaler.step(state.optimizer)
        self.scaler.update()
        state.optimizer.zero_grad()
        state.step += 1
        state.position.samples_seen += self.step_size
        return values

    def _backward(self, batch: Batch, part: int) -> dict[str, Tensor]:
        device, job = self.ranks.device, self.job
        self._check_labels(batch[1])
        images, targets = batches.to_device(batch, device, devices.memory_format(self.model))
        self.last_batch = images, targets
        self.monitor.summarise(self.state, images, batch[1])
        turn = (part * self.ranks.count + self.ranks.rank) * self.settings.batch_size
        seed = batches.seed_for(
            self.settings.seed, batches.DROPOUT, job.position.samples_seen + turn
        )
        devices.generator_of(device).manual_seed(seed)
        deferring = (
            isinstance(self.parallel, DistributedDataParallel) and part + 1 < self.accumulation
        )
        with self.parallel.no_sync() if deferring else nullcontext():  # type: ignore[operator]
            with torch.autocast(device.type, self.dtype, enabled=self.dtype is not None):
                outputs = (
                    self.parallel(images, aux=True) if job.uses_aux else [self.parallel(images)]
                )
                losses = {MAIN_LOSS: self.loss(outputs[0], targets)}
                if job.uses_aux:
                    losses[AUX_LOSS] = recipe.AUX_LOSS_WEIGHT * self.loss(outputs[1], targets)
            total = losses["Losses/clone_loss"] = torch.stack(list(losses.values())).sum()
            self.scaler.scale(total / self.accumulation).backward()
        values = {name: loss.detach() for name, loss in losses.items()}
        if self.own_loss is None:
            values["train/Accuracy"] = (outputs[0].argmax(1) == targets).float().mean()
        return values

    def _check_labels(self, labels: Any) -> None:
        """On the host. A dataset of ours was checked whole before the first step."""
        classes = self.job.start.classes
        if self.own_loss is None and classes and self.job.training.outputs is None:
            if labels.ndim != 1 or labels.dtype != torch.int64:
                raise DataError("Labels must be whole numbers, one an image. Or pass a loss.")
            for label in labels[(labels < 0) | (labels >= classes.count)][:1].tolist():
                raise DataError(
                    f"The label {label} is outside the model's {classes.count} classes."
                )

    @torch.no_grad()
    def _add_l2_gradient(self) -> None:
        """After the ranks' gradients are averaged, so that it enters once, as in slim."""
        weights = [weight for weight in self.regularized if weight.grad is not None]
        if weights and self.settings.weight_decay:
            grads: Any = [weight.grad for weight in weights]
            torch._foreach_add_(grads, weights, alpha=self.settings.weight_decay)

    def _report(self, values: dict[str, Any]) -> None:
        *means, loss_sum = self.ranks.mean(
            [*map(float, values.values()), float(self.loss_sum)]
        )  # Syncs.
        self._require(math.isfinite(loss_sum))
        self.loss_sum.zero_()
        values = dict(zip(values, means, strict=True))
        values["total_loss"] = values["Losses/clone_loss"] + values["Losses/regularization_loss"]
        self.monitor.report(self.state.step, values)

    def _require(self, finite: bool) -> None:
        if not finite:
            kept = "Nothing was saved"
            if self.saved_step is not None:
                kept = f"{self.job.folder.prefix(self.saved_step)} is kept"
            raise TrainingError(
                f"The loss or the weights became NaN or infinite by step {self.state.step}. "
                f"{kept}. Try --learning_rate={self.base_rate / 10:g}, --warmup_epochs=1 or "
                "--precision=float32."
            )

    def _save(self, validating: bool) -> None:
        state, folder = self.state, self.job.folder
        with devices.evaluating(self.model):  # Weights can be finite, yet too large to use.
            loss = self.loss_sum + self.loss(self.model(self.last_batch[0]), self.last_batch[1])
        (diverged,) = self.ranks.any(not (loss.isfinite() and state.is_finite()))  # Syncs.
        self._require(not diverged)
        if self.ranks.is_chief:
            folder.save(state.step, state.arrays(), state.described(self.job.card))
        self.saved_step = state.step
        log.info("Saved %s", folder.prefix(state.step))
        if validating:
            self._validate()
        if self.ranks.is_chief:
            folder.prune(state.step, self.settings.max_to_keep)

    def _validate(self) -> None:
        s, state, examples = self.settings, self.state, self.job.validation
        if examples is None:
            return
        averages = state.averages if s.weights != "raw" else None
        with averages.applied() if averages else nullcontext():
            self.ranks.take_from_chief(list(self.model.buffers()))  # Only the chief's are saved.
            self.scores = score(
                self.model,
                examples,
                self.job.card.labels,
                s.batch_size,
                s.num_workers,
                self.ranks,
                self.own_loss,
            )
        self.monitor.report_scores(state.step, self.scores)
        if self.ranks.is_chief:
            self.job.folder.record_accuracy(state.step, self.scores.merit)


def _is_due(step: int, interval: int | None) -> bool:
    return bool(interval and step % interval == 0)
