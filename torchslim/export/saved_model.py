"""A SavedModel with one signature for tensors and one for encoded images."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import tensorflow as tf
from tensorflow.core.protobuf.saved_model_pb2 import SavedModel

from torchslim.data import Preprocessing
from torchslim.export.destination import VARIABLES
from torchslim.export.target import (
    INPUT,
    Loaded,
    Outputs,
    Port,
    Subject,
    channels_first,
    channels_last,
    images_port,
)
from torchslim.export.tf_graph import (
    Variables,
    input_shape,
    outputs_of,
    placeholder,
    quietly,
    session,
    tf1,
)
from torchslim.export.tf_preprocessing import preprocessed
from torchslim.io.writing import write_bundle

TENSORS, ENCODED = "serving_default", "image_bytes"


@contextmanager
def exported(subject: Subject, path: Path) -> Iterator[Loaded]:
    _write(subject, path)
    with quietly(), tf.device("CPU"):
        model = tf.saved_model.load(str(path.parent))

        def call(signature: str, key: str, values: Any) -> Outputs:
            results = model.signatures[signature](**{key: tf.constant(values)})
            return {role: channels_first(each) for role, each in results.items()}

        main = model.signatures[TENSORS]
        inputs = [images_port(f"{TENSORS}({INPUT})", main.inputs[0].shape)]
        if takes_bytes := ENCODED in model.signatures:
            shape = tuple(model.signatures[ENCODED].inputs[0].shape)
            inputs.append(Port(f"{ENCODED}({ENCODED})", shape, "JPEG, PNG, GIF or BMP files"))
        yield Loaded(
            "TensorFlow",
            inputs,
            [Port(role, tuple(each.shape), role) for role, each in main.structured_outputs.items()],
            lambda images: call(TENSORS, INPUT, channels_last(images)),
            (lambda files: call(ENCODED, ENCODED, files)) if takes_bytes else None,
        )


def _write(subject: Subject, path: Path) -> None:
    how = getattr(subject.model, "transform", None)
    variables = Variables()
    with session():
        if isinstance(how, Preprocessing) and how.shape == subject.shape and how.channels in (1, 3):
            encoded = tf1.placeholder(tf.string, [subject.batch_size], ENCODED)
            with tf.name_scope("preprocessing"):
                decoded = tf.map_fn(
                    lambda each: preprocessed(each, how), encoded, fn_output_signature=tf.float32
                )
            images = tf1.placeholder_with_default(decoded, input_shape(subject), INPUT)
            inputs = {TENSORS: {INPUT: images}, ENCODED: {ENCODED: encoded}}
        else:
            inputs = {TENSORS: {INPUT: (images := placeholder(subject))}}
        outputs = outputs_of(subject, images, hold=variables.hold)
        signatures = {
            name: tf1.saved_model.predict_signature_def(each, outputs)
            for name, each in inputs.items()
        }
        graph = variables.meta_graph()
    write_bundle(path.parent / VARIABLES, variables.arrays.items(), subject.metadata)
    graph.meta_info_def.tags.append(tf.saved_model.SERVING)
    for name, signature in signatures.items():
        graph.signature_def[name].CopyFrom(signature)
    path.write_bytes(
        SavedModel(saved_model_schema_version=1, meta_graphs=[graph]).SerializeToString()
    )
