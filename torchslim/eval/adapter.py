"""One view of any model, a net of the zoo or a user's module, so that no later code asks which."""

from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from torchslim.data import imagenet
from torchslim.data.holdout import HeldOut
from torchslim.data.labels import Classes
from torchslim.data.transforms.preprocessing import Preprocessing, Transform, UnknownPreprocessing
from torchslim.errors import UsageError
from torchslim.fast.inference import Stages, optimize
from torchslim.fast.rewriting import why_not_rewritable
from torchslim.graphs.net import ImportedNet
from torchslim.nets.layers import MOMENTUM, BatchNorm
from torchslim.nets.model import Model
from torchslim.nets.net import AUX, Net, check_batch
from torchslim.nets.registry import ZOO
from torchslim.runtime.devices import placed
from torchslim.runtime.overrides import overriding
from torchslim.runtime.precision import evaluating
from torchslim.settings.common import ModelSettings
from torchslim.sizes import Size, sides
from torchslim.weights.describing import following_its_head, labels_of
from torchslim.weights.saving import top_scope, unwrapped

_REPAID_AFTER = 64  # Images, for the time that `optimize` and loading its kernels take.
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

    def preprocessing(self, settings: ModelSettings) -> Transform | None:
        """The evaluation preprocessing. None leaves it to the dataset's own transform."""
        name, size = settings.preprocessing_name, settings.image_size
        own = getattr(self.module, "transform", None)
        if isinstance(own, Preprocessing):
            how = replace(own, name=name or own.name, size=size or own.size)
        elif isinstance(own, UnknownPreprocessing) and name:
            how = Preprocessing(name, size or own.size, own.channels)
        elif name and size:
            how = Preprocessing(name, size, 1 if settings.use_grayscale else 3)
        elif name:
            raise UsageError("preprocessing_name needs image_size with a module of your own.")
        else:
            return own if isinstance(own, UnknownPreprocessing) else None
        scale = settings.scale_photos
        return how if scale is None else replace(how, scale_photos=scale)

    @property
    def linear_head(self) -> nn.Linear | nn.Conv2d | None:
        """The last layer, if it is known and the outputs are linear in what it reads."""
        return None

    @property
    def held_out(self) -> HeldOut | None:
        """The images that its training held out, if that is known."""
        return None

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

    def feature_extractor(self, image_count: int) -> Callable[[Tensor], Any]:
        """Makes the function that gives what its last layer reads; failing that, its outputs."""
        return self.module

    def operations(self, inputs: Tensor) -> tuple[int, int]:
        """For one image, the multiplications of its kernels and the values that they write."""
        counts = [0, 0]

        def count(layer: Any, _: Any, output: Tensor) -> None:
            counts[0] += output.numel() * layer.weight[0].numel()
            counts[1] += output.numel()

        with ExitStack() as hooks, evaluating(self.module):
            for layer in self.module.modules():
                if isinstance(weight := getattr(layer, "weight", None), Tensor) and weight.ndim > 1:
                    hooks.enter_context(layer.register_forward_hook(count))
            self.module(inputs[:1])
        return counts[0], counts[1]

    def placed(self, device: torch.device) -> AbstractContextManager:
        """Keeps it on `device`, in its fastest layout, for the length of a `with` block."""
        return placed(self.module, device)

    def for_inference(self, image_count: int) -> nn.Module:
        """Its optimised form, if it has one and there are enough images to repay making it."""
        net = self.rewritable if image_count >= _REPAID_AFTER else None
        return optimize(net) if net else self.module

    def check_inputs(self, inputs: Any) -> None:
        """Refuses a batch that it cannot take, where that is known."""

    def uses_aux(self, image_size: Size | None) -> bool:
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

    def use_slims_decay(self, stack: ExitStack) -> None:
        """Gives slim's decay to batch norms that were left at their default, until `stack` ends."""

    def record(
        self, classes: Classes | None, how: Transform | None, held_out: HeldOut | None
    ) -> None:
        """Notes on the module, if it has a place for that, what it is trained on."""

    def record_step(self, step: int) -> None:
        """Notes on the module, if it has a place for that, how far it is trained."""

    def copy_from(self, trained: nn.Module) -> None:
        """Takes over the weights of a copy that another process has trained."""
        self.module.load_state_dict(trained.state_dict())


class AdaptedOwn(AdaptedModel):
    """A model that torchslim made, which carries its own classes and preprocessing."""

    module: Model
    layout = torch.channels_last

    @property
    def stated_classes(self) -> Classes:
        net = following_its_head(self.module)
        names, weight = labels_of(net), getattr(net.get_classifier(), "weight", None)
        is_bare = names is None and net.label_ids is None and isinstance(weight, Tensor)
        is_imagenet = is_bare and imagenet.is_its_head(weight)  # type: ignore[arg-type]
        return Classes(net.num_classes, names, net.label_ids, is_imagenet, net.task)

    @property
    def held_out(self) -> HeldOut | None:
        return self.module.held_out

    def classes(self, sample_inputs: Callable[[], Any]) -> Classes:
        if not self.module.num_classes:
            raise UsageError(f"This {self.name} has no classifier to score. Fine-tune it first.")
        return self.stated_classes

    @property
    def linear_head(self) -> nn.Linear | nn.Conv2d | None:
        head: Any = self.module.get_classifier()
        is_plain = getattr(head, "activation", None) is getattr(head, "BatchNorm", None) is None
        return head if isinstance(head, nn.Linear | nn.Conv2d) and is_plain else None

    def feature_extractor(self, image_count: int) -> Callable[[Tensor], Any]:
        return self._input_of_head if self.linear_head else self.module

    def _input_of_head(self, images: Tensor) -> Tensor:
        head: Any = self.linear_head
        seen: list[Tensor] = []
        with head.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0])):
            self.module(images)
        if isinstance(head, nn.Linear):
            return seen[0]
        # A map of logits is averaged, and that is the same as averaging what the kernel reads.
        return F.unfold(seen[0], head.kernel_size).mean(2)

    def record(
        self, classes: Classes | None, how: Transform | None, held_out: HeldOut | None
    ) -> None:
        net = self.module
        net.held_out = held_out
        if isinstance(how, Preprocessing):
            net.transform = how
        if classes:
            net.get_classifier().has_been_trained = True  # type: ignore[assignment]
            net.task = classes.task
            net.label_ids = list(classes.ids or ()) or None
            if (names := list(classes.names or ()) or None) != labels_of(net):
                net.labels, net.earlier_labels = names, names and list(names)

    def record_step(self, step: int) -> None:
        self.module.global_step = step

    def copy_from(self, trained: nn.Module) -> None:
        assert isinstance(trained, Model)
        vars(self.module).update(vars(following_its_head(self.module)))
        if self.module.num_classes != trained.num_classes:
            self.module.reset_classifier(trained.num_classes)
        self.record(AdaptedOwn(trained).stated_classes, trained.transform, trained.held_out)
        self.record_step(trained.global_step)
        super().copy_from(trained)


class AdaptedGraph(AdaptedOwn):
    """An imported graph."""

    module: ImportedNet

    def __init__(self, module: ImportedNet) -> None:
        self.module, self.name = module, module.name

    def for_inference(self, image_count: int) -> nn.Module:
        hooked = any(
            each._forward_hooks or each._forward_pre_hooks for each in self.module.modules()
        )
        return optimize(self.module) if image_count >= _REPAID_AFTER and not hooked else self.module

    def is_head(self, key: str) -> bool:
        return key.rpartition(".")[0] in self.module.head_names


class AdaptedNet(AdaptedOwn):
    """A net of the zoo."""

    module: Net

    def __init__(self, module: Net) -> None:
        self.module, self.name, self.scope = module, module.name, top_scope(module)

    @property
    def rewritable(self) -> Net | None:
        return None if why_not_rewritable(self.module) else self.module

    def placed(self, device: torch.device) -> AbstractContextManager:
        return placed(self.module, device, self.layout)

    def check_inputs(self, inputs: Any) -> None:
        check_batch(self.module, inputs)

    def feature_extractor(self, image_count: int) -> Callable[[Tensor], Any]:
        net = self.rewritable if image_count >= _REPAID_AFTER and self.linear_head else None
        if net is None:
            return super().feature_extractor(image_count)
        stages = Stages([getattr(net, name) for name in net.stage_names[: net.head_start]])
        return lambda images: stages(images).flatten(1)

    def uses_aux(self, image_size: Size | None) -> bool:
        return self.module.aux_fits(*sides(image_size or self.module.image_size))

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

    def use_slims_decay(self, stack: ExitStack) -> None:
        if self.module.options.get("batch_norm_decay") is None:
            for layer in self.module.modules():
                if isinstance(layer, BatchNorm) and layer.momentum == MOMENTUM:
                    stack.enter_context(overriding(layer, "momentum", 1 - layer.slims_decay))


def adapt_model(model: nn.Module) -> AdaptedModel:
    """Wraps a module, after taking it out of `torch.compile` or a data-parallel wrapper."""
    module = unwrapped(model)
    if isinstance(module, ImportedNet):
        return AdaptedGraph(module)
    return AdaptedNet(module) if isinstance(module, Net) else AdaptedModel(module)
