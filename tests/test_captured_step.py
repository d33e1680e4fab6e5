"""The GPU's step without a GPU.

`make_fx` stands in for a CUDA graph. It too records a function once, freezes every Python number
in it, and refuses to read a tensor's value on the host.
"""

import logging
from contextlib import ExitStack
from types import SimpleNamespace

import pytest
import torch
from goldens import difference
from helpers import assert_identical
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.data import TensorDataset

import torchslim
from torchslim import fit
from torchslim.fast import cpu, fused_training
from torchslim.fast.rewriting import finish_and_join
from torchslim.io import read_checkpoint
from torchslim.nets import layers
from torchslim.nets.containers import Chain
from torchslim.nets.window import Window
from torchslim.runtime import capture
from torchslim.settings.train import OPTIMIZERS
from torchslim.train import fast_step, gradients
from torchslim.train.trainer import Trainer

SCHEDULE = {"max_number_of_steps": 20, "warmup_epochs": 1, "num_epochs_per_decay": 0.5}
SCHEDULE |= {"batch_size": 4, "moving_average_decay": 0.6, "clone_on_cpu": True}


@pytest.fixture
def as_on_a_gpu(monkeypatch, caplog):
    """A context in which steps are traced and replayed. It gives the list of replays."""
    replays = []

    def record(function, stream):
        trace, results = torch.no_grad()(make_fx(function)()), {}
        replay = lambda: replays.append(trace) or results.update(trace())  # noqa: E731
        return SimpleNamespace(replay=replay, reset=lambda: None), results

    def enter():
        stack = ExitStack()
        patch = stack.enter_context(monkeypatch.context())
        patch.setattr(capture, "record", record)
        patch.setattr(capture, "warm_up", lambda function: function())
        patch.setattr(fast_step, "can_capture", lambda _: True)
        return stack

    caplog.set_level(logging.INFO, "torchslim")
    enter.replays = replays
    return enter


def small_model():
    torch.manual_seed(0)
    style = layers.Style(layers.Norm(0.7, 0.001, scale=True))
    conv, dense = (
        layers.Conv2d(3, 6, Window((3, 3), 2), style),
        layers.Linear(96, 3, layers.Style(activation=None)),
    )
    conv.reset_parameters(), dense.reset_parameters()
    return Chain(
        [("conv", conv), ("flat", layers.Flatten()), ("drop", nn.Dropout()), ("fc", dense)]
    )


def small_data():
    generator = torch.Generator().manual_seed(0)
    return TensorDataset(torch.randn(14, 3, 8, 8, generator=generator), torch.arange(14) % 3)


@pytest.mark.parametrize(
    "flags",
    [
        *({"optimizer": name} for name in OPTIMIZERS),
        {"accumulate_steps": 3, "class_weights": "1,2,3", "label_smoothing": 0.1},
        {"precision": "bf16"},
        {"precision": "fp16", "optimizer": "adam"},
    ],
    ids=str,
)
def test_twenty_replayed_steps_are_the_eager_ones(flags, as_on_a_gpu, monkeypatch):
    monkeypatch.setattr(gradients, "_GROWTH_INTERVAL", 2)  # So that fp16 grows, and overflows.
    eager = fit(small_model(), small_data(), train_dir="eager", **SCHEDULE, **flags)
    with as_on_a_gpu():
        replayed = fit(small_model(), small_data(), train_dir="replayed", **SCHEDULE, **flags)
    assert len(as_on_a_gpu.replays) == 21 and len(set(as_on_a_gpu.replays)) == 1
    assert_identical(replayed.checkpoint, eager.checkpoint)


def test_a_frozen_number_would_show(as_on_a_gpu, monkeypatch):
    def with_a_python_rate(trainer, *arguments):
        group = trainer.optimizer.param_groups[0]
        group["lr"] = torch.zeros(())
        rate = set_schedule(trainer, *arguments)
        group["lr"] = rate
        return rate

    set_schedule = Trainer.set_schedule
    monkeypatch.setattr(Trainer, "set_schedule", with_a_python_rate)
    eager = fit(small_model(), small_data(), train_dir="eager", **SCHEDULE).model
    with as_on_a_gpu():
        replayed = fit(small_model(), small_data(), train_dir="replayed", **SCHEDULE).model
    assert difference(replayed.fc.weight.detach(), eager.fc.weight.detach()) > 1e-3


def test_fp16_overflows_are_survived_and_the_scale_is_saved(monkeypatch):
    monkeypatch.setattr(gradients, "_FIRST_SCALE", 2.0**24)
    flags = SCHEDULE | {"precision": "fp16"}
    whole = fit(small_model(), small_data(), train_dir="whole", **flags)
    for steps in 3, 20:
        fit(
            small_model(), small_data(), train_dir="parts", **flags | {"max_number_of_steps": steps}
        )
    assert read_checkpoint("parts/model.ckpt-3")["current_loss_scale"] == 2**21
    assert 1 < read_checkpoint("whole")["current_loss_scale"] < 2**21
    assert_identical("parts", whole.checkpoint)


class Branching(nn.Linear):
    def forward(self, x):
        return super().forward(x.flatten(1)) * (2 if x.sum() > 0 else 1)


@pytest.mark.parametrize(("asked", "said"), [(None, "Your own code"), (True, "Not running")])
def test_a_module_that_cannot_be_captured_runs_eagerly(asked, said, as_on_a_gpu, caplog):
    def train(folder):
        torch.manual_seed(0)
        return fit(Branching(192, 3), small_data(), train_dir=folder, cuda_graph=asked, **SCHEDULE)

    eager = train("eager")
    with as_on_a_gpu():
        assert_identical(train("tried").checkpoint, eager.checkpoint)
    assert said in caplog.text and not as_on_a_gpu.replays


def missing_compiler(parts):
    raise RuntimeError("Failed to find C compiler")


def detached_join(parts):
    """The right output, and wrong gradients."""
    joined = finish_and_join(parts)
    return joined.detach() + 0.5 * (joined - joined.detach())


@pytest.mark.parametrize("precision", ["float32", "bf16"])
@pytest.mark.parametrize(
    ("join", "said"),
    [
        (finish_and_join, "Each step runs fused Triton kernels in one CUDA graph"),
        (missing_compiler, "Triton kernels in one CUDA graph: Failed to find C compiler"),
        (detached_join, "differs from the plain step"),
    ],
)
def test_a_fast_form_that_fails_or_disagrees_is_dropped(
    join, said, precision, small_checkpoint, records, as_on_a_gpu, monkeypatch, caplog
):
    kernels = fused_training.Kernels(join)
    monkeypatch.setattr(fused_training, "triton_kernels", lambda: kernels)
    monkeypatch.setattr(cpu, "is_available", lambda: False)  # A GPU's run has no use for those.
    flags = {"trainable_scopes": "Conv2d_1[23],Logits", "max_number_of_steps": 2, "batch_size": 16}
    flags |= {"precision": precision, "image_size": 64, "clone_on_cpu": True}
    with as_on_a_gpu():
        trained = fit(small_checkpoint, records, train_dir="tried", **flags)
    assert said in caplog.text
    if join is not finish_and_join:
        assert "Each step runs PyTorch's operators in one CUDA graph" in caplog.text
        assert_identical(trained.checkpoint, fit(small_checkpoint, records, **flags).checkpoint)
    assert torchslim.load("tried").global_step == 2


def test_a_layer_that_never_runs_is_not_decayed():
    model = nn.Linear(192, 3)
    model.spare = nn.Linear(2, 2)
    images, labels = small_data().tensors
    before = model.spare.weight.clone()
    fit(
        model,
        TensorDataset(images.flatten(1), labels),
        precision="fp16",
        weight_decay=1,
        **SCHEDULE,
    )
    assert torch.equal(model.spare.weight, before)
