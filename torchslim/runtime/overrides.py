"""Changes that last only as long as a `with` block."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any


@contextmanager
def overriding(owner: Any, name: str, value: Any) -> Iterator[None]:
    """Sets an attribute, and afterwards puts its old value back."""
    before = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, before)
