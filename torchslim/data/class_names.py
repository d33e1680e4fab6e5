"""Class names from the files that lie beside a dataset."""

import json
import logging
import re
import unicodedata
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path

import numpy as np
from google.protobuf import text_format

from torchslim import limits
from torchslim.errors import DataError, LabelError, listing
from torchslim.io import protos
from torchslim.io.committing import committed_entries
from torchslim.io.files import not_a, read_text
from torchslim.io.text_table import content_lines, plain, require_short

log = logging.getLogger(__name__)

BACKGROUND = "", "background", "dummy", "unused"

_ID_FIRST = re.compile(r"\"?(\d{1,18})\"?(?:\s*[:,;|=\t]\s*|\s+-\s+|\s+)(.+)")
_ID_LAST = re.compile(r"(.+?)\s*[:,;|=\t]\s*\"?(\d{1,18})\"?")
_SPACED_ID = re.compile(r"(0|[1-9]\d{0,17}) +(.+)")
_HEADING = re.compile(r"(class|label|category)?(s|es)?(name)?s?")


def name_key(name: str) -> str:
    """A key that is equal for two spellings of one class. Single letters keep their case."""
    name = unicodedata.normalize("NFKC", name.strip())
    return re.sub(r"[\s_]+", " ", name.casefold()) if len(name) > 1 else name


def ids_by_key(names: Sequence[str]) -> dict[str, int]:
    return {name_key(name): label for label, name in enumerate(names) if name}


def label_text(names: Sequence[str] | None, label: int) -> str:
    name = names[label] if names and 0 <= label < len(names) else ""
    return name or (str(label) if label >= 0 else "")


def as_numbers(names: Sequence[str] | None) -> list[int] | None:
    """The names as ids, if each is a whole number."""
    are_ids = names and all(name.isdecimal() and len(name) < 10 for name in names)
    return [int(name) for name in names or ()] if are_ids else None


def as_list(names: Mapping[int, str]) -> list[str] | None:
    return [names.get(label, "") for label in range(max(names) + 1)] if names else None


def read_labels_file(path: Path) -> dict[int, str] | list[str]:
    """Reads names by id, or a list where the file has bare names."""
    if path.suffix.lower() == ".pbtxt":
        return _read_label_map(path)
    lines = [(number, line.strip().rstrip(",;\t")) for number, line in content_lines(path)]
    lines = [(number, line) for number, line in lines if not line.startswith("#")]
    require_short(path, lines)
    if not lines:
        raise DataError(f"{path} is empty. Copy it again, or remove it.")
    for pattern, id_group in (_ID_FIRST, 1), (_ID_LAST, 2):
        matches = [pattern.fullmatch(line) for _, line in lines]
        start = next((n for n, match in enumerate(matches) if match), len(lines))
        if 2 * sum(map(bool, matches)) >= len(lines) > start and not _may_be_names(matches):
            pairs = [m and (int(m[id_group]), _unquoted(m[3 - id_group])) for m in matches]
            return _numbered(path, zip(lines[start:], pairs[start:], strict=True))
    if len(lines) > 2:
        set_apart = lines[1][0] - lines[0][0] > 1 == lines[2][0] - lines[1][0]
        if set_apart or lines[0][1].endswith(":") or _is_heading(lines[0][1]):
            lines = lines[1:]
    return _ids_after_spaces([line for _, line in lines]) or [_unquoted(line) for _, line in lines]


def _ids_after_spaces(lines: Sequence[str]) -> dict[int, str] | None:
    """Reads `red 2`, if the numbers count the lines and the names differ without them."""
    matches = [re.fullmatch(r"(.+?) +(\d{1,9})", line) for line in lines]
    names = {int(match[2]): _unquoted(match[1]) for match in matches if match}
    counts = any(names.keys() == {*range(first, first + len(lines))} for first in (0, 1))
    return names if counts and len({*names.values()}) == len(lines) > 1 else None


def names_by_id(path: Path, first_id: int = 0) -> list[str]:
    """Reads a labels file into a list by id. Bare names are numbered from `first_id`."""
    return _by_id(read_labels_file(path), first_id)


def names_beside(
    folders: Sequence[Path],
    label_key: str | None,
    labels: np.ndarray,
    in_records: Mapping[int, str],
    training_labels: Callable[[], np.ndarray],
    other_key: bool = False,
) -> list[str] | None:
    """Names a dataset's labels: from its records, and then from a file beside it that agrees.

    `training_labels` is asked only where `labels` do not show how bare names are numbered. With
    `other_key`, the user chose these labels, so a file must fit them exactly to be theirs.
    """
    own = {label: name for label, name in in_records.items() if label >= 0 and name}
    path = None
    for folder in folders:
        if tfds_names := _tfds_names(folder, label_key or "label"):
            return tfds_names
        if path := labels_file_in(folder, prefer_map=label_key is None):
            break
    if path is None:
        return as_list(own)
    stated = read_labels_file(path)
    if own:
        for names in (_by_id(stated, first) for first in (0, 1)):
            if all(n < len(names) and name_key(names[n]) == name_key(own[n]) for n in own):
                return _covering(names, labels, path)
        log.warning("Ignoring %s: the records name their classes otherwise", path)
        return as_list(own)
    if other_key and len(stated) != len(np.unique(training_labels())):
        log.info("Ignoring %s: it names other classes than those in %s", path, label_key)
        return None
    if isinstance(stated, dict):
        return _covering(_by_id(stated, 0), labels, path)
    first = _first_id(stated, labels)
    first = _first_id(stated, training_labels()) if first is None else first
    if first is None:
        raise LabelError(
            f"{path} has {len(stated)} names, from {stated[0]!r}, for labels from "
            f"{labels.min()} to {labels.max()}, so their numbering is unclear. Remove any "
            "title line, or write each line as ID:NAME."
        )
    return _covering(_by_id(stated, first), labels, path)


def labels_file_in(folder: Path, prefer_map: bool = False) -> Path | None:
    """A folder's `labels.txt`, or for boxes its label map."""
    files = {path.name.lower(): path for path in committed_entries(folder)}
    maps = [files[name] for name in files if name.endswith(("label_map.pbtxt", "labelmap.pbtxt"))]
    return maps[0] if maps and prefer_map else files.get("labels.txt")


def _by_id(names: dict[int, str] | list[str], first: int) -> list[str]:
    """Numbers bare names from `first`. If they start with just those numbers, those are ids."""
    if isinstance(names, dict):
        return as_list(names) or []
    numbered = {int(m[1]): m[2] for name in names if (m := _SPACED_ID.fullmatch(name))}
    if sorted(numbered) == list(range(first, first + len(names))):
        return as_list(numbered) or []
    return [""] * first + names


def _covering(names: list[str], labels: np.ndarray, path: Path) -> list[str]:
    """Refuses a file that leaves a label unnamed: it is another set's, or numbered otherwise."""
    if unnamed := [n for n in np.unique(labels).tolist() if n >= len(names) or not names[n]]:
        raise LabelError(
            f"{path} has no name for the labels {listing(unnamed)}. Give it a line ID:NAME for "
            "each class, with the ids that the data uses."
        )
    return names


def _first_id(names: list[str], labels: np.ndarray) -> int | None:
    """The id of the first bare name, if the labels show it."""
    low, high = int(labels.min(initial=limits.CLASSES)), int(labels.max(initial=-1))
    if name_key(names[0]) in BACKGROUND or high < 0:
        return 0
    if low == 0:  # One name too many is what a title line looks like.
        return None if len(names) == high + 2 else 0
    return 1 if high >= len(names) else None


def _may_be_names(matches: Sequence[re.Match[str] | None]) -> bool:
    """Whether only spaces follow the numbers, as in `10 cents`, and they are not ids from 0."""
    lines = [match[0] for match in matches if match]
    if not all(re.match(r"\d{1,18} +[^\s:,;|=-]", line) for line in lines):
        return False
    return {line.split(" ")[0] for line in lines} != set(map(str, range(len(lines))))


def _is_heading(line: str) -> bool:
    return bool(plain(line) and _HEADING.fullmatch(plain(line)))


def _unquoted(name: str) -> str:
    return unicodedata.normalize("NFC", re.sub(r"^\"(.*)\"$", r"\1", name.strip()).strip())


def _numbered(
    path: Path, entries: Iterable[tuple[tuple[int, str], tuple[int, str] | None]]
) -> dict[int, str]:
    names: dict[int, str] = {}
    for (number, line), pair in entries:
        if pair is None or pair[0] >= limits.CLASSES:
            raise DataError(f"Line {number} of {path} is {line[:60]!r}. Write it as ID:NAME.")
        if names.setdefault(*pair) != pair[1]:
            raise DataError(f"Line {number} of {path} gives the id {pair[0]} a second name.")
    return names


def _read_label_map(path: Path) -> dict[int, str]:
    try:
        text = read_text(path, DataError)
        items = text_format.Parse(text, protos.LabelMap(), allow_unknown_field=True).item
    except (text_format.ParseError, ValueError, RecursionError) as error:
        raise DataError(f"{path} is not a label map: {error}"[:300]) from error
    if not items:
        raise DataError(not_a("a label map", path))
    names: dict[int, str] = {}
    for item in items:
        if not (item.HasField("id") and 0 <= item.id < limits.CLASSES and item.name):
            raise DataError(f"An item in {path} has no name, or no id from 0 up.")
        name = item.display_name or item.name
        if names.setdefault(item.id, name) != name:
            raise DataError(f"{path} gives the id {item.id} a second name.")
    return names


def _tfds_names(folder: Path, label_key: str) -> list[str] | None:
    """TFDS lists names in `<feature>.labels.txt`. features.json has at least their number."""
    path = folder / f"{label_key.replace('/', '-')}.labels.txt"
    if path.is_file():
        return [line.strip() for _, line in content_lines(path)]
    if not (folder / "features.json").is_file():
        return None
    try:
        top = json.loads(read_text(folder / "features.json", DataError))
        feature = (top.get("featuresDict") or top["content"]).get("features", top.get("content"))
        label = feature[label_key].get("classLabel") or feature[label_key]["content"]
        count = int(label.get("numClasses") or label.get("num_classes") or 0)
        return [*map(str, label.get("names") or [""] * min(count, limits.CLASSES))]
    except (KeyError, TypeError, AttributeError):
        return None
    except (ValueError, OverflowError, RecursionError) as error:
        raise DataError(
            f"{folder / 'features.json'} is damaged: {error}. Copy it again."
        ) from error
