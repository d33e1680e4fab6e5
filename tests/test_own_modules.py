"""`restore`, `save` and `fit` with modules that are not in the zoo."""

import shutil

import numpy as np
import pytest
import reference
import torch
import torch.nn.functional as F
from goldens import difference, nchw, synthetic, uniform
from helpers import assert_identical, python
from reference import tf, tf1
from torch import nn
from torch.utils.data import TensorDataset, random_split
from torchvision import transforms
from torchvision.datasets import ImageFolder

import torchslim
from torchslim import CheckpointError, DataError, UsageError, fit, restore
from torchslim.data import open_dataset

IMAGES = uniform("images", (2, 12, 12, 3))
SHAPES = {
    "conv2d/kernel": (3, 3, 3, 4),
    "conv2d/bias": (4,),
    **{f"batch_normalization/{leaf}": (4,) for leaf in ("beta", "moving_mean", "moving_variance")},
    "depthwise/depthwise_kernel": (3, 3, 4, 2),
    "dense/kernel": (4 * 4 * 8, 5),
    "dense/bias": (5,),
}
ARRAYS = {name: synthetic(name, shape) for name, shape in SHAPES.items()}
RENAME = {"conv": "conv2d", "norm": "batch_normalization", "fc": "dense"}


def tensorflow_logits(arrays):
    kernel, bias, beta, mean, variance, depthwise, dense, dense_bias = arrays
    x = tf.nn.conv2d(IMAGES, kernel, 1, "VALID") + bias
    x = tf.nn.relu(tf.nn.batch_normalization(x, mean, variance, beta, None, 0.001))
    x = tf.nn.max_pool2d(tf.nn.depthwise_conv2d(x, depthwise, [1] * 4, "VALID"), 2, 2, "VALID")
    return tf.reshape(x, [2, -1]) @ dense + dense_bias


class Small(nn.Module):
    def __init__(self, flatten="view"):
        super().__init__()
        self.conv, self.norm = nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4, eps=0.001)
        self.depthwise, self.fc = nn.Conv2d(4, 8, 3, groups=4, bias=False), nn.Linear(128, 5)
        self.flatten = flatten

    def forward(self, x):
        x = F.max_pool2d(self.depthwise(F.relu(self.norm(self.conv(x)))), 2)
        order = {"view": (0, 1, 2, 3), "channels last": (0, 2, 3, 1), "odd": (0, 2, 1, 3)}
        return self.fc(x.permute(order[self.flatten]).reshape(-1, 128))


@pytest.fixture
def checkpoint():
    return reference.write_v2(
        "model.ckpt", {f"tower/net/{name}": value for name, value in ARRAYS.items()}
    )


@pytest.mark.parametrize("flatten", ["view", "channels last"])
@pytest.mark.parametrize("rename", [RENAME, lambda name: RENAME.get(name, name)])
def test_a_dense_layer_after_a_flatten_comes_out_right(checkpoint, flatten, rename):
    module = restore(Small(flatten), checkpoint, rename=rename).eval()
    assert difference(module(nchw(IMAGES)).detach(), tensorflow_logits(ARRAYS.values())) < 1e-5


def test_an_order_that_cannot_be_told_is_refused(checkpoint):
    with pytest.raises(UsageError, match="flatten="):
        restore(Small("odd"), checkpoint, rename=RENAME)


def test_a_saved_module_computes_the_same_in_tensorflow():
    module = Small().eval()
    saved = reference.read_all(torchslim.save(module, "own.ckpt"))
    names = "conv/weights conv/biases norm/beta norm/moving_mean norm/moving_variance"
    names += " depthwise/depthwise_weights"
    expected = tensorflow_logits(
        saved[name] for name in [*names.split(), "fc/weights", "fc/biases"]
    )
    assert difference(module(nchw(IMAGES)).detach(), expected) < 1e-5
    assert torch.equal(restore(Small(), "own.ckpt").fc.weight, module.fc.weight)


def test_a_perceptron_on_colour_images_from_a_saver():
    with reference.session() as session:
        weights = tf1.get_variable("softmax/W", [12 * 12 * 3, 2])
        session.run(weights.initializer)
        tf1.train.Saver().save(session, "./mlp")
        expected = IMAGES.reshape(2, -1) @ session.run(weights)
    module = restore(
        nn.Sequential(nn.Flatten(), nn.Linear(432, 2, bias=False)),
        "mlp",
        rename={"1": "softmax"},
        input_shape=(3, 12, 12),
    )
    assert difference(module(nchw(IMAGES)).detach(), expected) < 1e-5


def test_restore_is_strict_and_changes_nothing_when_it_fails(checkpoint):
    module, partial = Small(), {"conv": "conv2d", "norm": "batch_normalization"}
    before = module.conv.weight.clone()
    with pytest.raises(CheckpointError, match=r"(?s)tower/net/fc/weights.*tower/net/dense/kernel"):
        restore(module, checkpoint, "tower/net", rename=partial)
    assert torch.equal(module.conv.weight, before)
    assert not torch.equal(
        restore(module, checkpoint, exclude="fc", rename=partial).conv.weight, before
    )
    module.conv.bias = None
    with pytest.raises(CheckpointError, match="conv2d/bias"):
        restore(module, checkpoint, rename=RENAME)


def colour_net():
    torch.manual_seed(0)
    return nn.Sequential(
        nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.Flatten(), nn.Dropout(), nn.Linear(144, 3)
    )


def test_any_module_and_dataset_resume_exactly(photos):
    augment = transforms.Compose([transforms.RandomResizedCrop(8), transforms.ToTensor()])
    data, held_out = random_split(open_dataset(photos, transform=augment), [30, 6])
    whole = fit(
        colour_net(), data, held_out, train_dir="whole", max_number_of_steps=20, batch_size=8
    )
    assert whole.scores.accuracy == 1
    for steps, workers in (7, 2), (20, 0):
        module = colour_net()
        state = torch.get_rng_state()
        fit(
            module,
            data,
            train_dir="parts",
            max_number_of_steps=steps,
            batch_size=8,
            num_workers=workers,
        )
        assert torch.equal(torch.get_rng_state(), state)
    assert_identical("parts", "whole")
    assert module[1].momentum == 0.1


def test_any_loss_and_clones_update_the_users_module():
    inputs, module = torch.randn(64, 2), nn.Linear(2, 1)
    data = TensorDataset(inputs, inputs @ torch.tensor([[2.0], [-1]]))
    trained = fit(
        module,
        data,
        data,
        loss=F.mse_loss,
        optimizer="sgd",
        learning_rate=0.2,
        num_clones=2,
        clone_on_cpu=True,
    )
    assert trained.model is module and trained.scores.loss < 1e-4
    assert np.allclose(module.weight.detach(), [[2, -1]], atol=0.01)


def test_class_weights_shift_the_answer():
    data = TensorDataset(torch.zeros(8, 1), torch.tensor([0] * 6 + [1] * 2))
    trained = fit(
        nn.Linear(1, 2),
        data,
        class_weights=[1, 9],
        learning_rate=0.2,
        batch_size=8,
        learning_rate_decay_type="fixed",
    )
    assert trained.model.bias.softmax(0)[1].item() == pytest.approx(18 / 24, abs=0.02)


def test_a_label_past_the_modules_classes_is_refused():
    with pytest.raises(DataError, match="label 2 is outside"):
        fit(nn.Linear(1, 2), TensorDataset(torch.zeros(3, 1), torch.arange(3)))


def test_a_loaded_net_gets_a_new_head(small_checkpoint, records):
    model = torchslim.load(small_checkpoint)
    fit(model, records, train_dir="run", max_number_of_steps=2)
    assert (model.num_classes, model.labels) == (3, ["blue", "green", "red"])
    assert all(
        parameter.requires_grad and parameter.is_contiguous() for parameter in model.parameters()
    )
    assert torch.equal(
        torchslim.load("run").Logits.Conv2d_1c_1x1.weight, model.Logits.Conv2d_1c_1x1.weight
    )


def test_restore_uses_the_input_shape_that_fit_saw():
    def perceptron():
        return nn.Sequential(nn.Flatten(), nn.Linear(48, 2))

    for folder, shape in ("vectors", [48]), ("images", [3, 2, 8]):
        data = TensorDataset(torch.rand(4, *shape), torch.arange(4) % 2)
        trained = fit(perceptron(), data, train_dir=folder, max_number_of_steps=1).model
        assert torch.equal(restore(perceptron(), folder)[1].weight, trained[1].weight)
    with pytest.raises(UsageError, match="input_shape"):
        torchslim.save(perceptron(), "unknown.ckpt")


def test_evaluating_leaves_the_callers_random_state_alone():
    state = torch.get_rng_state()
    torchslim.evaluate(nn.Identity(), TensorDataset(torch.eye(2), torch.arange(2)))
    assert torch.equal(torch.get_rng_state(), state)


def test_torchvision_datasets_are_matched_by_name(photos):
    shutil.copytree(photos / "red", "reds/red")
    resize = transforms.Compose([transforms.Resize((8, 8)), transforms.ToTensor()])
    trained = fit(
        colour_net(),
        ImageFolder(photos, resize),
        ImageFolder("reds", resize),
        max_number_of_steps=10,
    )
    assert set(trained.scores.labels) == {2}


def test_a_frozen_batch_norm_without_parameters_stays_frozen():
    module = nn.Sequential(nn.BatchNorm1d(2, affine=False), nn.Linear(2, 2))
    fit(
        module,
        TensorDataset(torch.rand(4, 2), torch.arange(4) % 2),
        trainable_scopes="1",
        max_number_of_steps=2,
    )
    assert not module[0].running_mean.any()


def test_a_dataset_that_fails_in_a_worker_does_not_hang_the_exit():
    program = """
import torch, torchslim
class Failing(torch.utils.data.TensorDataset):
    def __getitem__(self, index):
        if torch.utils.data.get_worker_info():
            raise FileNotFoundError("lost")
        return super().__getitem__(index)
torchslim.fit(torch.nn.Linear(2, 2), Failing(torch.eye(2), torch.arange(2)), num_workers=1)"""
    assert "FileNotFoundError: lost" in python("-c", program, check=False).stderr
