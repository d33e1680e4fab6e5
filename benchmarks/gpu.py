"""Training from JPEGs, end to end, on a GPU. timm reads class folders with its own loader."""

import itertools
import os
import sys
import time
from pathlib import Path
from typing import Any

import torch

from benchmarks.nets import SIZES, stepping, timm_model
from benchmarks.race import Work
from torchslim.runtime.precision import full_float32

_ROUND_SECONDS = 3


def _steps(step: Any, batch: int, device: str) -> Work:
    def work() -> int:
        count, end = 0, time.perf_counter() + _ROUND_SECONDS
        while time.perf_counter() < end:
            step()
            count += 1
        torch.get_device_module(device).synchronize()
        return count * batch

    return work


def ours(net: str, records: Path, batch: int, device: str = "cuda") -> Work:
    from torchslim.notices import showing_notices

    flags = {"model_name": net, "data": records, "batch_size": batch}
    start = time.perf_counter()
    with showing_notices():  # They say which form of the step was chosen.
        step = stepping(None, None, flags | {"clone_on_cpu": device == "cpu"}, lambda s: [next(s)])
    step()
    torch.get_device_module(device).synchronize()
    print(f"  torchslim: first step after {time.perf_counter() - start:.1f} s", file=sys.stderr)
    return _steps(step, batch, device)


def our_evaluation(net: str, records: Path, device: str = "cuda") -> Work:
    import torchslim

    data = torchslim.data.open_dataset(records)
    model = torchslim.create_model(net, num_classes=data.num_classes).to(device)
    return lambda: torchslim.evaluate(model, data, clone_on_cpu=device == "cpu").count


def timm_evaluation(net: str, photos: Path, device: str = "cuda") -> Work:
    from timm.data import create_dataset, create_loader

    dataset: Any = create_dataset("", str(photos))
    size, workers = (3, SIZES[net], SIZES[net]), min(os.cpu_count() or 1, 12)
    loader = create_loader(dataset, size, 32, num_workers=workers, device=torch.device(device))
    model = timm_model(net, len(dataset.reader.class_to_idx)).to(device).eval()

    def work() -> int:
        with torch.no_grad(), full_float32():
            layout = torch.channels_last
            answers = [model(x.contiguous(memory_format=layout)).argmax(1) for x, _ in loader]
        return len(torch.cat(answers).cpu())

    return work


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
    model = torch.compile(model, mode="reduce-overhead") if compiled else model
    torch.backends.cudnn.benchmark = True

    def step() -> None:
        images, labels = next(stream)
        with torch.autocast(device, torch.bfloat16, enabled=device == "cuda"):
            logits = model(images.contiguous(memory_format=torch.channels_last))
            loss = torch.nn.functional.cross_entropy(logits, labels)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    return _steps(step, batch, device)
