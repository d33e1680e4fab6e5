"""MNIST's idx files and CIFAR-10's binary batches."""

import gzip
import math
import re
import zlib
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from torchslim import limits
from torchslim.data.sources.items import Item
from torchslim.data.splits import UNSPLIT, split_in
from torchslim.errors import DataError
from torchslim.io.files import not_a, opened, read_whole

_IDX_IMAGES = re.compile(r"(.*)images([-.])idx3-ubyte(\.gz)?")
_CIFAR_BATCH = re.compile(r"(data_batch_\d+|test_batch)(\.bin)?")
_CIFAR_NAMES = "airplane automobile bird cat deer dog frog horse ship truck".split()  # noqa: SIM905
_CIFAR_ROW = np.dtype([("label", "u1"), ("planes", "u1", (3, 32, 32))])


def read_mnist(entries: Sequence[Path]) -> list[Item]:
    found = {m[1]: (path, m) for path in entries if (m := _IDX_IMAGES.fullmatch(path.name))}
    items = []
    for stem, (path, match) in found.items():
        labels_path = path.with_name(f"{stem}labels{match[2]}idx1-ubyte{match[3] or ''}")
        images, labels = _read_idx(path, 3), _read_idx(labels_path, 1)
        if len(images) != len(labels):
            raise DataError(f"{path} has {len(images)} images, and {labels_path} {len(labels)}.")
        split = "test" if "t10k" in stem else split_in(stem) or UNSPLIT
        items += [
            Item(f"image {n} of {path}", int(labels[n]), split=split, pixels=image[..., None])
            for n, image in enumerate(images)
        ]
    return items


def _read_idx(path: Path, rank: int) -> np.ndarray:
    try:
        with opened(path, DataError) as stored:
            file = gzip.GzipFile(fileobj=stored) if path.suffix == ".gz" else stored
            header = file.read(4 + 4 * rank)
            if len(header) == 4 + 4 * rank and header[:4] == bytes([0, 0, 8, rank]):
                shape = np.frombuffer(header, ">u4")[1:].tolist()
                most = min(math.prod(shape), limits.unpacked_bytes(path.stat().st_size))
                data = bytearray()
                while len(data) <= most and (more := file.read(1 << 22)):
                    data += more
                if len(data) == math.prod(shape) > 0:
                    return np.frombuffer(data, np.uint8).reshape(shape)
    except (EOFError, zlib.error):
        pass
    raise DataError(not_a("an idx file", path))


def read_cifar10(entries: Sequence[Path]) -> list[Item]:
    items = []
    for path in entries:
        if not _CIFAR_BATCH.fullmatch(path.name):
            continue
        if not path.suffix:
            raise DataError(
                f"{path} is a pickle, which could run code. Use CIFAR's binary version."
            )
        data = read_whole(path, DataError)
        rows = np.frombuffer(data, _CIFAR_ROW, len(data) // _CIFAR_ROW.itemsize)
        if not len(rows) or rows.nbytes != len(data) or rows["label"].max() > 9:
            raise DataError(not_a("a CIFAR-10 batch", path))
        split = "test" if path.name.startswith("test") else "train"
        for n, (label, planes) in enumerate(
            zip(rows["label"].tolist(), rows["planes"], strict=True)
        ):
            pixels = planes.transpose(1, 2, 0)
            items.append(
                Item(f"image {n} of {path}", label, None, split, pixels, _CIFAR_NAMES[label])
            )
    return items
