"""The optional packages: what to install when one is missing, and how to start it quietly."""

import functools
import importlib
import importlib.util
import os
import sys
from typing import Any

from torchslim.errors import TorchslimError
from torchslim.io.extras import install_command

# For each job: the extra that serves it, and the modules that it imports.
_NEEDS = {
    **dict.fromkeys(["frozen", "meta", "saved_model", "tflite"], ("tf", ["tensorflow"])),
    "verify": ("tf", ["tensorflow", "tf_keras", "tf_slim"]),
    "onnx": ("onnx", ["onnxruntime", "onnx", "onnxscript"]),
}


def require(job: str) -> None:
    """Checks that the optional packages for `job`, a format or `verify`, are there and import."""
    extra, modules = _NEEDS[job]
    cure = f"Install with:\n  {install_command(extra, modules)}"
    if missing := [name for name in modules if importlib.util.find_spec(name) is None]:
        if sys.version_info >= (3, 15):
            cure += "\nIf pip finds no build for this Python, use Python 3.14."
        raise TorchslimError(f"{job} needs {', '.join(missing)}. {cure}")
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    try:
        importlib.import_module(modules[0])
    except Exception as error:  # Versions that do not suit each other fail in any way at all.
        raise TorchslimError(f"{modules[0]} does not import: {error}. {cure}") from error


@functools.cache
def tf_slim() -> Any:
    """Imports `tf_slim`, which dates from 2020 and needs Keras 2 and some names put back."""
    os.environ["TF_USE_LEGACY_KERAS"] = "1"
    for name in "legacy_tf_layers", "legacy_tf_layers.normalization":
        sys.modules[f"tf_keras.{name}"] = importlib.import_module(f"tf_keras.src.{name}")
    return importlib.import_module("tf_slim")
