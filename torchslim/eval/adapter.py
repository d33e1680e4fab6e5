"""One view of any model, a net of the zoo or a user's module, so that no later code asks which."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from torchslim.data import Preprocessing
from torchslim.data.labels import Classes
from torchslim.errors import UsageError
from torchslim.fast.inference import optimize
from torchslim.fast.rewriting import why_not_rewritable
from torchslim.nets.net import AUX, Net, check_batch
from torchslim.nets.registry import ZOO
from torchslim.runtime.devices import placed
from torchslim.runtime.precision import evaluating
from torchslim.settings.common import ModelSettings
from torchslim.weights.saving import unwrapped

_REPAID_AFTER = 16  # Images, for the time that `optimize` takes.
SLIMS_LEARNING_RATE = 0.01


class AdaptedModel:
    """Any module, as training and scoring use it."""

    layout = torch.contiguous_format  # Of its batches. It may call `view` on them.
    scope = ""  # What its variables' names start with in a checkpoint.

    def __init__(self, module: nn.Module) -> None:
        self.module, self.name = module, type(module).__name__

    @property
    def rewritable(self) -> Net | None:
        """The module, if it is a net that fast forms may stand in for."""
        return None

    def preprocessing(self, settings: ModelSettings) -> Preprocessing | None:
        """The evaluation preprocessing. None leaves it to the dataset's own transform."""
        name, size = settings.preprocessing_name, settings.image_size
        own = getattr(self.module, "transform", None)
        if isinstance(own, Preprocessing):
            return replace(own, name=name or own.name, size=size or own.size)
        if name and not size:
            raise UsageError("preprocessing_name needs image_size with a module of your own.")
        channels = 1 if settings.use_grayscale else 3
        return Preprocessing(name, size, channels) if name and size else None

    @property
    def stated_classes(self) -> Classes | None:
        """The classes that the module itself says that it has."""
        return None

    def classes(self, sample_inputs: Callable[[], Any]) -> Classes:
        """What its outputs stand for. A user's module is run to count them."""
        with evaluating(self.module):
            logits = self.module(sample_inputs())
        if not isinstance(logits, Tensor) or logits.ndim != 2:
            raise UsageError(
                "The model must return logits shaped [batch, classes], or pass a loss."
            )
        return Classes(logits.shape[1])

    def placed(self, device: torch.device) -> AbstractContextManager:
        """Keeps it on `device`, in its fastest layout, for the length of a `with` block."""
        return placed(self.module, device)

    def for_inference(self, image_count: int) -> nn.Module:
        """Its optimised form, if it has one and there are enough images to repay making it."""
        net = self.rewritable if image_count >= _REPAID_AFTER else None
        return optimize(net) if net else self.module

    def check_inputs(self, inputs: Any) -> None:
        """Refuses a batch that it cannot take, where that is known."""

    def uses_aux(self, image_size: int | None) -> bool:
        """Whether it has an auxiliary head that fits images of this size."""
        return False

    def is_head(self, key: str) -> bool:
        """Whether an entry of its state dict lies past the last feature map."""
        return False

    def is_aux(self, key: str) -> bool:
        """Whether an entry of its state dict belongs to an auxiliary head."""
        return False

    def default_learning_rate(self, heads_only: bool) -> float:
        return SLIMS_LEARNING_RATE

    def activations(self, inputs: Any) -> dict[str, Tensor]:
        """Its named inner outputs, if it has any."""
        return {}

    def record(self, classes: Classes | None, step: int) -> None:
        """Notes on the module, if it has a place for that, what it has been trained on."""

    def copy_from(self, trained: nn.Module) -> None:
        """Takes over the weights of a copy that another process has trained."""
        self.module.load_state_dict(trained.state_dict())


class AdaptedNet(AdaptedModel):
    """A net of the zoo."""

    module: Net
    layout = torch.channels_last

    def __init__(self, module: Net) -> None:
        self.module, self.name, self.scope = module, module.name, f"{module.scope}/"

    @property
    def rewritable(self) -> Net | None:
        return None if why_not_rewritable(self.module) else self.module

    @property
    def stated_classes(self) -> Classes:
        return Classes(
            self.module.num_classes, self.module.labels, self.module.labels_offset or None
        )

    def classes(self, sample_inputs: Callable[[], Any]) -> Classes:
        if not self.module.num_classes:
            raise UsageError(f"This {self.name} has no classifier to score. Fine-tune it first.")
        return self.stated_classes

    def placed(self, device: torch.device) -> AbstractContextManager:
        return placed(self.module, device, self.layout)

    def check_inputs(self, inputs: Any) -> None:
        check_batch(self.module, inputs)

    def uses_aux(self, image_size: int | None) -> bool:
        size = image_size or self.module.image_size
        return self.module.aux_fits(size, size)

    def is_head(self, key: str) -> bool:
        return key.split(".")[0] not in self.module.stage_names[: self.module.body_length]

    def is_aux(self, key: str) -> bool:
        return key.startswith(AUX)

    def default_learning_rate(self, heads_only: bool) -> float:
        with_frozen_body, with_body = ZOO[self.name].learning_rates
        return with_frozen_body if heads_only else with_body

    def activations(self, inputs: Any) -> dict[str, Tensor]:
        with evaluating(self.module):
            return self.module.end_points(inputs)

    def record(self, classes: Classes | None, step: int) -> None:
        self.module.global_step = step
        if classes:
            self.module.labels = list(classes.names or ()) or None
            self.module.labels_offset = classes.offset or 0

    def copy_from(self, trained: nn.Module) -> None:
        assert isinstance(trained, Net)
        if self.module.num_classes != trained.num_classes:
            self.module.reset_classifier(trained.num_classes)
        self.record(AdaptedNet(trained).stated_classes, trained.global_step)
        super().copy_from(trained)


def adapt_model(model: nn.Module) -> AdaptedModel:
    """Wraps a module, after taking it out of `torch.compile` or a data-parallel wrapper."""
    module = unwrapped(model)
    return AdaptedNet(module) if isinstance(module, Net) else AdaptedModel(module)
