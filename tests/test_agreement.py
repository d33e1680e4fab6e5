"""Training here against training in TensorFlow, from equal weights and batches."""

import shutil

import numpy as np
import pytest
import reference
import torch
from goldens import difference, fill_synthetic, nchw, slim_arrays, synthetic, uniform
from helpers import assert_identical
from reference import slim_training, tf, tf1
from torch.utils.data import TensorDataset

import torchslim
from torchslim.io import read_checkpoint
from torchslim.nets import layers
from torchslim.nets.containers import Chain
from torchslim.nets.net import Net
from torchslim.nets.window import Window
from torchslim.settings.train import OptimizerSettings
from torchslim.train import recipe
from torchslim.weights.naming import variables_of

OPTIMIZERS = {
    "sgd": lambda rate: tf1.train.GradientDescentOptimizer(rate),
    "momentum": lambda rate: tf1.train.MomentumOptimizer(rate, 0.9),
    "rmsprop": lambda rate: tf1.train.RMSPropOptimizer(rate, 0.9, 0.9, 1.0),
    "adam": lambda rate: tf1.train.AdamOptimizer(rate, 0.9, 0.999, 1.0),
    "adagrad": lambda rate: tf1.train.AdagradOptimizer(rate, 0.1),
    "adadelta": lambda rate: tf1.train.AdadeltaOptimizer(rate, 0.95, 1.0),
    "ftrl": lambda rate: tf1.train.FtrlOptimizer(rate, -0.5, 0.1, 0.001, 0.002),
}


def all_variables(session):
    return session.run({v.op.name: v for v in tf1.global_variables()})


def worst(checkpoint, expected):
    actual = read_checkpoint(checkpoint)
    assert sorted(actual) == sorted(expected)
    return max((difference(actual[name], expected[name]), name) for name in expected)


def small_net():
    style = layers.Style(layers.Norm(0.9, 0.001, scale=True), "tanh")
    return Chain(
        [
            ("conv", layers.Conv2d(3, 6, Window((3, 3), 2), style)),
            ("flat", layers.Flatten()),
            ("logits", layers.Linear(4 * 4 * 6, 4, layers.Style(activation=None))),
        ]
    )


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_twenty_steps_of_each_optimizer(name):
    # Uneven classes, so that the biases' gradients are more than what rounding leaves of zero.
    labels = np.array([0, 0, 0, 0, 1, 1, 2, 3])
    images, model = uniform("images", (8, 8, 8, 3)), small_net()
    start = {v.name: synthetic(v.name, v.layout.stored) for v in variables_of(model)}
    for variable in variables_of(model):
        variable.write(start[variable.name])
    slim = reference.slim()
    with reference.session() as session:
        decay, norm = slim.l2_regularizer(0.01), {"decay": 0.9, "scale": True}
        with slim.arg_scope([slim.conv2d, slim.fully_connected], weights_regularizer=decay):
            net = slim.conv2d(
                tf.constant(images),
                6,
                3,
                2,
                activation_fn=tf.tanh,
                normalizer_fn=slim.batch_norm,
                normalizer_params=norm,
                scope="conv",
            )
            logits = slim.fully_connected(slim.flatten(net), 4, activation_fn=None, scope="logits")
        rate = tf1.train.exponential_decay(
            0.005, tf1.train.get_or_create_global_step(), 2, 0.94, True
        )
        averaging, update = slim_training(logits, {}, labels, OPTIMIZERS[name](rate), 0.6)
        reference.initialise(
            session, start | {f"{k}/ExponentialMovingAverage": v for k, v in start.items()}
        )
        for _ in range(20):
            session.run(averaging), session.run(update)
        expected = all_variables(session)
    flags = {
        "learning_rate": 0.005,
        "weight_decay": 0.01,
        "label_smoothing": 0.1,
        "ftrl_l1": 0.001,
        "ftrl_l2": 0.002,
    }
    trained = torchslim.fit(
        model,
        TensorDataset(nchw(images), torch.tensor(labels)),
        **flags,
        optimizer=name,
        moving_average_decay=0.6,
        strict_slim=True,
        batch_size=8,
        max_number_of_steps=20,
        clone_on_cpu=True,
    )
    error, variable = worst(trained.checkpoint, expected)
    assert error < 1e-5, variable


def test_one_step_of_inception_v3():
    """In float64, since TensorFlow's float32 batch norm is itself 2e-5 off on this net."""
    options = {"dropout_keep_prob": 1.0, "depth_multiplier": 0.25}
    model = fill_synthetic(Net("inception_v3", num_classes=4, image_size=139, **options)).double()
    images, labels, start = (
        uniform("images", (4, 139, 139, 3)).astype(float),
        np.arange(4),
        slim_arrays(model),
    )
    with reference.session() as session:
        logits, maps = reference.slim_net("inception_v3", tf.constant(images), 4, True, **options)
        _, update = slim_training(logits, maps, labels, OPTIMIZERS["rmsprop"](0.01))
        reference.initialise(session, start)
        session.run(update)
        expected = all_variables(session)
    # Only the unfused batch norm takes float64, and it keeps the biased variance; slim's does not.
    trained = torchslim.fit(
        model,
        TensorDataset(nchw(images), torch.tensor(labels)),
        strict_slim=True,
        label_smoothing=0.1,
        batch_size=4,
        max_number_of_steps=1,
        clone_on_cpu=True,
    )
    actual = read_checkpoint(trained.checkpoint)
    assert sorted(actual) == sorted(expected)
    for name in expected:
        if not name.endswith("moving_variance"):
            assert difference(actual[name], expected[name]) < 1e-5, name


@pytest.mark.parametrize("warmup", [0, 1.5])
@pytest.mark.parametrize("kind", ["fixed", "exponential", "polynomial"])
def test_schedules(kind, warmup):
    settings, per_epoch = (
        OptimizerSettings(learning_rate_decay_type=kind, warmup_epochs=warmup),
        3320 / 32,
    )
    for step in 0, 1, 100, 206, 207, 208, 1000:
        expected = {
            "fixed": lambda: 0.01,
            "exponential": tf1.train.exponential_decay(0.01, step, 207, 0.94, staircase=True),
            "polynomial": tf1.train.polynomial_decay(0.01, step, 207, 0.0001),
        }[kind]()
        expected = min(expected, 0.01 * step / (per_epoch * warmup)) if warmup else expected
        assert recipe.learning_rate_at(step, 0.01, per_epoch, settings) == pytest.approx(
            float(expected), rel=1e-5
        )


@pytest.mark.parametrize(("name", "scope"), [("inception_v3", "InceptionV3"), ("vgg_16", "vgg_16")])
def test_slims_documented_command_gives_a_checkpoint_that_tf_slim_restores(
    cli, records, name, scope
):
    reference.write_v1("release.ckpt", slim_arrays(fill_synthetic(Net(name, num_classes=11))))
    heads = f"{scope}/fc8" if name == "vgg_16" else f"{scope}/Logits,{scope}/AuxLogits"
    cli(
        *("train", "--train_dir=run", f"--dataset_dir={records}", "--dataset_name=colours"),
        *("--dataset_split_name=train", f"--model_name={name}", "--checkpoint_path=release.ckpt"),
        *(f"--checkpoint_exclude_scopes={heads}", f"--trainable_scopes={heads}"),
        *("--max_number_of_steps=2", "--batch_size=2", "--eval_every_n_steps=0", "--flip"),
    )
    model = torchslim.load("run")
    image = torchslim.data.open_dataset(records, transform=model.transform)[0][0][None]
    latest = tf.train.latest_checkpoint("run")
    expected = reference.restored_logits(name, latest, image.permute(0, 2, 3, 1).numpy(), 3)
    assert difference(model(image).detach(), expected) < 1e-5


def test_a_run_passes_from_slim_to_here_and_back(cli, real_data):
    shutil.copytree(real_data / "checkpoints/slim_train_dir", "run", copy_function=shutil.copyfile)
    before = reference.read_all("run/model.ckpt-300")
    flags = [
        "--train_dir=run",
        f"--data={real_data}/flower_photos",
        "--train_image_size=128",
        "--moving_average_decay=0.99",
    ]
    said = cli(
        "train",
        *flags,
        "--max_number_of_steps=301",
        "--learning_rate=0",
        "--strict_slim",
        "--max_to_keep=1",
    ).err
    assert "Resuming from run/model.ckpt-300" in said
    after, name = reference.read_all("run"), "MobilenetV1/Conv2d_0/weights"
    assert sorted(after) == sorted(before)
    # At rate zero only the momentum that slim left moves the weights.
    assert difference(after[name], before[name] - 0.9 * before[f"{name}/RMSProp_1"]) < 1e-6
    shadow = f"{name}/ExponentialMovingAverage"
    assert (
        difference(after[shadow], before[shadow] + (before[name] - before[shadow]) * 9 / 310) < 1e-6
    )
    assert_identical("run/model.ckpt-300", before)
    with reference.session() as session:
        logits, _ = reference.slim_net(
            "mobilenet_v1", tf.constant(uniform("x", (4, 128, 128, 3))), 5, True
        )
        operations = slim_training(logits, {}, np.arange(4), OPTIMIZERS["rmsprop"](0.05), 0.99)
        tf1.train.Saver().restore(session, tf.train.latest_checkpoint("run"))
        assert_identical(all_variables(session), after)
        session.run(operations)
        assert all_variables(session)["global_step"] == 302
