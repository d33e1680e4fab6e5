"""A TFLite model of built-in operations. Its input and output are float32 at any precision."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow.lite.python.convert_phase import ConverterError

from torchslim.errors import UsageError
from torchslim.export.silence import without_native_logs
from torchslim.export.target import (
    OUTPUT,
    PROBABILITIES,
    Loaded,
    Outputs,
    Port,
    Subject,
    channels_first,
    channels_last,
    images_port,
)
from torchslim.export.tf_graph import outputs_of, placeholder, quietly, session, tf1
from torchslim.runtime.resources import core_count


@contextmanager
def exported(
    subject: Subject, path: Path, precision: str = "float32", calibration: Iterable[Any] = ()
) -> Iterator[Loaded]:
    """Writes the model and opens it. int8 takes its ranges from the batches in `calibration`."""
    roles = [PROBABILITIES] if subject.gives_logits else [*subject.names]
    with without_native_logs(), quietly():
        path.write_bytes(_converted(subject, roles, precision, calibration))
        interpreter = tf.lite.Interpreter(model_content=path.read_bytes(), num_threads=core_count())
        interpreter.allocate_tensors()
    (source,) = interpreter.get_input_details()
    results = dict(zip(roles, interpreter.get_output_details(), strict=True))

    def run(images: np.ndarray) -> Outputs:
        rows = []
        for batch in np.split(channels_last(images), len(images) // source["shape"][0]):
            interpreter.set_tensor(source["index"], batch)
            interpreter.invoke()
            rows.append(
                {role: interpreter.get_tensor(each["index"]) for role, each in results.items()}
            )
        return {
            role: channels_first(np.concatenate([row[role] for row in rows])) for role in results
        }

    inputs = [images_port(source["name"], _shape(source))]
    yield Loaded(
        "TFLite",
        inputs,
        [Port(each["name"], _shape(each), role) for role, each in results.items()],
        run,
    )


def _converted(
    subject: Subject, roles: list[str], precision: str, calibration: Iterable[Any]
) -> bytes:
    with session() as opened:
        images = placeholder(subject)
        tensors = outputs_of(subject, images)
        outputs = [
            tf.identity(tensors[role], OUTPUT) if subject.gives_logits else tensors[role]
            for role in roles
        ]
        converter = tf1.lite.TFLiteConverter(opened.graph_def, [images], outputs)
    converter.target_spec.supported_ops = {tf.lite.OpsSet.TFLITE_BUILTINS}
    if precision != "float32":
        converter.optimizations = {tf.lite.Optimize.DEFAULT}
    if precision == "float16":
        converter.target_spec.supported_types = [tf.float16]
    if precision == "int8":
        converter.representative_dataset = lambda: ([channels_last(x)] for x in calibration)
    try:
        return converter.convert()
    except ConverterError as error:
        reason = str(error).strip().splitlines()[0]
        raise UsageError(f"TFLite's converter refuses this model: {reason}") from error


def _shape(tensor: dict[str, Any]) -> tuple[int | None, ...]:
    return tuple(None if size < 0 else int(size) for size in tensor["shape_signature"])
