"""Splits, found by the words in file and folder names."""

import re
from collections import defaultdict
from collections.abc import Collection, Mapping
from pathlib import Path

from torchslim.errors import DataError, listing

UNSPLIT = "all"
TRAINING = "train", "training"
VALIDATION = "validation", "val", "valid", "eval", "dev"
TEST = "test", "testing"
WORDS = *TRAINING, *VALIDATION, *TEST, "trainval"


def words_in(name: str) -> list[str]:
    return [word.lower() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", name)]


def split_in(name: str) -> str | None:
    """The split that a name speaks of: its last split word, as a dataset's own name comes first."""
    words = [re.sub("(set|data)$", "", word) for word in words_in(name)]
    words = [word for word in words if word not in ("", "and", "plus")]
    last = next((n for n in reversed(range(len(words))) if words[n] in WORDS), None)
    if last and words[last - 1] in (*TRAINING, *VALIDATION) and words[last] in (*VALIDATION, *TEST):
        return words[last - 1] + words[last]  # `train_val` is neither of the two.
    return None if last is None else words[last]


def assign_splits(names: Mapping[Path, str]) -> dict[str, Path]:
    """Gives each split to one list or folder, out of those whose names speak of it.

    Among several, it goes to the one whose name is part of all the others', as `val` is of
    `val - Copy`. The rest become splits under their own names.
    """
    rivals: dict[str, list[Path]] = defaultdict(list)
    for place, name in names.items():
        if split := split_in(name):
            rivals[split].append(place)
    assigned: dict[str, Path] = {}
    for split, places in rivals.items():
        for place in places:
            others = [names[other].lower() for other in places if other != place]
            is_plainest = all(
                names[place].lower() in other != names[place].lower() for other in others
            )
            own_name = names[place] if names[place] not in (split, *assigned) else place.name
            assigned[split if is_plainest else own_name] = place
    return assigned


def held_out(splits: Collection[str]) -> list[str]:
    """The splits that can be scored, the best first."""
    return [split for split in (*VALIDATION, *TEST) if split in splits]


def training_split(splits: Collection[str]) -> str | None:
    return next((split for split in (*TRAINING, UNSPLIT) if split in splits), None)


def choose_split(splits: Collection[str], wanted: str | None, place: object) -> str:
    """Finds a split by its name or a synonym. `None` asks for the one to evaluate on."""
    if wanted is None:
        chosen = next(iter(held_out(splits) or (splits if len(splits) == 1 else ())), None)
    else:
        synonyms = next((g for g in (TRAINING, VALIDATION, TEST) if wanted.lower() in g), ())
        chosen = next(
            (name for name in (wanted, wanted.lower(), *synonyms) if name in splits), None
        )
        if chosen is None and synonyms == TRAINING and UNSPLIT in splits:
            chosen = UNSPLIT
    if chosen is None:
        raise DataError(
            f"{place} has no {wanted or 'validation'} split. It has {listing(splits)}: "
            "choose with --dataset_split_name."
        )
    return chosen
