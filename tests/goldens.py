"""The golden values, and the weights and inputs that they were computed from."""

import gzip
import json
import math
import re
import zlib
from pathlib import Path

import numpy as np
import torch

from torchslim.weights.naming import variables_of

# At full scale, NASNet's and MobileNetEdgeTPU's logits pass 1e4 and hide errors in late layers.
HALVED = re.compile(r"/separable_\w+/pointwise_weights$|^MobilenetEdgeTPU/\w+/project/weights$")
_GENERATOR = np.random.RandomState()  # Making one takes far longer than seeding it.


def golden(name):
    return json.loads(
        gzip.decompress((Path(__file__).parent / f"golden/{name}.json.gz").read_bytes())
    )


def uniform(name, shape, seed=1):
    _GENERATOR.seed(zlib.crc32(f"{seed}:{name}".encode()))
    return np.asarray(2 * _GENERATOR.random_sample(tuple(shape)) - 1, np.float32)


def synthetic(name, shape, seed=1):
    """A variable in TensorFlow's layout, at a scale that keeps activations alive."""
    leaf, values = name.split("/")[-1], uniform(name, shape, seed)
    if HALVED.search(name):
        values = values * np.float32(0.5)
    if leaf.endswith("weights"):
        fan_in = math.prod(shape[:2] if leaf == "depthwise_weights" else shape[:-1])
        return values * np.float32(math.sqrt(6 / fan_in))
    centre, spread = (1, 0.25) if leaf in ("gamma", "moving_variance") else (0, 0.1)
    return centre + values * np.float32(spread)


def slim_variables(model):
    return {f"{model.scope}/{v.name}".lstrip("/"): v for v in variables_of(model)}


def slim_arrays(model):
    return {name: variable.read().copy() for name, variable in slim_variables(model).items()}


def fill_synthetic(model, seed=1):
    for name, variable in slim_variables(model).items():
        variable.write(synthetic(name, variable.layout.stored, seed))
    return model


def nchw(array):
    return torch.from_numpy(array).permute(0, 3, 1, 2).contiguous()


def nhwc(tensor):
    tensor = tensor.detach().cpu()
    return (tensor.permute(0, 2, 3, 1) if tensor.ndim == 4 else tensor).numpy()


def twelve_samples(array):
    return array.flat[np.linspace(0, array.size - 1, 12).astype(int)]


def difference(actual, expected):
    """The largest difference over the largest value."""
    actual, expected = np.asarray(actual, np.float64), np.asarray(expected, np.float64)
    assert actual.shape == expected.shape
    return np.abs(actual - expected).max() / max(np.abs(expected).max(), 1e-30)


def golden_arrays(name):
    return {key: synthetic(key, shape) for key, shape in golden(name)["variables"].items()}
