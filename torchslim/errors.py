"""The one family of exceptions. Each message names the cause and, where there is one, the cure."""

import difflib
from collections.abc import Iterable


class TorchslimError(Exception):
    """A fault in what the user gave. The commands print it without a traceback."""


class CheckpointError(TorchslimError):
    """A checkpoint is missing, damaged, or does not fit the net."""


class DataError(TorchslimError):
    """A dataset, record or image is missing, damaged or ambiguous."""


class LabelError(DataError):
    """A split's images can be read, but their labels cannot."""


class UsageError(TorchslimError, ValueError):
    """An argument, a flag or an input's shape is not valid."""


class TrainingError(TorchslimError):
    """A run cannot start or cannot go on."""


class ExportError(TorchslimError):
    """Another runtime's answers are not PyTorch's."""


def listing(items: Iterable[object], limit: int = 8, separator: str = ", ") -> str:
    """The first few items, and how many more there are."""
    words = [str(item) for item in items]
    more = [f"and {len(words) - limit} more"] if len(words) > limit else []
    return separator.join(words[:limit] + more)


def plural(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 'es' if noun.endswith('s') else 's'}"


def suggestion(word: str, known: Iterable[str]) -> str:
    """A sentence that offers the nearest known word, or lists some when none is near."""
    by_lower_case = {name.lower(): name for name in known}
    if nearest := difflib.get_close_matches(word.lower(), by_lower_case, 1, 0.7):
        return f"Did you mean {by_lower_case[nearest[0]]}?"
    return f"Choose from {listing(by_lower_case.values(), 12)}."
