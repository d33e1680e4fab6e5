"""TensorBoard event files. PyTorch's own writer would import TensorFlow where it is installed."""

import io
import os
import time
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from torchslim.io import protos
from torchslim.io.files import writing
from torchslim.io.records import frame

_SESSION_START = 1


class EventWriter:
    """Appends to a new file in `folder`. TensorBoard hides older events from `restart_step` on."""

    def __init__(self, folder: Path, restart_step: int | None = None) -> None:
        with writing(folder):
            folder.mkdir(parents=True, exist_ok=True)
        self._path = folder / f"events.out.tfevents.{time.time():.6f}.torchslim.{os.getpid()}"
        self._write(file_version="brain.Event:2")
        if restart_step is not None:
            self._write(step=restart_step, session_log={"status": _SESSION_START})

    def scalars(self, step: int, values: dict[str, float]) -> None:
        summaries = [{"tag": tag, "simple_value": value} for tag, value in values.items()]
        self._write(step=step, summary={"value": summaries})

    def image(self, step: int, tag: str, picture: Image.Image) -> None:
        encoded = io.BytesIO()
        picture.convert("RGB").save(encoded, "PNG", compress_level=1)
        image = {
            "height": picture.height,
            "width": picture.width,
            "colorspace": 3,
            "encoded_image_string": encoded.getvalue(),
        }
        self._write(step=step, summary={"value": [{"tag": tag, "image": image}]})

    def histogram(self, step: int, tag: str, values: np.ndarray) -> None:
        finite = values[np.isfinite(values)].astype(np.float64)
        if not finite.size:
            return
        counts, edges = np.histogram(finite, bins=30)
        histogram = {
            "min": finite.min(),
            "max": finite.max(),
            "num": finite.size,
            "sum": finite.sum(),
            "sum_squares": finite @ finite,
            "bucket_limit": edges[1:].tolist(),
            "bucket": counts.tolist(),
        }
        self._write(step=step, summary={"value": [{"tag": tag, "histo": histogram}]})

    def _write(self, **fields: Any) -> None:
        with writing(self._path), self._path.open("ab") as file:
            file.write(frame(protos.Event(wall_time=time.time(), **fields).SerializeToString()))
