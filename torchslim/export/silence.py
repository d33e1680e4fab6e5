"""Keeps the converters' chatter out of the report."""

import os
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def without_native_logs() -> Iterator[None]:
    """Hides what native code writes to standard error, unless the work fails."""
    sys.stderr.flush()
    with tempfile.TemporaryFile() as held, os.fdopen(os.dup(2), "wb") as original:
        os.dup2(held.fileno(), 2)
        try:
            yield
            held.truncate(0)
        finally:
            sys.stderr.flush()
            os.dup2(original.fileno(), 2)
            held.seek(0)
            original.write(held.read())
