"""From slim's flags to its optimizer, its learning rate and its weight decay."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from torchslim.nets.layers import Weighted
from torchslim.settings.train import OptimizerSettings
from torchslim.train import optimizers

AUX_LOSS_WEIGHT = 0.4


def make_optimizer(parameters: Sequence[Tensor], s: OptimizerSettings) -> optimizers.SlotOptimizer:
    """Makes the optimizer. Its rate is a tensor, which the schedule fills before each step."""
    kinds: dict[str, tuple[Any, ...]] = {
        "sgd": (optimizers.SGD,),
        "momentum": (optimizers.Momentum, s.momentum),
        "rmsprop": (optimizers.RMSProp, s.rmsprop_decay, s.rmsprop_momentum, s.opt_epsilon),
        "adam": (optimizers.Adam, s.adam_beta1, s.adam_beta2, s.opt_epsilon),
        "adagrad": (optimizers.Adagrad, s.adagrad_initial_accumulator_value),
        "adadelta": (optimizers.Adadelta, s.adadelta_rho, s.opt_epsilon),
        "ftrl": (
            optimizers.Ftrl,
            s.ftrl_learning_rate_power,
            s.ftrl_initial_accumulator_value,
            s.ftrl_l1,
            s.ftrl_l2,
        ),
    }
    kind, *arguments = kinds[s.optimizer]
    return kind(parameters, torch.zeros((), device=parameters[0].device), *arguments)


def learning_rate_at(step: int, base: float, steps_per_epoch: float, s: OptimizerSettings) -> float:
    """slim's schedule, from the rate `base`."""
    decay_steps = max(int(steps_per_epoch * s.num_epochs_per_decay), 1)
    rate = base
    if s.learning_rate_decay_type == "exponential":
        rate = base * s.learning_rate_decay_factor ** (step // decay_steps)
    elif s.learning_rate_decay_type == "polynomial":
        rate += (s.end_learning_rate - base) * min(step / decay_steps, 1)
    if s.warmup_epochs:
        rate = min(rate, base * step / (steps_per_epoch * s.warmup_epochs))
    return rate


def regularized(model: nn.Module) -> list[Tensor]:
    """The weights that decay: slim's set in its nets, and elsewhere all kernels."""
    chosen = []
    for layer in model.modules():
        if isinstance(layer, Weighted) and layer.style:
            chosen += [getattr(layer, name) for name in layer.style.regularized]
        elif isinstance(layer, nn.Linear | nn.modules.conv._ConvNd):
            chosen.append(layer.weight)
    return list(dict.fromkeys(each for each in chosen if isinstance(each, nn.Parameter)))


@torch.no_grad()
def l2_loss(weights: Sequence[Tensor], weight_decay: float) -> Tensor | float:
    """slim's regularisation loss. It is only reported: `add_l2_gradient` applies it."""
    # In parts, so that no square of a whole large kernel is held.
    squares = (part.square().sum() for weight in weights for part in weight.split(256))
    return sum(squares) * (weight_decay / 2)


@torch.no_grad()
def add_l2_gradient(weights: Sequence[Tensor], weight_decay: float) -> None:
    """Adds that loss's gradient to the weights that have one."""
    live = [weight for weight in weights if weight.grad is not None]
    if live and weight_decay:
        grads: Any = [weight.grad for weight in live]
        torch._foreach_add_(grads, live, alpha=weight_decay)
