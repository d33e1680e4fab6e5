"""From slim's flags to its optimizer, its learning rate and its loss."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from torchslim.errors import UsageError
from torchslim.nets.layers import Weighted
from torchslim.train import optimizers
from torchslim.train.settings import OptimizerSettings

Loss = Callable[[Any, Any], Tensor]

AUX_LOSS_WEIGHT = 0.4


def make_optimizer(parameters: Sequence[Tensor], s: OptimizerSettings) -> optimizers.SlotOptimizer:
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
    return kind(parameters, 0.0, *arguments)  # The schedule sets the rate before each step.


def learning_rate_at(step: int, base: float, steps_per_epoch: float, s: OptimizerSettings) -> float:
    decay_steps = max(int(steps_per_epoch * s.num_epochs_per_decay), 1)
    rate = base
    if s.learning_rate_decay_type == "exponential":
        rate = base * s.learning_rate_decay_factor ** (step // decay_steps)
    elif s.learning_rate_decay_type == "polynomial":
        rate += (s.end_learning_rate - base) * min(step / decay_steps, 1)
    if s.warmup_epochs:
        rate = min(rate, base * step / (steps_per_epoch * s.warmup_epochs))
    return rate


def cross_entropy(smoothing: float, class_weights: Tensor | None) -> Loss:
    def loss(logits: Tensor, labels: Tensor) -> Tensor:
        each = F.cross_entropy(logits.float(), labels, reduction="none", label_smoothing=smoothing)
        # Not divided by the batch's total weight, so that it is the same however it is shared out.
        return (each if class_weights is None else each * class_weights[labels]).mean()

    return loss


def class_weights_from(text: str, labels: np.ndarray | None, num_classes: int) -> Tensor:
    if text.strip().lower() == "balanced":
        if labels is None:
            raise UsageError(
                "This dataset does not list its labels. Give class_weights as numbers."
            )
        counts = np.bincount(labels, minlength=num_classes)
        weights = len(labels) / np.count_nonzero(counts) / counts.clip(1)
    else:
        try:
            weights = np.array([float(part) for part in text.split(",") if part.strip()])
        except ValueError:
            weights = np.zeros(0)
        if len(weights) != num_classes or not np.all((weights >= 0) & np.isfinite(weights)):
            raise UsageError(
                f"--class_weights takes `balanced` or {num_classes} numbers from 0 up."
            )
    return torch.tensor(weights, dtype=torch.float32)


def regularized(model: nn.Module) -> list[Tensor]:
    """slim's L2 set for its own nets; in any other module, convolution and dense kernels."""
    chosen = []
    for layer in model.modules():
        if isinstance(layer, Weighted) and layer.style:
            chosen += [getattr(layer, name) for name in layer.style.regularized]
        elif isinstance(layer, nn.Linear | nn.modules.conv._ConvNd):
            chosen.append(layer.weight)
    return list(dict.fromkeys(each for each in chosen if isinstance(each, nn.Parameter)))


def l2_loss(tensors: Sequence[Tensor], weight_decay: float) -> Tensor | float:
    with torch.no_grad():
        return sum(part.square().sum() for tensor in tensors for part in tensor.split(256)) * (
            weight_decay / 2
        )
