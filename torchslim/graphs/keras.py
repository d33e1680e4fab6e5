"""Traces a Keras file into a graph. This takes TensorFlow, and runs no code from the file."""

import json
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from torchslim.errors import CheckpointError
from torchslim.graphs.graph import Graph, Node, shape_attr, tensor_name
from torchslim.graphs.reading import from_message
from torchslim.io import protos
from torchslim.io.files import not_a

# These hold Python's byte code, call a function by name, or open other files.
_RUNS_CODE = "lambda", "tfsmlayer", "torchmodulewrapper", "lookup", "textvectorization"


def trace_keras(path: Path) -> tuple[Graph, dict[str, np.ndarray]]:
    """A Keras model's graph, and its variables by name."""
    try:
        import tensorflow as tf
    except ImportError:
        raise CheckpointError(
            f"Opening {path} takes TensorFlow: pip install 'torchslim[tf]'"
        ) from None
    with tf.device("CPU"):
        model = _load(path)
        for layer in model._flatten_layers():
            if type(layer).__name__ == "Dropout":  # In inference it would leave no trace.
                layer.call = lambda x, training=None, rate=layer.rate: tf.nn.dropout(x, rate)
        specs = [
            tf.TensorSpec([None, *x.shape[1:]], x.dtype, x.name.partition(":")[0])
            for x in model.inputs
        ]
        run = tf.function(
            lambda *x: model(x[0] if len(x) == 1 else list(x), training=False), autograph=False
        )
        function = run.get_concrete_function(*specs)
    graph = from_message(protos.Graph.FromString(function.graph.as_graph_def().SerializeToString()))
    values = {id(variable.handle): variable for variable in function.variables}
    arrays: dict[str, np.ndarray] = {}
    for outer, inner in function.graph.captures:
        name, variable = inner.op.name, values.get(id(outer))
        if variable is None:
            graph.nodes[name] = Node.constant(name, outer.numpy())
            continue
        key = getattr(variable, "path", None) or tensor_name(variable.name)
        graph.keys[name] = key = f"{key}_{len(arrays)}" if key in arrays else key
        arrays[key] = variable.numpy()
        attrs = {
            "dtype": {"type": variable.dtype.as_datatype_enum},
            "shape": shape_attr(variable.shape),
        }
        graph.nodes[name] = Node(name, "VarHandleOp").with_attrs(
            **attrs, shared_name={"s": name.encode()}
        )
    graph.inputs = {x.op.name: x.op.name for x in function.inputs[: len(specs)]}
    keys = getattr(model, "output_names", None) or [x.op.name for x in function.outputs]
    graph.outputs = {
        key: tensor_name(x.name) for key, x in zip(keys, function.outputs, strict=False)
    }
    return graph, arrays


def _load(path: Path) -> Any:
    config, is_keras_3 = _config(path)
    for entry in _entries(config):
        kind, module = str(entry.get("class_name")), str(entry.get("module") or "keras")
        if any(word in kind.lower() for word in _RUNS_CODE) or module.split(".")[0] not in (
            "keras",
            "tf_keras",
            "builtins",
        ):
            raise CheckpointError(
                f"{path} has a {kind} layer, and loading it would run code. If you trust the "
                "file, export it from Keras as a SavedModel, and pass that."
            )
    if is_keras_3:
        import keras
    else:
        import tf_keras as keras
    try:
        return keras.models.load_model(path, compile=False, safe_mode=True)
    except Exception as error:  # Keras raises almost anything.
        raise CheckpointError(f"Keras cannot open {path}: {str(error)[:300]}") from error


def _config(path: Path) -> tuple[Any, bool]:
    """The model's configuration, and whether Keras 3 wrote it."""
    import h5py

    try:
        if zipfile.is_zipfile(path):
            with zipfile.ZipFile(path) as archive:
                config, version = (
                    archive.read("config.json"),
                    json.loads(archive.read("metadata.json"))["keras_version"],
                )
        else:
            with h5py.File(path) as file:
                if "model_config" not in file.attrs:
                    raise CheckpointError(
                        f"{path} holds weights and no model. Save the whole model."
                    )
                config, version = file.attrs["model_config"], file.attrs.get("keras_version", "2")
        return json.loads(config), str(version).lstrip("b'").startswith("3")
    except (OSError, KeyError, ValueError, zipfile.BadZipFile, RecursionError) as error:
        raise CheckpointError(not_a("a Keras model", path)) from error


def _entries(config: Any) -> Iterator[dict]:
    stack = [config]
    while stack:
        if isinstance(each := stack.pop(), dict):
            yield each
        stack += each.values() if isinstance(each, dict) else each if isinstance(each, list) else ()
