"""Inference and a training step on all layers, with batches already in memory."""

from contextlib import ExitStack
from tempfile import TemporaryDirectory
from typing import Any

from benchmarks.race import Work

SIZES = {"inception_v3": 299, "inception_resnet_v2": 299, "vgg_16": 224}
CLASSES = 1000


def _repeated(call: Any, batch: int) -> Work:
    def work() -> int:
        calls = max(8 // batch, 1)
        for _ in range(calls):
            call()
        return calls * batch

    return work


def _images(net: str, batch: int) -> Any:
    import torch

    return torch.rand(batch, 3, SIZES[net], SIZES[net]).contiguous(
        memory_format=torch.channels_last
    )


def our_inference(net: str, batch: int) -> Work:
    import torchslim

    model, images = torchslim.optimize(torchslim.create_model(net)), _images(net, batch)
    return _repeated(lambda: model(images), batch)


def our_step(net: str, batch: int, precision: str = "float32") -> Work:
    """The trainer's own step: auxiliary loss, L2 and RMSProp."""
    import torch

    import torchslim

    images, labels = _images(net, batch), torch.arange(batch)
    model, data = torchslim.create_model(net), torch.utils.data.TensorDataset(images, labels)
    flags = {"batch_size": batch, "precision": precision, "clone_on_cpu": True}
    return _repeated(stepping(model, data, flags, lambda _: [([images], labels)]), batch)


def stepping(model: Any, data: Any, flags: dict[str, Any], take: Any) -> Any:
    """A function that makes the trainer's next step, on the batches that `take(stream)` gives."""
    from torchslim import TrainSettings
    from torchslim.runtime.devices import choose_device
    from torchslim.runtime.distributed import DistContext
    from torchslim.train.fast_step import fastest_step
    from torchslim.train.setup import set_up
    from torchslim.train.trainer import Trainer

    stack = ExitStack()
    folder = stack.enter_context(TemporaryDirectory())
    settings = TrainSettings(train_dir=folder, learning_rate=1e-4, **flags)
    context = DistContext(choose_device(settings.clone_on_cpu))
    setup = stack.enter_context(set_up(model, data, None, None, settings, context))
    trainer = Trainer(setup, context, stack)
    stream = trainer.batches()
    run_step = fastest_step(trainer, take(stream), setup.learning_rate)

    def step() -> Any:
        batches = take(stream)
        trainer.set_schedule()
        run_step(batches)
        trainer.step += 1
        return stack  # Keeps the folder for as long as this function lives.

    return step


def timm_model(net: str, classes: int = CLASSES) -> Any:
    """Without an auxiliary head, which spares it some work."""
    import timm
    import torch

    model: Any = timm.create_model(net.replace("vgg_", "vgg"), num_classes=classes)
    return model.to(memory_format=torch.channels_last)


def timm_inference(net: str, batch: int) -> Work:
    import torch

    model, images = timm_model(net).eval(), _images(net, batch)
    return _repeated(torch.inference_mode()(lambda: model(images)), batch)


def timm_step(net: str, batch: int, bf16: bool = False) -> Work:
    import torch

    model, images, labels = timm_model(net), _images(net, batch), torch.arange(batch)
    optimizer = torch.optim.RMSprop(model.parameters(), 1e-4, 0.9, 1.0, 4e-5, 0.9, foreach=True)

    def step() -> None:
        with torch.autocast("cpu", torch.bfloat16, enabled=bf16):
            loss = torch.nn.functional.cross_entropy(model(images), labels)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    return _repeated(step, batch)


def tensorflow(net: str, batch: int, training: bool) -> Work:
    """tf_slim's graph, or for the net that it lacks, Keras's twin."""
    import numpy as np

    from tests import reference

    tf, tf1 = reference.tf, reference.tf1
    tf1.disable_eager_execution()
    pixels = np.random.default_rng(0).random((batch, SIZES[net], SIZES[net], 3), np.float32)
    images = tf1.placeholder(tf.float32, pixels.shape)
    if net == "inception_resnet_v2":
        twin = tf.keras.applications.InceptionResNetV2(weights=None, classifier_activation=None)
        result, maps = twin(images, training=training), {}
    else:
        result, maps = reference.slim_net(net, images, CLASSES, training)
    if training:
        optimizer = tf1.train.RMSPropOptimizer(1e-4, 0.9, 0.9, 1.0)
        result = reference.slim_training(result, maps, np.arange(batch), optimizer)[1]
    session = tf1.Session()
    session.run(tf1.global_variables_initializer())
    return _repeated(lambda: session.run(result, {images: pixels}), batch)
