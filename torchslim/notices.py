"""Progress notices on standard error, by way of the `torchslim` logger."""

import logging
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from tqdm import tqdm

# Control characters, marks that reverse the text's direction, and undecodable bytes.
_UNPRINTABLE = re.compile("[\0-\x09\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    """Escapes the characters with which a name could move the cursor or recolour the terminal."""
    return _UNPRINTABLE.sub(lambda match: ascii(match[0])[1:-1], text)


def one_line(name: str) -> str:
    return printable(name).replace("\n", "\\n")


class _AboveTheBar(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        tqdm.write(printable(record.getMessage()), sys.stderr)


@contextmanager
def showing_notices(wanted: bool = True) -> Iterator[None]:
    """Prints notices, unless the program has set this logger up itself; or silences them."""
    logger, handler = logging.getLogger("torchslim"), _AboveTheBar()
    level, propagate = logger.level, logger.propagate
    if not wanted:
        logger.setLevel(logging.CRITICAL)
    elif not logger.handlers and level == logging.NOTSET:
        logger.addHandler(handler)
        logger.setLevel(logging.INFO)
        logger.propagate = False
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)
        logger.propagate = propagate
