"""Splits, found by the words in file and folder names."""

import re
from collections.abc import Collection

from torchslim.errors import DataError, listing

UNSPLIT = "all"
TRAINING = "train", "training"
VALIDATION = "validation", "val", "valid", "eval", "dev"
TEST = "test", "testing"
WORDS = *TRAINING, *VALIDATION, *TEST, "trainval"


def words_in(name: str) -> list[str]:
    return [word.lower() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", name)]


def split_in(name: str) -> str | None:
    """The last split word, since a dataset's own name comes first."""
    words = (re.sub("(set|data)$", "", word) for word in reversed(words_in(name)))
    return next((word for word in words if word in WORDS), None)


def held_out(splits: Collection[str]) -> str | None:
    return next((split for split in (*VALIDATION, *TEST) if split in splits), None)


def choose_split(splits: Collection[str], wanted: str | None, place: object) -> str:
    """`None` asks for the split to evaluate on."""
    if wanted is None:
        chosen = held_out(splits) or (next(iter(splits)) if len(splits) == 1 else None)
    else:
        synonyms = next((g for g in (TRAINING, VALIDATION, TEST) if wanted.lower() in g), ())
        chosen = next(
            (name for name in (wanted, wanted.lower(), *synonyms) if name in splits), None
        )
        if chosen is None and synonyms == TRAINING and list(splits) == [UNSPLIT]:
            chosen = UNSPLIT
    if chosen is None:
        raise DataError(
            f"{place} has no {wanted or 'validation'} split. It has {listing(splits)}: "
            "choose with --dataset_split_name."
        )
    return chosen
