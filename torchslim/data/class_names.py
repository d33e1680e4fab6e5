"""Class names from the files that lie beside a dataset."""

import json
import re
import unicodedata
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path

import numpy as np

from torchslim import limits
from torchslim.errors import DataError, listing
from torchslim.io.files import not_a, read_text, visible
from torchslim.io.text_table import content_lines, plain, require_short

BACKGROUND = "", "background", "dummy", "unused"

_ID_FIRST = re.compile(r"\"?(\d{1,18})\"?(?:\s*[:,;|=\t]\s*|\s+)(.+)")
_ID_LAST = re.compile(r"(.+?)\s*[:,;|=\t]\s*\"?(\d{1,18})\"?")
_HEADING = re.compile(r"(class|label|category)?(s|es)?(name)?s?")


def name_key(name: str) -> str:
    """Equal for two spellings of one class. Single letters keep their case: it may be the class."""
    name = unicodedata.normalize("NFKC", name.strip())
    return re.sub(r"[\s_]+", " ", name.casefold()) if len(name) > 1 else name


def ids_by_key(names: Sequence[str]) -> dict[str, int]:
    return {name_key(name): label for label, name in enumerate(names) if name}


def label_text(names: Sequence[str] | None, label: int) -> str:
    name = names[label] if names and 0 <= label < len(names) else ""
    return name or (str(label) if label >= 0 else "")


def as_list(names: Mapping[int, str]) -> list[str] | None:
    return [names.get(label, "") for label in range(max(names) + 1)] if names else None


def read_labels_file(path: Path) -> dict[int, str] | list[str]:
    """Names by id, or a list where the file has bare names."""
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
        if 2 * sum(map(bool, matches)) >= len(lines) > start and not _are_amounts(matches):
            pairs = [m and (int(m[id_group]), _unquoted(m[3 - id_group])) for m in matches]
            return _numbered(path, zip(lines[start:], pairs[start:], strict=True))
    if len(lines) > 2:
        set_apart = lines[1][0] - lines[0][0] > 1 == lines[2][0] - lines[1][0]
        if set_apart or lines[0][1].endswith(":") or _is_heading(lines[0][1]):
            lines = lines[1:]
    return [_unquoted(line) for _, line in lines]


def names_by_id(path: Path, first_id: int = 0) -> list[str]:
    """Where nothing else says how bare names are numbered."""
    names = read_labels_file(path)
    return (as_list(names) or []) if isinstance(names, dict) else [""] * first_id + names


def names_beside(
    folders: Sequence[Path],
    label_key: str | None,
    labels: np.ndarray,
    in_records: Mapping[int, str],
    training_labels: Callable[[], np.ndarray],
) -> list[str] | None:
    """`training_labels` is asked only where `labels` do not show how bare names are numbered."""
    for folder in folders:
        if tfds_names := _tfds_names(folder, label_key or "label"):
            return tfds_names
        files = {path.name.lower(): path for path in visible(folder)}
        maps = [name for name in sorted(files) if name.endswith("label_map.pbtxt")]
        path = files.get("labels.txt") if label_key or not maps else files[maps[0]]
        if path:
            if isinstance(names := read_labels_file(path), dict):
                return _covering(as_list(names) or [], labels, path)
            first = _first_id(names, labels, in_records)
            first = _first_id(names, training_labels(), {}) if first is None else first
            if first is None:
                raise DataError(
                    f"{path} has {len(names)} names, from {names[0]!r}, for labels from "
                    f"{labels.min()} to {labels.max()}, so their numbering is unclear. Remove any "
                    "title line, or write each line as ID:NAME."
                )
            return _covering([""] * first + names, labels, path)
    return as_list({label: name for label, name in in_records.items() if label >= 0})


def _covering(names: list[str], labels: np.ndarray, path: Path) -> list[str]:
    """A label with no name means that the file is another dataset's, or is numbered otherwise."""
    if unnamed := [n for n in np.unique(labels).tolist() if n >= len(names) or not names[n]]:
        raise DataError(
            f"{path} has no name for the labels {listing(unnamed)}. Give it a line ID:NAME for "
            "each class, with the ids that the data uses."
        )
    return names


def _first_id(names: list[str], labels: np.ndarray, in_records: Mapping[int, str]) -> int | None:
    for first in 0, 1:
        numbered = dict(enumerate(names, first))
        if in_records and all(numbered.get(label) == name for label, name in in_records.items()):
            return first
    low, high = int(labels.min(initial=limits.CLASSES)), int(labels.max(initial=-1))
    if name_key(names[0]) in BACKGROUND or high < 0:
        return 0
    if low == 0:  # One name too many is what a title line looks like.
        return None if len(names) == high + 2 else 0
    return 1 if high >= len(names) else None


def _are_amounts(matches: Sequence[re.Match[str] | None]) -> bool:
    """`10 cents` is a name. With only a space after them, ids must count up without a gap."""
    spaced = [m[0].split(" ")[0] for m in matches if m and re.match(r"\d{1,18} +[^\s:,;|=]", m[0])]
    if len(spaced) < sum(map(bool, matches)):
        return False
    return sorted(map(int, spaced)) not in ([*range(n, n + len(spaced))] for n in (0, 1))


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
    names = {}
    for item in re.split(r"\bitem\s*:?\s*\{", read_text(path, DataError))[1:]:
        texts = {
            m[0]: m[2] for m in re.findall(r"\b(\w*name)\s*:\s*(['\"])((?:\\.|[^\\\n])*?)\2", item)
        }
        label = re.search(r"(?<!['\"\w])id\s*:\s*(\d{1,6})\b", item)
        if not label or "name" not in texts:
            raise DataError(f"An item in {path} has no id or no name.")
        names[int(label[1])] = re.sub(r"\\(.)", r"\1", texts.get("display_name", texts["name"]))
    if not names:
        raise DataError(not_a("a label map", path))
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
