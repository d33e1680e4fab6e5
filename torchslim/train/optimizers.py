"""slim's seven optimizers, with TensorFlow's update rules, defaults and slot names.

Each state entry is named as TensorFlow names the slot: `<variable>/RMSProp_1` is
`optimizer.state[parameter]["RMSProp_1"]`. The learning rate may be a tensor on the device, and a
step then reads nothing from the host.
"""

import inspect
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

Group = dict[str, Any]
Tensors = list[Tensor]
Rate = float | Tensor

_PIECE = 1 << 19  # Values.
_VECTOR_SCALE = 0.3  # Of biases and of batch norm's variables, which work on normalised values.


class SlotOptimizer(torch.optim.Optimizer):
    """Updates all of a group's parameters at once, with PyTorch's multi-tensor operations."""

    scalars: tuple[str, ...] = ()
    """Entries of a group that TensorFlow saves as variables of their own."""
    updates_in_pieces = True
    """Whether `update` changes only the values it is given, so that it can take them in pieces."""

    def add_param_group(self, param_group: Group) -> None:
        """Adds a group of parameters."""
        # The method's wrapper imports all of `torch.compile`, which takes as long as torch itself.
        inspect.unwrap(torch.optim.Optimizer.add_param_group)(self, param_group)

    def initial_slots(self, group: Group) -> dict[str, float]:
        """Each slot's name and starting value."""
        return {}

    def update(self, group: Group, weights: Tensors, grads: Tensors, *slots: Any) -> None:
        """One step, in place. `slots` are in the order of `initial_slots`."""
        raise NotImplementedError

    def slots_of(self, parameter: Tensor, group: Group) -> dict[str, Tensor]:
        """The parameter's slots by name, made on first use."""
        state = self.state[parameter]
        if not state:
            for name, value in self.initial_slots(group).items():
                state[name] = torch.full_like(parameter, value)
        return state

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Updates each parameter that has a gradient. Returns what `closure` does, if given."""
        with torch.enable_grad():
            loss = closure() if closure else None
        for group in self.param_groups:
            if weights := [weight for weight in group["params"] if weight.grad is not None]:
                states = [self.slots_of(weight, group) for weight in weights]
                slots = ([state[name] for state in states] for name in self.initial_slots(group))
                tensors = [weights, [weight.grad.to_dense() for weight in weights], *slots]
                in_pieces = self.updates_in_pieces and all(weight.is_cpu for weight in weights)
                for piece in _pieces(tensors) if in_pieces else [tensors]:
                    self.update(group, *piece)
        return loss


def _pieces(tensors: list[Tensors]) -> Iterator[list[Tensors]]:
    """Cuts matching lists of tensors into pieces that stay in a CPU's cache through an update."""
    piece: list[Sequence[Tensor]] = []
    size = 0
    for matching in zip(*tensors, strict=True):
        count = -(-matching[0].numel() // _PIECE)
        for rows in (
            zip(*(each.chunk(count) for each in matching), strict=True) if count > 1 else [matching]
        ):
            piece.append(rows)
            size += rows[0].numel()
            if size >= _PIECE // 2:
                yield [*map(list, zip(*piece, strict=True))]
                piece, size = [], 0
    if piece:
        yield [*map(list, zip(*piece, strict=True))]


def _average_squares(averages: Tensors, values: Tensors, decay: float) -> None:
    torch._foreach_mul_(averages, decay)
    torch._foreach_addcmul_(averages, values, values, 1 - decay)


def _root(values: Tensors, epsilon: float) -> Tensors:
    roots = list(torch._foreach_add(values, epsilon))
    torch._foreach_sqrt_(roots)
    return roots


def _over_root(rate: Rate, values: Tensors, epsilon: float) -> Tensors:
    results = list(torch._foreach_add(values, epsilon))
    torch._foreach_rsqrt_(results)
    torch._foreach_mul_(results, rate)
    return results


def _descend(weights: Tensors, moves: Tensors, rate: Rate) -> None:
    torch._foreach_sub_(weights, torch._foreach_mul(moves, rate))


class SGD(SlotOptimizer):
    """`tf.train.GradientDescentOptimizer`."""

    def __init__(self, params: ParamsT, lr: Rate = 0.01) -> None:
        super().__init__(params, {"lr": lr})

    def update(self, group: Group, weights: Tensors, grads: Tensors, *slots: Any) -> None:
        _descend(weights, grads, group["lr"])


class Momentum(SlotOptimizer):
    """`tf.train.MomentumOptimizer`."""

    def __init__(self, params: ParamsT, lr: Rate = 0.01, momentum: float = 0.9) -> None:
        super().__init__(params, {"lr": lr, "momentum": momentum})

    def initial_slots(self, group: Group) -> dict[str, float]:
        return {"Momentum": 0}

    def update(self, group: Group, weights: Tensors, grads: Tensors, *slots: Any) -> None:
        (velocities,) = slots
        torch._foreach_mul_(velocities, group["momentum"])
        torch._foreach_add_(velocities, grads)
        _descend(weights, velocities, group["lr"])


class RMSProp(SlotOptimizer):
    """`tf.train.RMSPropOptimizer`.

    Unlike PyTorch's, the mean square starts at 1, epsilon is inside the root, and the rate is
    inside the momentum.
    """

    def __init__(
        self,
        params: ParamsT,
        lr: Rate = 0.01,
        decay: float = 0.9,
        momentum: float = 0.9,
        epsilon: float = 1.0,
    ) -> None:
        super().__init__(params, {"lr": lr, "decay": decay, "momentum": momentum, "eps": epsilon})

    def initial_slots(self, group: Group) -> dict[str, float]:
        return {"RMSProp": 1, "RMSProp_1": 0}

    def update(self, group: Group, weights: Tensors, grads: Tensors, *slots: Any) -> None:
        squares, moves = slots
        _average_squares(squares, grads, group["decay"])
        torch._foreach_mul_(moves, group["momentum"])
        torch._foreach_addcmul_(moves, grads, _over_root(group["lr"], squares, group["eps"]))
        torch._foreach_sub_(weights, moves)


class Adam(SlotOptimizer):
    """`tf.train.AdamOptimizer`. Unlike PyTorch's, it adds epsilon before the bias correction."""

    scalars = "beta1_power", "beta2_power"
    updates_in_pieces = False  # Each update advances the powers.

    def __init__(
        self,
        params: ParamsT,
        lr: Rate = 0.01,
        beta1: float = 0.9,
        beta2: float = 0.999,
        epsilon: float = 1.0,
    ) -> None:
        # In float32, as TensorFlow has them: 1 - beta2 differs in its fifth digit otherwise.
        betas = {"beta1": float(np.float32(beta1)), "beta2": float(np.float32(beta2))}
        super().__init__(params, {"lr": lr, "eps": epsilon, **betas})

    def add_param_group(self, param_group: Group) -> None:
        """Adds a group, with powers of its own on its parameters' device."""
        super().add_param_group(param_group)
        device = next((each.device for each in param_group["params"]), None)
        for beta in "beta1", "beta2":
            param_group[f"{beta}_power"] = torch.tensor(
                param_group[beta], dtype=torch.float32, device=device
            )

    def initial_slots(self, group: Group) -> dict[str, float]:
        return {"Adam": 0, "Adam_1": 0}

    def update(self, group: Group, weights: Tensors, grads: Tensors, *slots: Any) -> None:
        means, squares = slots
        torch._foreach_lerp_(means, grads, 1 - group["beta1"])
        _average_squares(squares, grads, group["beta2"])
        roots = torch._foreach_sqrt(squares)
        torch._foreach_add_(roots, group["eps"])
        rate = group["lr"] * (1 - group["beta2_power"]) ** 0.5 / (1 - group["beta1_power"])
        torch._foreach_div_(roots, self._rates(rate, weights))
        torch._foreach_addcdiv_(weights, means, roots, -1)
        group["beta1_power"] *= group["beta1"]
        group["beta2_power"] *= group["beta2"]

    def _rates(self, rate: Tensor, weights: Tensors) -> Any:
        return rate


class RelativeAdam(Adam):
    """Adam, with each kernel's rate in proportion to its root mean square, as Adafactor has it.

    Kernels differ in scale a hundredfold between nets, so no absolute rate suits them all.
    """

    def _rates(self, rate: Tensor, weights: Tensors) -> Any:
        kernels = [each for each in weights if each.ndim > 1]
        norms = dict(zip(kernels, torch._foreach_norm(kernels) if kernels else (), strict=True))
        vector_rate = rate * _VECTOR_SCALE
        # The floor is a tenth of a usual initial value, so that a kernel of zeros still moves.
        return [
            norms[each].clamp(min=0.1 * len(each) ** 0.5) * (rate / each.numel() ** 0.5)
            if each.ndim > 1
            else vector_rate
            for each in weights
        ]


class Adagrad(SlotOptimizer):
    """`tf.train.AdagradOptimizer`. It has no epsilon, and its accumulator starts above zero."""

    def __init__(self, params: ParamsT, lr: Rate = 0.01, initial_accumulator: float = 0.1) -> None:
        super().__init__(params, {"lr": lr, "initial_accumulator": initial_accumulator})

    def initial_slots(self, group: Group) -> dict[str, float]:
        return {"Adagrad": group["initial_accumulator"]}

    def update(self, group: Group, weights: Tensors, grads: Tensors, *slots: Any) -> None:
        (squares,) = slots
        torch._foreach_addcmul_(squares, grads, grads)
        torch._foreach_addcmul_(weights, grads, _over_root(group["lr"], squares, 0), -1)


class Adadelta(SlotOptimizer):
    """`tf.train.AdadeltaOptimizer`."""

    def __init__(
        self, params: ParamsT, lr: Rate = 0.01, rho: float = 0.95, epsilon: float = 1.0
    ) -> None:
        super().__init__(params, {"lr": lr, "rho": rho, "eps": epsilon})

    def initial_slots(self, group: Group) -> dict[str, float]:
        return {"Adadelta": 0, "Adadelta_1": 0}

    def update(self, group: Group, weights: Tensors, grads: Tensors, *slots: Any) -> None:
        squares, move_squares = slots
        _average_squares(squares, grads, group["rho"])
        moves = _root(move_squares, group["eps"])
        torch._foreach_div_(moves, _root(squares, group["eps"]))
        torch._foreach_mul_(moves, grads)
        _average_squares(move_squares, moves, group["rho"])
        _descend(weights, moves, group["lr"])


class Ftrl(SlotOptimizer):
    """`tf.train.FtrlOptimizer`. It rebuilds weights from its slots, so it erases a warm start."""

    def __init__(
        self,
        params: ParamsT,
        lr: Rate = 0.01,
        power: float = -0.5,
        initial_accumulator: float = 0.1,
        l1: float = 0.0,
        l2: float = 0.0,
    ) -> None:
        defaults = {"power": power, "initial_accumulator": initial_accumulator, "l1": l1, "l2": l2}
        super().__init__(params, {"lr": lr, **defaults})

    def initial_slots(self, group: Group) -> dict[str, float]:
        return {"Ftrl": group["initial_accumulator"], "Ftrl_1": 0}

    def update(self, group: Group, weights: Tensors, grads: Tensors, *slots: Any) -> None:
        (squares, linears), l1 = slots, group["l1"]
        # The rule divides by the rate. At zero, as a warm-up starts, the step changes nothing.
        rate = torch.as_tensor(group["lr"])
        active = (rate > 0).float()
        rate, grads = rate + (1 - active), list(torch._foreach_mul(grads, active))
        before = torch._foreach_pow(squares, -group["power"])
        torch._foreach_addcmul_(squares, grads, grads)
        after = torch._foreach_pow(squares, -group["power"])
        growth = torch._foreach_sub(after, before)
        torch._foreach_div_(growth, rate)
        torch._foreach_add_(linears, grads)
        torch._foreach_addcmul_(linears, growth, weights, -1)
        shrunk = torch._foreach_clamp_max(torch._foreach_clamp_min(linears, -l1), l1)
        torch._foreach_sub_(shrunk, linears)
        torch._foreach_div_(after, rate)
        torch._foreach_add_(after, 2 * group["l2"])
        torch._foreach_mul_(shrunk, active)
        torch._foreach_mul_(weights, 1 - active)
        torch._foreach_addcdiv_(weights, shrunk, after)
