"""Ctrl-C and SIGTERM as requests to save and stop."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

STOP_SIGNALS = signal.SIGINT, signal.SIGTERM


class Stopped(KeyboardInterrupt):
    """The run was asked to stop, and has saved. Its argument is the signal's number."""


@contextmanager
def handling_stop_signals(on_signal: Callable[[int], object]) -> Iterator[None]:
    """Calls `on_signal` in place of stopping. A second Ctrl-C stops at once."""
    interrupted = False

    def handle(number: int, _: object) -> None:
        nonlocal interrupted
        if interrupted and number == signal.SIGINT:
            raise KeyboardInterrupt
        interrupted |= number == signal.SIGINT
        on_signal(number)

    is_main = threading.current_thread() is threading.main_thread()
    before = {number: signal.signal(number, handle) for number in STOP_SIGNALS if is_main}
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
