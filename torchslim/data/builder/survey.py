"""The builder's first pass: checks every image, and deals the good ones into splits."""

import hashlib
import logging
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from torchslim.data.dataset import in_threads
from torchslim.data.sources import Item
from torchslim.data.splits import TEST, TRAINING, UNSPLIT, VALIDATION
from torchslim.data.transforms import images
from torchslim.errors import DataError

log = logging.getLogger(__name__)

_EXIF_ORIENTATION = 0x0112


class Surveyed(NamedTuple):
    item: Item  # With its boxes inside the image.
    digest: bytes  # Of the seed and the content, so no file system's order or naming matters.
    size: int
    height: int
    width: int


def survey(items: Sequence[Item], seed: int) -> list[Surveyed]:
    findings: dict[str, list[str]] = defaultdict(list)
    good = []
    for entry, notes in in_threads(lambda n: _examine(items[n], seed), len(items), "Checking"):
        good += [entry] if entry else []
        for kind, text in notes:
            findings[kind].append(text)
    for kind, texts in findings.items():
        report(kind, texts)
    if not good:
        raise DataError("None of the images can be read.")
    return sorted(good, key=lambda entry: (entry.digest, entry.item.name))


def report(kind: str, names: Sequence[str]) -> None:
    if names:
        log.warning("%s (%d):\n  %s", kind, len(names), "\n  ".join(names))


def _examine(item: Item, seed: int) -> tuple[Surveyed | None, list[tuple[str, str]]]:
    notes = []
    try:
        data = images.read_file(item.name) if item.pixels is None else item.pixels.tobytes()
        height, width, _ = (images.decode(data) if item.pixels is None else item.pixels).shape
    except images.BadImage as fault:
        return None, [("Unreadable images, left out", f"{item.name}: {fault}")]
    if images.format_of(data) == "jpg" and item.pixels is None and _is_rotated(data):
        notes.append(("Images whose EXIF rotation is ignored, as in TensorFlow", item.name))
    if item.boxes:
        kept = []
        for box in item.boxes:
            limits = width, height, width, height
            edges = [min(max(edge, 0), most) for edge, most in zip(box.edges, limits, strict=True)]
            place = f"{item.name} ({width}x{height}): {', '.join(f'{e:g}' for e in box.edges)}"
            if not (edges[0] < edges[2] and edges[1] < edges[3]):
                notes.append(("Boxes that are empty or outside the image, left out", place))
                continue
            if tuple(edges) != box.edges:
                notes.append(("Boxes partly outside the image, clipped", place))
            kept.append(box._replace(edges=tuple(edges)))
        item = item._replace(boxes=tuple(kept))
    digest = hashlib.sha256(b"%d:%s" % (seed, data)).digest()
    return Surveyed(item, digest, len(data), height, width), notes


def _is_rotated(jpeg: bytes) -> bool:
    try:
        return images.open_with_pillow(jpeg).getexif().get(_EXIF_ORIENTATION, 1) in range(2, 9)
    except images.BadImage:
        return False


def deal(entries: Sequence[Surveyed], fraction: float | None) -> dict[str, list[Surveyed]]:
    """The splits under slim's names, with `fraction` of each class held out of training."""
    unsplit = all(entry.item.split == UNSPLIT for entry in entries)
    slim_names = {word: group[0] for group in (TRAINING, VALIDATION, TEST) for word in group}
    slim_names[UNSPLIT] = "train" if unsplit else "unlisted"
    splits = defaultdict(list)
    for entry in entries:
        splits[slim_names.get(entry.item.split, entry.item.split)].append(entry)
    fraction = 0.1 * unsplit if fraction is None else fraction
    if fraction and "validation" in splits:
        raise DataError("The source has a validation split. Leave out --validation_fraction.")
    if fraction and "train" in splits:
        chosen = _held_out(splits["train"], fraction)
        splits["validation"] = [entry for entry in splits["train"] if entry.digest in chosen]
        splits["train"] = [entry for entry in splits["train"] if entry.digest not in chosen]
    homes: dict[bytes, dict[str, str]] = defaultdict(dict)
    for split, members in splits.items():
        for entry in members:
            homes[entry.digest][split] = f"{entry.item.name} ({split})"
    shared = [" = ".join(places.values()) for places in homes.values() if len(places) > 1]
    report("The same image in two splits, which flatters the scores", sorted(shared))
    return {split: splits[split] for split in sorted(splits, key=_order) if splits[split]}


def _order(split: str) -> tuple[bool, bool, str]:
    return split != "train", split != "validation", split


def _held_out(entries: Sequence[Surveyed], fraction: float) -> set[bytes]:
    """Copies of an image stay together. An image with boxes counts for its rarest class."""
    box_counts = Counter(box.label for entry in entries for box in entry.item.boxes or ())
    strata: dict[str, dict[bytes, None]] = defaultdict(dict)
    for entry in entries:
        labels = sorted({box.label for box in entry.item.boxes or ()})
        label = min(labels, key=box_counts.__getitem__, default=entry.item.label)
        strata[str(label)][entry.digest] = None
    chosen: list[bytes] = []
    seen = 0
    for label in sorted(strata):
        digests = list(strata[label])
        seen += len(digests)
        # Carrying the rounding from class to class makes the total come out right.
        chosen += digests[: min(round(seen * fraction) - len(chosen), len(digests) - 1)]
    return set(chosen)
