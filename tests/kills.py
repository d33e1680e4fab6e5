"""Kills commands with SIGKILL at random moments: python tests/kills.py [COUNT]

Too slow for every run of the tests, which stop the same commands at each rename instead.
"""

import os
import random
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

os.environ["TF_CPP_MIN_LOG_LEVEL"] = "3"

import outputs
import torch
from goldens import fill_synthetic
from helpers import assert_identical

import torchslim
import torchslim.export.exporting
import torchslim.export.saved_model
from torchslim import cli

count, chance = int(sys.argv[1]) if sys.argv[1:] else 50, random.Random(0)


def train(clones):
    """One run, killed again and again. It saves at every step, so most kills fall inside a save."""
    flags = ["--ckpt=net.ckpt", "--data=old", "--trainable_scopes=all", "--batch_size=4"]
    flags += ["--moving_average_decay=0.9", "--save_every_n_steps=1", "--max_to_keep=2"]
    command = [sys.executable, "-m", "torchslim", "train", *flags, f"--num_clones={clones}"]
    killed, whole, inside = f"--train_dir=killed-{clones}", f"--train_dir=whole-{clones}", 0
    for _ in range(count):
        arguments = [*command, killed, "--max_number_of_steps=99999"]
        run = subprocess.Popen(arguments, stderr=subprocess.PIPE, text=True, start_new_session=True)
        assert any("Training to step" in line for line in run.stderr), "it did not resume"
        time.sleep(chance.uniform(0, 1.5))
        os.killpg(run.pid, signal.SIGKILL)
        run.communicate()
        inside += any(Path(f"killed-{clones}").glob(".torchslim-*.partial"))
    steps = int(torchslim.io.read_checkpoint(f"killed-{clones}")["global_step"]) + 5
    for folder in killed, whole:
        last = [folder, f"--max_number_of_steps={steps}", "--save_every_n_steps=99999"]
        subprocess.run([*command, *last], check=True, capture_output=True)
    assert_identical(f"killed-{clones}", f"whole-{clones}")
    print(f"train on {clones}: {count} kills, {inside} inside a write; identical at step {steps}")


def forked(arguments, kill_after=None):
    """Forking skips the imports, so that the kill falls in the work. Returns its duration."""
    started = time.monotonic()
    if not (child := os.fork()):
        sys.stdout = sys.stderr = Path(os.devnull).open("w")  # noqa: SIM115
        os._exit(cli.run(arguments))
    if kill_after is not None:
        time.sleep(kill_after)
        os.kill(child, signal.SIGKILL)
    assert os.waitpid(child, 0)[1] == 0 or kill_after is not None
    return time.monotonic() - started


def write(job):
    versions, seen = {}, Counter()
    for version in "new", "old":
        shutil.rmtree("out", ignore_errors=True)
        duration = forked(outputs.arguments(job, version))
        versions[version] = outputs.content(job, "out")
    shutil.copytree("out", f"before {job}")
    for _ in range(count):
        shutil.rmtree("out"), shutil.copytree(f"before {job}", "out")
        forked(outputs.arguments(job, "new"), chance.uniform(0.3, 1.1) * duration)
        seen["inside a write"] += any(Path().rglob(".torchslim-p*")) or any(
            Path().rglob("*.partial")
        )
        seen[outputs.which(outputs.content(job, "out"), versions)] += 1
        for left in Path().glob(".torchslim-*"):
            shutil.rmtree(left)
    print(f"{job}: {count} kills, {dict(seen)}")


with tempfile.TemporaryDirectory() as folder:
    os.chdir(folder)
    os.environ |= {"TORCHSLIM_CACHE": f"{folder}/cache", "OMP_NUM_THREADS": "1"}
    torch.set_num_threads(1)  # Threads do not survive a fork.
    outputs.write_inputs()
    for job in outputs.JOBS:
        write(job)
    net = torchslim.create_model("mobilenet_v1_025", num_classes=3, image_size=32)
    torchslim.save(fill_synthetic(net), "net.ckpt")
    for clones in 1, 2:
        train(clones)
