import logging

import pytest
import torch
from goldens import difference, fill_synthetic, golden, nchw, uniform
from helpers import assert_identical
from test_captured_step import SCHEDULE, Branching, small_data, small_model

import torchslim
from torchslim.io import read_checkpoint
from torchslim.nets.layers import AvgPool
from torchslim.nets.net import Net
from torchslim.nets.window import Window
from torchslim.runtime.devices import placed
from torchslim.runtime.precision import evaluating
from torchslim.settings.train import OPTIMIZERS
from torchslim.train import trainer

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
FLAGS = {
    "model_name": "mobilenet_v1_025",
    "image_size": 32,
    "batch_size": 16,
    "max_number_of_steps": 100,
}


@pytest.mark.parametrize("name", torchslim.list_models())
def test_evaluation_matches_slim(name):
    section = golden(name)["eval"]
    model = fill_synthetic(Net(name, num_classes=7))
    with placed(model, torch.device("cuda"), torch.channels_last), evaluating(model):
        for form in model, torchslim.optimize(model):
            logits = form(nchw(uniform("input", section["input_shape"])).cuda())
            assert difference(logits.cpu(), section["logits"]) < 1e-5


@pytest.mark.parametrize("precision", ["auto", "float32", "fp16"])
def test_training_learns_and_saves_float32(records, precision, caplog):
    caplog.set_level(logging.INFO, "torchslim")
    trained = torchslim.fit(data=records, precision=precision, moving_average_decay=0.9, **FLAGS)
    assert "Each step runs fused Triton kernels in one CUDA graph" in caplog.text
    assert trained.scores.accuracy > 0.85
    assert {entry.dtype.name for entry in read_checkpoint(trained.checkpoint).entries.values()} == {
        "float32",
        "int64",
    }


@pytest.mark.parametrize("captured", [False, True])
def test_a_step_never_waits_for_the_device(records, captured, monkeypatch):
    def watched(*arguments):
        step = fastest_step(*arguments)

        def run(batches):
            torch.cuda.set_sync_debug_mode("error")
            try:
                return step(batches)
            finally:
                torch.cuda.set_sync_debug_mode("default")

        return run

    fastest_step = trainer.fastest_step
    monkeypatch.setattr(trainer, "fastest_step", watched)
    flags = FLAGS | {"moving_average_decay": 0.9, "cuda_graph": captured}
    assert torchslim.fit(data=records, **flags).step == 100


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_twenty_captured_steps_are_the_eager_ones(optimizer, monkeypatch, caplog):
    caplog.set_level(logging.INFO, "torchslim")
    monkeypatch.setattr(torch.backends.cudnn, "deterministic", True)
    flags = SCHEDULE | {"optimizer": optimizer, "accumulate_steps": 2, "clone_on_cpu": False}
    torchslim.fit(small_model(), small_data(), train_dir="eager", cuda_graph=False, **flags)
    torchslim.fit(small_model(), small_data(), train_dir="captured", **flags)
    assert "Each step runs PyTorch's operators in one CUDA graph" in caplog.text
    assert_identical("captured", "eager")


def test_a_module_that_cannot_be_captured_runs_eagerly(caplog):
    flags = SCHEDULE | {"cuda_graph": True, "clone_on_cpu": False}
    assert torchslim.fit(Branching(192, 3), small_data(), **flags).step == 20
    assert "Going on with plain steps" in caplog.text


@pytest.mark.parametrize("cached", [False, True])
def test_heads_train_on_a_frozen_trunk(small_checkpoint, records, cached, caplog):
    caplog.set_level(logging.INFO, "torchslim")
    trained = torchslim.fit(small_checkpoint, records, cache_features=cached)
    assert ("Caching" in caplog.text) == cached and "Not running" not in caplog.text
    on_cpu = torchslim.evaluate(trained.checkpoint, records, clone_on_cpu=True)
    assert difference(trained.scores.confidences, on_cpu.confidences) < 1e-4


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two CUDA devices")
def test_two_gpus(records):
    assert torchslim.fit(data=records, num_clones=2, **FLAGS).scores.accuracy > 0.85


def test_a_padded_average_has_the_cpus_gradient_in_channels_last():
    layer, inputs, grads = AvgPool(Window((3, 3))), torch.randn(2, 8, 9, 9), []
    for device in "cpu", "cuda":
        x = inputs.to(device, memory_format=torch.channels_last).requires_grad_()
        layer(x).square().sum().backward()
        grads.append(x.grad.cpu())
    assert difference(*grads) < 1e-5
