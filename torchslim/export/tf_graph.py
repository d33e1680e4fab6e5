"""The graph that the three TensorFlow formats share, with slim's input and output names."""

import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import tensorflow as tf

from torchslim.export.target import INPUT, LOGITS, OUTPUT, PROBABILITIES, Subject
from torchslim.export.translation import Translation
from torchslim.nets.net import Net
from torchslim.nets.registry import ZOO
from torchslim.runtime.overrides import overriding

tf1 = tf.compat.v1


@contextmanager
def session() -> Iterator[Any]:
    """Opens a session on a new default graph, and on the CPU, since a GPU would round to TF32."""
    config = tf1.ConfigProto(device_count={"GPU": 0})
    # Optimising a graph takes longer than the few runs that it gets here.
    config.graph_options.rewrite_options.disable_meta_optimizer = True
    config.graph_options.optimizer_options.opt_level = tf1.OptimizerOptions.L0
    with quietly(), tf.Graph().as_default(), tf1.Session(config=config) as opened:
        yield opened


@contextmanager
def quietly() -> Iterator[None]:
    """Hides TensorFlow's notices of deprecation, which users can do nothing about."""
    with (
        overriding(tf.get_logger(), "disabled", True),
        overriding(logging.getLogger("absl"), "disabled", True),
        warnings.catch_warnings(action="ignore"),
    ):
        yield


def input_shape(subject: Subject) -> list[int | None]:
    return [subject.batch_size, *subject.shape[1:], subject.shape[0]]


def placeholder(subject: Subject) -> Any:
    return tf1.placeholder(tf.float32, input_shape(subject), INPUT)


def outputs_of(subject: Subject, images: Any, **how: Any) -> dict[str, Any]:
    """Translates the model, and returns its outputs by role, the main one first."""
    model, result = subject.model, Translation(subject.model, images, **how).output
    if not (subject.gives_logits and isinstance(model, Net)):
        return {OUTPUT: tf.identity(result, OUTPUT)}
    node = ZOO[model.name].output_node
    if not model.predictions_name:  # slim's graph ends at the logits.
        result = tf.identity(result, node)
        return {LOGITS: result, PROBABILITIES: tf.nn.softmax(result, name=PROBABILITIES)}
    if not node.endswith("/Reshape_1"):
        return {PROBABILITIES: tf.nn.softmax(result, name=node), LOGITS: result}
    shares = tf.nn.softmax(result, name=node.replace("Reshape_1", "Softmax"))
    return {PROBABILITIES: tf.reshape(shares, [-1, *shares.shape[1:]], node), LOGITS: result}
