"""Fuzzes one of `fuzzing.TARGETS` for some seconds of processor time, under a memory cap.

Each new kind of failure is printed, and its input is kept in the folder that is named first.
"""

import logging
import os
import random
import resource
import sys
import tempfile
import time
import traceback
import warnings
from collections import Counter
from pathlib import Path

import atheris

with atheris.instrument_imports(include=["torchslim"]):
    import fuzzing

SLOW_SECS, MORE_MEMORY = 3, 4 << 30
name, seconds = sys.argv[1], float(sys.argv[2])
target, outcomes, findings = fuzzing.TARGETS[name], Counter(), set()


def keep(kind, data):
    if kind not in findings:
        findings.add(kind)
        print(f"FINDING {fuzzing.put(f'findings/{len(findings)}', data)}: {kind}", flush=True)


def mutate(data, most, number):
    """A third of the time it goes back to a seed, since most of the corpus is broken early on."""
    chance = random.Random(number)
    data = chance.choice(seeds) if chance.random() < 1 / 3 else data
    return (fuzzing.changed(data, chance) if number % 2 else atheris.Mutate(data, most))[:most]


def try_one(data):
    started = time.process_time()
    try:
        outcomes["accepted" if fuzzing.attempt(target, data) else "refused"] += 1
    except Exception as error:
        frames = [
            f for f in traceback.extract_tb(error.__traceback__) if "site-p" not in f.filename
        ]
        keep(
            f"{type(error).__name__} at {Path(frames[-1].filename).name}:{frames[-1].lineno}", data
        )
    if time.process_time() - started > SLOW_SECS:
        keep("slow", data)
    if time.process_time() > deadline:
        print(f"{name}: {outcomes.total():,} inputs, {dict(outcomes)}, {len(findings)} findings")
        sys.stdout.flush()
        os._exit(bool(findings))


os.chdir(tempfile.mkdtemp(prefix=f"fuzz-{name}-"))
os.environ["TORCHSLIM_CACHE"] = str(Path("cache").absolute())
print(Path.cwd(), flush=True)
logging.disable()
warnings.simplefilter("ignore")
with fuzzing.without_checksums():
    for number, seed in enumerate(seeds := target.seeds()):
        fuzzing.put(f"corpus/{number}", seed)
        target.read(seed)
    mapped = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (mapped + MORE_MEMORY,) * 2)
    deadline = time.process_time() + seconds
    flags = "-seed=1", "-timeout=120", "-rss_limit_mb=0", "-max_len=8192", "-len_control=0"
    atheris.Setup([sys.argv[0], "corpus", *flags], try_one, custom_mutator=mutate)
    atheris.Fuzz()
