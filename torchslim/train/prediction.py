"""A model's top classes for image files."""

import logging
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch

from torchslim.data.class_names import names_by_id
from torchslim.data.sheets import label_text
from torchslim.errors import DataError, UsageError
from torchslim.nets.net import Net
from torchslim.train import devices

log = logging.getLogger(__name__)


def class_names(model: Net, labels_file: str | None) -> Sequence[str] | None:
    if labels_file:
        names = names_by_id(Path(labels_file).expanduser())
        names = names[1:] if len(names) == model.num_classes + 1 and not names[0] else names
        if len(names) != model.num_classes:
            raise DataError(
                f"{labels_file} has {len(names)} names for {model.num_classes} classes."
            )
        return names
    if model.labels is None and model.num_classes in (1000, 1001):
        from torchvision.models import VGG16_Weights  # Slow to import, and only needed here.

        log.info("Assuming ImageNet's classes; --labels gives other names")
        names = VGG16_Weights.IMAGENET1K_V1.meta["categories"]
        return ["background"] * (model.num_classes - 1000) + names
    return model.labels


def predict(
    model: Net,
    files: Sequence[str],
    names: Sequence[str] | None,
    top_k: int,
    batch_size: int,
    on_cpu: bool,
) -> Iterator[dict[str, Any]]:
    if not model.num_classes:
        raise UsageError(f"This {model.name} has no classifier. Fine-tune it first.")
    device = devices.choose_device(on_cpu)
    with devices.explaining_memory("Lower --batch_size."), devices.placed(model, device):
        fast = devices.for_inference(model, len(files), device)
        for start in range(0, len(files), batch_size):
            batch = files[start : start + batch_size]
            images = torch.stack([model.transform(file) for file in batch])
            with devices.evaluating(model):
                logits = fast(images.to(device, memory_format=torch.channels_last))
            best = logits.softmax(1).topk(min(top_k, model.num_classes))
            for file, shares, ids in zip(batch, best[0].tolist(), best[1].tolist(), strict=True):
                labels = [label_text(names, each) for each in ids]
                yield {"file": file, "ids": ids, "labels": labels, "probabilities": shares}
