"""Training from JPEGs, end to end, on a GPU. timm reads class folders with its own loader."""

import itertools
import os
import sys
import time
from contextlib import ExitStack, closing
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch

from benchmarks.nets import SIZES, timm_model
from benchmarks.race import Work


def _steps(title: str, step: Any, batch: int, device: str, note: Any = str) -> Work:
    count = 4096 // batch if device == "cuda" else 1

    def work() -> int:
        start = time.perf_counter()
        for _ in range(count):
            step()
        torch.get_device_module(device).synchronize()
        seconds = time.perf_counter() - start  # The first round's includes compiling.
        print(f"  {title}: {seconds:.1f} s {note(seconds)}", file=sys.stderr)
        if device == "cuda":
            torch.cuda.empty_cache()
        return count * batch

    return work


def ours(net: str, records: Path, batch: int, compiled: bool, device: str = "cuda") -> Work:
    from torchslim.train.devices import choose_device
    from torchslim.train.job import prepared
    from torchslim.train.monitor import Monitor
    from torchslim.train.ranks import Ranks
    from torchslim.train.settings import TrainSettings
    from torchslim.train.step import Stepper

    stack, ranks = ExitStack(), Ranks(choose_device(device == "cpu"))
    folder = stack.enter_context(TemporaryDirectory())
    flags: dict[str, Any] = {"model_name": net, "batch_size": batch, "compile": compiled}
    settings = TrainSettings(data=str(records), train_dir=folder, learning_rate=1e-4, **flags)
    job = stack.enter_context(prepared(None, None, None, settings, ranks, classifies=True))
    stepper, monitor = Stepper(job, None, ranks, stack), Monitor(job, 0, 0, batch, active=False)
    stream = stack.enter_context(closing(stepper.feed.stream(monitor)))

    def waiting(seconds: float) -> str:
        waited, monitor.waited = monitor.waited, 0
        return f"({waited / seconds:.0%} waiting for data)"

    return _steps("torchslim", lambda: (stack, stepper.step(stream, False)), batch, device, waiting)


def timm(net: str, photos: Path, batch: int, compiled: bool, device: str = "cuda") -> Work:
    from timm.data import create_dataset, create_loader

    dataset: Any = create_dataset("", str(photos))
    dataset.reader.samples *= 20  # So that an epoch's restart is as rare as on real data.
    size, workers = (3, SIZES[net], SIZES[net]), min(os.cpu_count() or 1, 12)
    loader = create_loader(
        dataset,
        size,
        batch,
        True,
        num_workers=workers,
        pin_memory=True,
        device=torch.device(device),
    )
    stream = itertools.chain.from_iterable(itertools.repeat(loader))
    model = timm_model(net, len(dataset.reader.class_to_idx)).to(device)
    optimizer = torch.optim.RMSprop(model.parameters(), 1e-4, 0.9, 1.0, 4e-5, 0.9, foreach=True)
    model = torch.compile(model) if compiled else model
    torch.backends.cudnn.benchmark = True

    def step() -> None:
        images, labels = next(stream)
        with torch.autocast(device, torch.bfloat16, enabled=device == "cuda"):
            logits = model(images.contiguous(memory_format=torch.channels_last))
            loss = torch.nn.functional.cross_entropy(logits, labels)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    return _steps("timm", step, batch, device, lambda _: "")
