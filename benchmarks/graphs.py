"""Races imported frozen graphs against TensorFlow: python -m benchmarks.graphs GRAPH.pb..."""

import sys
from pathlib import Path

import torch

import torchslim
from benchmarks.race import Work, race

_BATCHES = 10


def ours(path: str) -> Work:
    model = torchslim.optimize(imported := torchslim.load_graph(path))
    inputs = imported.sample_inputs(1, 256)

    def work() -> int:
        with torch.inference_mode():
            for _ in range(_BATCHES):
                model(*inputs)
        return _BATCHES

    return work


def in_tensorflow(path: str) -> Work:
    from tensorflow.compat import v1 as tf1

    model = torchslim.load_graph(path)
    names, outputs = (
        [f"{n}:0" for n in model.options[key].values()] for key in ("inputs", "outputs")
    )
    images = (x.permute(0, 2, 3, 1).numpy().copy() for x in model.sample_inputs(1, 256))
    feeds = dict(zip(names, images, strict=True))
    feeds |= {f"{name}:0": value for name, value in model.for_inference()[1].feeds.items()}
    with tf1.Graph().as_default():
        tf1.import_graph_def(tf1.GraphDef.FromString(Path(path).read_bytes()), name="")
        session = tf1.Session()

    def work() -> int:
        for _ in range(_BATCHES):
            session.run(outputs, feeds)
        return _BATCHES

    return work


if __name__ == "__main__":
    for path in sys.argv[1:]:
        race(Path(path).parent.name, {"": (ours, path)}, {"TensorFlow": (in_tensorflow, path)}, 7)
