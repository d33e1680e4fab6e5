import pytest
import torch
from goldens import difference, fill_synthetic, golden, nchw, uniform

import torchslim
from torchslim.io import read_checkpoint
from torchslim.nets.net import Net
from torchslim.train import devices
from torchslim.train.step import Stepper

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
    with devices.placed(model, torch.device("cuda")), devices.evaluating(model):
        logits = model(nchw(uniform("input", section["input_shape"])).cuda())
    assert difference(logits.cpu(), section["logits"]) < 1e-5


@pytest.mark.parametrize("precision", ["auto", "float32", "fp16"])
def test_training_learns_and_saves_float32(records, precision):
    trained = torchslim.fit(data=records, precision=precision, moving_average_decay=0.9, **FLAGS)
    assert trained.scores.accuracy > 0.85
    assert {entry.dtype.name for entry in read_checkpoint(trained.checkpoint).entries.values()} == {
        "float32",
        "int64",
    }


def test_a_step_never_waits_for_the_device(records, monkeypatch):
    step = Stepper.step

    def watched(trainer, *arguments):
        torch.cuda.set_sync_debug_mode("error" if trainer.state.step > 1 else "default")
        try:
            return step(trainer, *arguments)
        finally:
            torch.cuda.set_sync_debug_mode("default")

    monkeypatch.setattr(Stepper, "step", watched)
    assert torchslim.fit(data=records, moving_average_decay=0.9, **FLAGS).step == 100


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two CUDA devices")
def test_two_gpus(records):
    assert torchslim.fit(data=records, num_clones=2, **FLAGS).scores.accuracy > 0.85
