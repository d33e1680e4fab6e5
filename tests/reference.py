"""TensorFlow and tf_slim, the judges. tf_slim dates from 2020 and needs some names put back."""

import functools
import importlib
import os
import sys
from contextlib import contextmanager

os.environ["TF_USE_LEGACY_KERAS"] = "1"
os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")

import numpy as np
import tensorflow as tf

tf1 = tf.compat.v1
tf.config.set_visible_devices([], "GPU")
tf.get_logger().setLevel("ERROR")


@functools.cache
def slim():
    from tensorflow.python.ops import control_flow_ops

    for name in "legacy_tf_layers", "legacy_tf_layers.normalization":
        sys.modules[f"tf_keras.{name}"] = importlib.import_module(f"tf_keras.src.{name}")
    control_flow_ops.case, control_flow_ops.cond = tf1.case, tf1.cond
    return importlib.import_module("tf_slim")


@contextmanager
def session():
    with tf.Graph().as_default(), tf1.Session() as opened:
        yield opened


def initialise(opened, arrays):
    """Gives the graph's variables these values, and the rest their own initial ones."""
    named = [v for v in tf1.global_variables() if v.op.name in arrays]
    opened.run(tf1.global_variables_initializer())
    feed = {v.initializer.inputs[1]: arrays[v.op.name] for v in named}
    opened.run([v.initializer for v in named], feed)


def slim_net(name, images, num_classes, training=False, **options):
    """tf_slim's logits and end points, with slim's default weight decay."""
    layers = slim()
    if name.startswith("mobilenet_v1"):
        return _mobilenet_v1(images, num_classes, training, **options)
    module, scope = {
        "inception_v3": ("inception_v3", "inception_v3_arg_scope"),
        "vgg_16": ("vgg", "vgg_arg_scope"),
    }[name]
    family = importlib.import_module(f"tf_slim.nets.{module}")
    unfused = {"use_fused_batchnorm": False} if images.dtype == tf.float64 else {}
    with layers.arg_scope(getattr(family, scope)(weight_decay=0.00004, **unfused)):
        return getattr(family, name)(images, num_classes, is_training=training, **options)


def _mobilenet_v1(images, num_classes, training, width=0.25):
    """tf_slim lacks it, so it is laid out here in tf_slim's layers, without dropout."""
    layers = slim()
    norm = {"decay": 0.9997, "epsilon": 0.001, "scale": True, "is_training": training}
    common = {"activation_fn": tf.nn.relu6, "normalizer_fn": layers.batch_norm}
    widths = [64, 128, 128, 256, 256, 512, 512, 512, 512, 512, 512, 1024, 1024]
    with (
        tf1.variable_scope("MobilenetV1"),
        layers.arg_scope(
            [layers.conv2d, layers.separable_conv2d], normalizer_params=norm, **common
        ),
        layers.arg_scope([layers.conv2d], weights_regularizer=layers.l2_regularizer(0.00004)),
    ):
        net = layers.conv2d(images, int(32 * width), 3, 2, scope="Conv2d_0")
        for n, channels in enumerate(widths, 1):
            stride = 2 if n in (2, 4, 6, 12) else 1
            net = layers.separable_conv2d(net, None, 3, 1, stride, scope=f"Conv2d_{n}_depthwise")
            net = layers.conv2d(net, int(channels * width), 1, scope=f"Conv2d_{n}_pointwise")
        net = tf.reduce_mean(net, [1, 2], keepdims=True)
        net = layers.conv2d(
            net,
            num_classes,
            1,
            activation_fn=None,
            normalizer_fn=None,
            scope="Logits/Conv2d_1c_1x1",
        )
    return tf.squeeze(net, [1, 2]), {}


def slim_training(logits, maps, labels, optimizer, average_decay=None, smoothing=0.1):
    """The training operation that slim's script builds."""
    onehot = tf.one_hot(labels, logits.shape[1], dtype=logits.dtype)
    for weight, each in (1.0, logits), (0.4, maps.get("AuxLogits")):
        if each is not None:
            loss = tf.nn.softmax_cross_entropy_with_logits(
                onehot * (1 - smoothing) + smoothing / logits.shape[1], each
            )
            tf1.add_to_collection("losses", weight * tf.reduce_mean(loss))
    total = tf.add_n(tf1.get_collection("losses") + tf1.losses.get_regularization_losses())
    step = tf1.train.get_or_create_global_step()
    averaging = tf.no_op()
    if average_decay:
        averaging = tf.train.ExponentialMovingAverage(average_decay, step).apply(
            tf1.model_variables()
        )
    update = optimizer.minimize(total, step)
    return averaging, [update, tf1.get_collection(tf1.GraphKeys.UPDATE_OPS)]


def restored_logits(name, checkpoint, images, num_classes, **options):
    """As slim's evaluation does, restores every variable of the graph, global_step among them."""
    with session() as opened:
        tf1.train.create_global_step()
        logits, _ = slim_net(name, tf.constant(images), num_classes, **options)
        tf1.train.Saver().restore(opened, str(checkpoint))
        return opened.run(logits)


def read_all(path):
    reader = tf.train.load_checkpoint(str(path))
    return {name: reader.get_tensor(name) for name in reader.get_variable_to_shape_map()}


def write_v1(path, arrays):
    tf.raw_ops.Save(
        filename=str(path), tensor_names=[*arrays], data=[*map(tf.constant, arrays.values())]
    )
    return path


def write_v2(prefix, arrays):
    tensors = [tf.constant(array) for array in arrays.values()]
    tf.raw_ops.SaveV2(
        prefix=str(prefix),
        tensor_names=[*arrays],
        shape_and_slices=[""] * len(arrays),
        tensors=tensors,
    )
    return prefix


def write_records(path, examples, compression=""):
    """Each example maps a key to bytes, an int, a float, or a list of one of those."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with tf.io.TFRecordWriter(str(path), compression) as writer:
        for example in examples:
            features = {key: _feature(value) for key, value in example.items()}
            writer.write(tf.train.Example(features={"feature": features}).SerializeToString())
    return path


def _feature(value):
    values = np.ravel(value).tolist() if isinstance(value, np.ndarray) else value
    values = values if isinstance(values, list) else [values]
    kind = {bytes: "bytes_list", int: "int64_list", float: "float_list"}[
        type(values[0]) if values else float
    ]
    return tf.train.Feature(**{kind: {"value": values}})
