"""Files that earlier releases wrote must open whole. Each format version has a folder."""

import shutil
from pathlib import Path

import pytest
import torch
from goldens import fill_synthetic, slim_arrays
from helpers import assert_identical

import torchslim

STORED = Path(__file__).parent / "stored"
RUN = {"batch_size": 2, "optimizer": "adam", "moving_average_decay": 0.9, "clone_on_cpu": True}


def features():
    options = {"final_endpoint": "Conv2d_1_pointwise", "image_size": 48, "preprocessing": "vgg"}
    return fill_synthetic(torchslim.create_model("mobilenet_v1_025", **options))


def train(folder, steps):
    torch.manual_seed(0)
    data = torch.utils.data.TensorDataset(torch.eye(4), torch.arange(4) % 2)
    return torchslim.fit(
        torch.nn.Linear(4, 2), data, train_dir=folder, max_number_of_steps=steps, **RUN
    )


@pytest.mark.parametrize("name", ["1/features.ckpt", "1/features.pt", "1/features.safetensors"])
def test_weights(name):
    model = torchslim.load(STORED / name)
    assert_identical(slim_arrays(model), slim_arrays(features()))
    assert model.transform == features().transform


@pytest.mark.parametrize("version", ["1"])
def test_a_run_resumes(version):
    resumed = train(shutil.copytree(STORED / version / "run", "run"), 6)
    assert torch.allclose(resumed.model.weight, train("whole", 6).model.weight, atol=1e-6)
    assert torchslim.io.read_checkpoint("run/model.ckpt-3")["global_step"] == 3
