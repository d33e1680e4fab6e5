"""Time and memory at ten times the usual size, and over a long run: python -m benchmarks.scale"""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from PIL import Image

import torchslim
from benchmarks.commands import run
from torchslim.data.builder.trial import write_trial_dataset
from torchslim.io.writing import write_bundle


def measure(title: str, *arguments: object) -> None:
    began = time.perf_counter()
    _, peak = run("-m", "torchslim", *arguments)
    print(f"| {title} | {time.perf_counter() - began:.1f} s | {peak:,.0f} MB |", flush=True)


def large_checkpoint() -> None:
    """A small net beside 5 GB of other variables, the largest of them 500 MB."""
    arrays = torchslim.io.read_checkpoint("small.ckpt")
    table = np.broadcast_to(np.float32(1), (125_000, 1000))
    write_bundle(
        Path("large.ckpt"), [*arrays.items(), *((f"tables/{n}", table) for n in range(10))]
    )
    measure("5 GB checkpoint: `inspect`", "inspect", "large.ckpt")
    measure("5 GB checkpoint: `inspect --check`", "inspect", "large.ckpt", "--check")
    measure("5 GB checkpoint: `convert` of the net in it", "convert", "large.ckpt")
    Path("large.ckpt.data-00000-of-00001").unlink()


def many_classes_and_shards() -> None:
    rng = np.random.default_rng(0)
    for number in range(40_000):
        path = Path(f"classes/class {number // 2}/{number}.jpg")
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(rng.integers(0, 256, (32, 32, 3), np.uint8)).save(path)
    title, data = "20,000 classes, 40,000 images in 10,000 shards", "--data=records"
    measure(
        f"{title}: `dataset`",
        "dataset",
        "classes",
        "records",
        "--num_shards=5000",
        "--validation_fraction=0.5",
    )
    measure("The same: `inspect`, with no index yet", "inspect", "records")
    steps = "--max_number_of_steps=100", "--train_dir=wide", "--eval_every_n_steps=0"
    measure("The same: `train`, 100 steps", "train", "--ckpt=small.ckpt", data, *steps)
    measure("The same: `eval` with reports", "eval", "--ckpt=wide", data, "--eval_dir=report")


def long_run(steps: int = 10_000) -> None:
    """With a loader process, a save and a validation every 100 steps, and summaries every 5 s."""
    write_trial_dataset(Path("shapes"))
    flags = "--model_name=cifarnet", "--data=shapes", "--batch_size=2", "--num_workers=1"
    often = "--eval_every_n_steps=100", "--save_summaries_secs=5", "--log_every_n_steps=1000"
    limits = f"--max_number_of_steps={steps + 1}", "--learning_rate=0.001"
    process = subprocess.Popen(
        [sys.executable, "-m", "torchslim", "train", *flags, *often, *limits],
        stdout=subprocess.DEVNULL,
        stderr=subprocess.PIPE,
    )
    for line in process.stderr or ():
        if b"000/" in line:
            home = Path(f"/proc/{process.pid}")
            resident = int((home / "statm").read_text().split()[1]) * os.sysconf("SC_PAGESIZE")
            step, files = line.split(b"/")[0].decode(), len(list((home / "fd").iterdir()))
            print(
                f"| Long run, {step} | {files} open files | {resident / 2**20:,.0f} MB |",
                flush=True,
            )
    assert process.wait() == 0


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        os.environ["TORCHSLIM_CACHE"] = f"{folder}/cache"
        torchslim.save(torchslim.create_model("mobilenet_v1_025", image_size=32), "small.ckpt")
        for part in large_checkpoint, many_classes_and_shards, long_run:
            if part.__name__ in sys.argv[1:] or not sys.argv[1:]:
                part()
