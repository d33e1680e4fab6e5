"""TF-Slim's image classifiers in PyTorch.

The names below are imported on first use, so `import torchslim` does not import torch.
"""

import importlib
from typing import TYPE_CHECKING, Any

from torchslim.errors import (
    CheckpointError,
    DataError,
    ExportError,
    TorchslimError,
    TrainingError,
    UsageError,
)

if TYPE_CHECKING:
    from torchslim import data, io, nets, train
    from torchslim.eval.evaluation import evaluate
    from torchslim.export.exporting import export_model
    from torchslim.export.verifying import verify
    from torchslim.fast.inference import optimize
    from torchslim.nets.net import Net
    from torchslim.nets.registry import list_models
    from torchslim.settings.eval import EvalSettings
    from torchslim.settings.train import TrainSettings
    from torchslim.train.fit import fit
    from torchslim.weights.converting import convert
    from torchslim.weights.importing import load_graph
    from torchslim.weights.loading import create_model, load
    from torchslim.weights.publishing import save, save_pretrained
    from torchslim.weights.restoring import restore

__version__ = "0.4.0"

__all__ = [
    "CheckpointError",
    "DataError",
    "EvalSettings",
    "ExportError",
    "Net",
    "TorchslimError",
    "TrainSettings",
    "TrainingError",
    "UsageError",
    "convert",
    "create_model",
    "data",
    "evaluate",
    "export_model",
    "fit",
    "io",
    "list_models",
    "load",
    "load_graph",
    "nets",
    "optimize",
    "restore",
    "save",
    "save_pretrained",
    "train",
    "verify",
]

_HOMES = {
    "EvalSettings": "settings.eval",
    "Net": "nets.net",
    "TrainSettings": "settings.train",
    "convert": "weights.converting",
    "create_model": "weights.loading",
    "evaluate": "eval.evaluation",
    "export_model": "export.exporting",
    "fit": "train.fit",
    "list_models": "nets.registry",
    "load": "weights.loading",
    "load_graph": "weights.importing",
    "optimize": "fast.inference",
    "restore": "weights.restoring",
    "save": "weights.publishing",
    "save_pretrained": "weights.publishing",
    "verify": "export.verifying",
}


def __getattr__(name: str) -> Any:
    if name in _HOMES:
        return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
    if name in __all__:
        return importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
