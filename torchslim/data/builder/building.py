"""Builds TFRecords that slim's decoder and `tf.data` read."""

import math
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

from torchslim.data import sources
from torchslim.data.builder.encoding import encode_example
from torchslim.data.builder.survey import Surveyed, deal, report, survey
from torchslim.data.class_names import labels_file_in
from torchslim.data.dataset import in_threads
from torchslim.data.open import unpacked
from torchslim.data.records.shards import is_record_file
from torchslim.data.remote import fetch_dataset
from torchslim.data.sources import Item, public
from torchslim.data.sources.dataset import find_pixel_range
from torchslim.data.sources.items import labels_of, number_classes
from torchslim.data.splits import UNSPLIT, split_in, training_split
from torchslim.data.targets import Numbers
from torchslim.data.transforms.pixel_range import Range
from torchslim.errors import DataError, UsageError, listing
from torchslim.io.cloud.uploading import upload_dataset, writes_to
from torchslim.io.committing import committing, finish_pending
from torchslim.io.file_kinds import other_kind_of
from torchslim.io.files import PathLike, atomic_write, exists, local_path, reading, visible
from torchslim.io.records import frame
from torchslim.settings.data import BuildSettings

_SHARD_BYTES = 100_000_000
_UNSHARDED_IN_SLIM = "cifar10", "mnist"


@writes_to("folder", upload=upload_dataset)
def build_dataset(source: PathLike, folder: PathLike, **settings: Any) -> dict[str, Counter[str]]:
    """Writes the records and their label file into `folder`. Returns each split's class counts.

    Args:
        source: A folder, an archive, a list or annotation file, or `flowers`, `cifar10` or `mnist`.
        folder: Where the records go.
        **settings: The flags of `torchslim dataset`.
    """
    options, path = BuildSettings.from_keywords(**settings), fetch_dataset(source)
    target, fraction = local_path(folder), options.validation_fraction
    with reading(path, DataError):
        holds_data = path.is_dir() and not all(
            is_record_file(entry) or entry.name == "labels.txt" for entry in visible(path)
        )
        if str(source) in public.PUBLIC and not holds_data:
            items, home = public.fetch_items(str(source)), None
            if fraction is None:
                fraction = public.PUBLIC[str(source)].validation_fraction
        else:
            items, home = _local_items(path, options)
    name = options.dataset_name or path.resolve().name.split(".")[0]
    return build_from_items(items, home, target, name, options, fraction)


def _local_items(path: Path, options: BuildSettings) -> tuple[list[Item], Path]:
    if not exists(path):
        raise DataError(f"There is nothing at {path}. Pass a path, or {listing(public.PUBLIC)}.")
    path = unpacked(path)
    if path.is_file() and not sources.is_listing(path):
        what = (
            other_kind_of(path, "a list of images")
            or "not a list or annotation file. Pass its folder, or a .csv"
        )
        raise DataError(f"{path} is {what}.")
    hints = sources.Hints(
        options.label_key, options.image_key, options.data_format == "folders", task=options.task
    )
    items = sources.read_items(path, hints)
    if path.is_dir():
        return items, path
    split = split_in(path.stem) or UNSPLIT
    return [i._replace(split=split) if i.split == UNSPLIT else i for i in items], path.parent


def build_from_items(
    items: Sequence[Item],
    home: Path | None,
    folder: Path,
    name: str,
    options: BuildSettings,
    fraction: float | None,
) -> dict[str, Counter[str]]:
    name = re.sub(r"[^\w-]+", "_", name).strip("_") or "data"
    pinned = local_path(options.labels) if options.labels else None
    items, names = number_classes(_labelled(items), home, pinned, bool(options.label_key))
    detection = items[0].boxes is not None
    items, names = _checked_ids(items, names, detection)
    if names and not (
        detection
        or pinned
        or items[0].class_name
        or items[0].outputs
        or (home and labels_file_in(home))
    ):
        _require_trained(items, names)
    pixel_range = find_pixel_range(items, options.pixel_range)
    label_file = "label_map.pbtxt" if detection else "labels.txt"
    label_text = _label_text(names or [], detection)
    splits = deal(survey(items, options.seed), fraction)
    counts = {split: _count(entries, names) for split, entries in splits.items()}
    empty = [each for each in names or () if each and not any(each in c for c in counts.values())]
    report("Classes with no images", empty)
    absent = [
        each for each in counts.get("train", ()) if each not in counts.get("validation", [each])
    ]
    report("Classes too small to have a validation image", absent)
    outdated = _outdated(folder, name, splits, folder / label_file, label_text, options.overwrite)
    with committing(folder, outdated) as stage:
        for split, entries in splits.items():
            _write_split(stage, name, split, entries, names, options, pixel_range)
        if label_text:
            with atomic_write(stage / label_file) as file:
                file.write(label_text)
    return counts


def _labelled(items: Sequence[Item]) -> list[Item]:
    lacking = [item for item in items if item.label is None and item.boxes is None]
    if len(lacking) == len(items):
        raise DataError(
            items[0].problem or "The images have no labels. Give the list a column of them."
        )
    report("Images with no label, left out", [item.problem or item.name for item in lacking])
    return [item for item in items if item.label is not None or item.boxes is not None]


def _require_trained(items: Sequence[Item], names: Sequence[str]) -> None:
    """Refuses a class that only a held-out split has. It is most often a misspelling."""
    split = training_split({item.split for item in items})
    trained = {label for item in items if item.split == split for label in labels_of(item)}
    if split and (strays := [name for label, name in enumerate(names) if label not in trained]):
        raise DataError(
            f"The training split lacks the classes {listing(strays)}. Rename them to its own, or "
            "list every class in a file and pass it as --labels."
        )


def _checked_ids(
    items: list[Item], names: list[str] | None, detection: bool
) -> tuple[list[Item], list[str] | None]:
    ids = sorted({int(label) for item in items for label in labels_of(item)})
    if names and (unnamed := [n for n in ids if n >= len(names) or not names[n]]):
        raise DataError(f"The labels file has no name for {listing(unnamed)}. Add them to it.")
    if detection and not names:
        names = [str(n) if n in ids else "" for n in range(max(ids, default=0) + 1)]
    if not detection or 0 not in ids:
        return items, names
    report("Ids raised by one", ["the Object Detection API keeps 0 for the background"])
    raised = [tuple(b._replace(label=int(b.label) + 1) for b in i.boxes or ()) for i in items]
    items = [item._replace(boxes=boxes) for item, boxes in zip(items, raised, strict=True)]
    return items, ["", *(names or ())]


def _label_text(names: Sequence[str], detection: bool) -> bytes:
    if bad := [name for name in names if re.search("[\0-\x1f\ud800-\udfff]", name)]:
        raise DataError(f"The class name {bad[0]!r} is not plain text. Rename it.")
    if not detection:
        return "".join(f"{n}:{name}\n" for n, name in enumerate(names) if name).encode()
    escaped = [re.sub(r"(['\\])", r"\\\1", name) for name in names]
    entries = (f"item {{\n  id: {n}\n  name: '{e}'\n}}\n" for n, e in enumerate(escaped) if n and e)
    return "".join(entries).encode()


def _count(entries: Sequence[Surveyed], names: Sequence[str] | None) -> Counter[str]:
    if isinstance(numbers := entries[0].item.label, Numbers):
        return Counter(dict.fromkeys(names or map(str, range(len(numbers))), len(entries)))
    ids = sorted(int(label) for entry in entries for label in labels_of(entry.item))
    return Counter(names[label] if names else str(label) for label in ids)


def _outdated(
    folder: Path, name: str, splits: Iterable[str], labels: Path, text: bytes, overwrite: bool
) -> list[Path]:
    """The records that this build replaces. Refuses to change what other records mean."""
    if not folder.is_dir():
        return []
    finish_pending(folder)
    pattern = f"{re.escape(name)}_({'|'.join(map(re.escape, splits))})"
    records = list(filter(is_record_file, visible(folder)))
    ours = [file for file in records if re.match(rf"{pattern}(_\d+-of-\d+)?\.tfrecord$", file.name)]
    if ours and not overwrite:
        raise UsageError(f"{ours[0]} exists. Pass --overwrite, or choose another folder.")
    if labels.exists() and labels.read_bytes() != text and not (ours and ours == records):
        raise UsageError(
            f"{labels} numbers the classes differently. Pass --labels={labels} to share its ids, "
            "or choose another folder."
        )
    kept = [file.name for file in records if file not in ours and file.name.startswith(f"{name}_")]
    if ours:
        report("Kept from an earlier build; check that they do not overlap the new splits", kept)
    return [*ours, labels] if labels.exists() and not text else ours


def _write_split(
    folder: Path,
    name: str,
    split: str,
    entries: Sequence[Surveyed],
    names: Sequence[str] | None,
    options: BuildSettings,
    pixel_range: Range | None,
) -> None:
    by_size = math.ceil(sum(entry.size for entry in entries) / _SHARD_BYTES)
    single = name in _UNSHARDED_IN_SLIM and not options.num_shards
    count = 1 if single else min(options.num_shards or by_size, len(entries))
    records = in_threads(
        lambda n: frame(encode_example(entries[n], names, options.max_side, pixel_range)),
        len(entries),
        f"Writing {split}",
    )
    for shard in range(count):
        numbering = "" if single else f"_{shard:05d}-of-{count:05d}"
        length = len(entries) * (shard + 1) // count - len(entries) * shard // count
        with atomic_write(folder / f"{name}_{split}{numbering}.tfrecord") as file:
            file.writelines(islice(records, length))
