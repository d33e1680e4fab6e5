"""Holds a share of a dataset out for validation, by its images' bytes alone.

The builder and the trainer use this one rule, so no file system's order or naming matters, and
copies of an image stay together.
"""

import hashlib
import logging
from collections import defaultdict
from collections.abc import Iterable

import numpy as np

from torchslim.data.dataset import ImageDataset, in_threads
from torchslim.io.cache import cached_array
from torchslim.io.crc import masked_crc

log = logging.getLogger(__name__)

DEFAULT_FRACTION = 0.1
_MARKS = 64  # Training images by which a run knows its data again.

HeldOut = dict[str, str]
"""What a run stores: the digests of the `held` images and of a few `trained` ones, in hex."""


def digest_of(content: bytes, seed: int = 0) -> int:
    return int.from_bytes(hashlib.sha256(b"%d:%s" % (seed, content)).digest()[:8], "big")


def choose(images: Iterable[tuple[int, object]], fraction: float) -> set[int]:
    """Chooses `fraction` of each class, out of pairs of a digest and a class. Each keeps one."""
    strata: dict[str, set[int]] = defaultdict(set)
    for digest, label in images:
        strata[str(label)].add(digest)
    chosen: list[int] = []
    seen = 0
    for label in sorted(strata):
        digests = sorted(strata[label])
        seen += len(digests)
        # Carrying the rounding from class to class makes the total come out right.
        chosen += digests[: min(round(seen * fraction) - len(chosen), len(digests) - 1)]
    return set(chosen)


def hold_out(
    dataset: ImageDataset, fraction: float, earlier: HeldOut | None
) -> tuple[ImageDataset, ImageDataset | None, HeldOut | None]:
    """Splits a dataset. If an `earlier` run trained on these images, it holds out the same ones."""
    digests = _digests(dataset)
    if earlier and _is_among(earlier["trained"], digests).any():
        held = _is_among(earlier["held"], digests)
    else:
        chosen = choose(zip(digests.tolist(), dataset.labels.tolist(), strict=True), fraction)
        held = np.isin(digests, np.array(list(chosen), np.uint64))
    if held.all() or not held.any():
        return dataset, None, None
    stored = {
        "held": _as_hex(digests[held]),
        "trained": _as_hex(np.unique(digests[~held])[:_MARKS]),
    }
    return _part(dataset, ~held, "train"), _part(dataset, held, "validation"), stored


def unseen_part(dataset: ImageDataset, stored: HeldOut | None) -> ImageDataset:
    """The part of a dataset that a run held out, if the run trained on the rest; else all of it."""
    if stored is None or not _is_among(stored["trained"], digests := _digests(dataset)).any():
        return dataset
    if not (held := _is_among(stored["held"], digests)).any():
        log.warning("The model was trained on these images, so they flatter it")
        return dataset
    log.info("The model was trained on this data, so only the part that it held out is used")
    return _part(dataset, held, "validation")


def _digests(dataset: ImageDataset) -> np.ndarray:
    def compute() -> np.ndarray:
        each = in_threads(lambda n: digest_of(dataset.content(n)), len(dataset), "Splitting")
        return np.fromiter(each, np.uint64)

    return cached_array("digests", (dataset.stamp(), masked_crc(dataset.rows.tobytes())), compute)


def _part(dataset: ImageDataset, chosen: np.ndarray, split: str) -> ImageDataset:
    part = dataset.subset(np.flatnonzero(chosen))
    part.split = split
    return part


def _as_hex(digests: np.ndarray) -> str:
    return np.unique(digests).astype(">u8").tobytes().hex()


def _is_among(stored: str, digests: np.ndarray) -> np.ndarray:
    return np.isin(digests, np.frombuffer(bytes.fromhex(stored), ">u8").astype(np.uint64))
