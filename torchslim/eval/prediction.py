"""A model's top classes, or its features, for any images."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

from torch import Tensor, nn
from tqdm import tqdm

from torchslim.data import ImageDataset
from torchslim.data.adapter import adapt_dataset
from torchslim.data.class_names import label_text, names_by_id
from torchslim.data.labels import Classes
from torchslim.data.loader import Loader, LoaderOptions
from torchslim.data.sampling import ordered_draws
from torchslim.errors import DataError, UsageError
from torchslim.eval.adapter import adapt_model
from torchslim.eval.task import Classification
from torchslim.nets.net import Net
from torchslim.runtime.devices import choose_device, explaining_memory
from torchslim.runtime.distributed import DistContext
from torchslim.runtime.precision import evaluating
from torchslim.runtime.resources import limiting_threads
from torchslim.settings.eval import PredictSettings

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
    net: Net, datasets: Sequence[ImageDataset], s: PredictSettings
) -> Iterator[tuple[list[str], Tensor]]:
    """Yields each batch's image names, and what the net gives for it."""
    model, device = adapt_model(net), choose_device(s.clone_on_cpu)
    total = sum(map(len, datasets))
    workers = s.num_workers if total > 1 else 0
    options = LoaderOptions(context=DistContext(device), workers=workers)
    with (
        explaining_memory("Lower --batch_size."),
        limiting_threads(),
        model.placed(device),
        tqdm(total=total, unit="image", leave=False, disable=None if s.output else True) as bar,
    ):
        network = model.for_inference(total)
        for dataset in datasets:
            draws = list(ordered_draws(range(len(dataset)), s.batch_size))
            with closing(Loader(adapt_dataset(dataset), net.transform, options)) as loader:
                for drawn, (images, _) in zip(draws, loader.batches(draws), strict=True):
                    with evaluating(network):
                        result = network(images)
                    if s.end_point and s.end_point == net.predictions_name:
                        result = result.softmax(1)
                    bar.update(len(drawn))
                    yield [dataset.origin(index) for index, _ in drawn], result.cpu()


def top_classes(
    model: Net, datasets: Sequence[ImageDataset], s: PredictSettings
) -> Iterator[dict[str, Any]]:
    if not model.num_classes:
        raise UsageError(f"This {model.name} has no classifier. Fine-tune it, or pass --end_point.")
    names = class_names(model, model.num_classes, s.labels)
    task = Classification(Classes(model.num_classes, names))
    for files, logits in outputs(model, datasets, s):
        if logits.ndim != 2 or logits.isnan().any():
            raise DataError("The model's logits are NaN, or are a map. Check the checkpoint.")
        best = task.activation(logits).topk(min(s.top_k, model.num_classes))
        for file, shares, ids in zip(files, best[0].tolist(), best[1].tolist(), strict=True):
            labels = [label_text(names, each) for each in ids]
            yield {"file": file, "ids": ids, "labels": labels, "probabilities": shares}
