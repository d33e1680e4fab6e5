"""A model's top classes, or its features, for any images."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from tqdm import tqdm

from torchslim.data import ImageDataset
from torchslim.data.class_names import label_text, names_by_id
from torchslim.errors import DataError, UsageError
from torchslim.nets.net import Net
from torchslim.train import batches, devices
from torchslim.train.batches import Examples
from torchslim.train.ranks import Ranks
from torchslim.train.settings import PredictSettings

log = logging.getLogger(__name__)


def class_names(model: nn.Module, count: int, labels_file: str | None) -> Sequence[str] | None:
    if labels_file:
        names = names_by_id(Path(labels_file).expanduser())
        names = names[1:] if len(names) == count + 1 and not names[0] else names
        if len(names) != count:
            raise DataError(f"{labels_file} has {len(names)} names for {count} classes.")
        return names
    if isinstance(model, Net) and model.labels is None and count in (1000, 1001):
        from torchvision.models import VGG16_Weights  # Slow to import, and only needed here.

        log.info("Assuming ImageNet's classes; --labels gives other names")
        return ["background"] * (count - 1000) + VGG16_Weights.IMAGENET1K_V1.meta["categories"]
    return getattr(model, "labels", None)


def outputs(
    model: Net, datasets: Sequence[ImageDataset], s: PredictSettings
) -> Iterator[tuple[list[str], Tensor]]:
    """Each batch's image names, and what the model gives for it."""
    ranks, total = Ranks(devices.choose_device(s.clone_on_cpu)), sum(map(len, datasets))
    with (
        devices.explaining_memory("Lower --batch_size."),
        devices.placed(model, ranks.device),
        tqdm(total=total, unit="image", leave=False, disable=None if s.output else True) as bar,
    ):
        fast = devices.for_inference(model, total, ranks.device)
        for dataset in datasets:
            draws = [*batches.ordered_draws(range(len(dataset)), s.batch_size)]
            workers = s.num_workers if len(draws) > 1 else 0
            stream = batches.batches(Examples(dataset, model.transform), draws, workers, ranks)
            with closing(stream):
                for drawn, (images, _) in zip(draws, stream, strict=True):
                    with devices.evaluating(model):
                        result = fast(batches.to_device(images, ranks.device, torch.channels_last))
                    if s.end_point and s.end_point == model.predictions_name:
                        result = result.softmax(1)
                    bar.update(len(drawn))
                    yield [dataset.origin(index) for index, _ in drawn], result.cpu()


def top_classes(
    model: Net, datasets: Sequence[ImageDataset], s: PredictSettings
) -> Iterator[dict[str, Any]]:
    if not model.num_classes:
        raise UsageError(f"This {model.name} has no classifier. Fine-tune it, or pass --end_point.")
    names = class_names(model, model.num_classes, s.labels)
    for files, logits in outputs(model, datasets, s):
        if logits.ndim != 2 or logits.isnan().any():
            raise DataError("The model's logits are NaN, or are a map. Check the checkpoint.")
        best = logits.softmax(1).topk(min(s.top_k, model.num_classes))
        for file, shares, ids in zip(files, best[0].tolist(), best[1].tolist(), strict=True):
            labels = [label_text(names, each) for each in ids]
            yield {"file": file, "ids": ids, "labels": labels, "probabilities": shares}
