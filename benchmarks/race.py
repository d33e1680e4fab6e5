"""Times contestants in turn, each in a process of its own, and prints ratios with their spread."""

import multiprocessing
import os
import signal
import statistics
import time
from collections.abc import Callable, Mapping
from multiprocessing.connection import Connection
from typing import Any

Work = Callable[[], int]  # Does one round, and returns how many images or files that was.
Entry = tuple[Any, ...]  # A function that sets up and returns a `Work`, then its arguments.


def _serve(entry: Entry, pipe: Connection) -> None:
    work = entry[0](*entry[1:])
    pipe.send(None)
    while pipe.recv():
        start = time.perf_counter()
        count = work()
        pipe.send(count / (time.perf_counter() - start))


def race(
    title: str,
    ours: Mapping[str, Entry],
    peers: Mapping[str, Entry],
    rounds: int,
    warm_ups: int = 1,
) -> None:
    """Prints a row for each of `ours`, against whichever peer was fastest."""
    context, pipes, processes = multiprocessing.get_context("spawn"), {}, []
    for name, entry in {**ours, **peers}.items():
        pipes[name], far_end = context.Pipe()
        processes.append(context.Process(target=_serve, args=(entry, far_end)))
        processes[-1].start()
        far_end.close()
    speeds: dict[str, list[float]] = {name: [] for name in pipes}
    try:
        for pipe, process in zip(pipes.values(), processes, strict=True):
            pipe.recv()
            os.kill(process.pid, signal.SIGSTOP)
        for number in range(-warm_ups, rounds):
            for (name, pipe), process in zip(pipes.items(), processes, strict=True):
                os.kill(process.pid, signal.SIGCONT)
                pipe.send(True)
                speed = pipe.recv()
                # Or its threads would go on filling buffers during the others' turns.
                os.kill(process.pid, signal.SIGSTOP)
                if number >= 0:
                    speeds[name].append(speed)
    finally:
        for process in processes:
            process.kill()
    typical = {name: statistics.median(values) for name, values in speeds.items()}
    best = max(peers, key=typical.__getitem__)
    others = ", ".join(f"{name} {typical[name]:.3g}" for name in peers)
    for name in ours:
        ratios = [a / b for a, b in zip(speeds[name], speeds[best], strict=True)]
        spread = f"{statistics.median(ratios):.2f}x ({min(ratios):.2f} to {max(ratios):.2f})"
        print(f"| {title}{name} | {typical[name]:.3g} | {others} | {spread} |", flush=True)
