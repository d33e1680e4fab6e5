"""A model's top classes, or its features, for any images."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import Any

from torch import Tensor, nn
from tqdm import tqdm

from torchslim.data import ImageDataset, imagenet
from torchslim.data.adapter import adapt_dataset
from torchslim.data.class_names import BACKGROUND, name_key, read_labels_file
from torchslim.data.labels import Classes
from torchslim.data.loader import Loader, LoaderOptions
from torchslim.data.sampling import ordered_draws
from torchslim.errors import DataError, UsageError, listing
from torchslim.eval.adapter import adapt_model
from torchslim.eval.task import Classification
from torchslim.io.files import local_path
from torchslim.nets.model import Model
from torchslim.runtime.devices import choose_device, explaining_memory
from torchslim.runtime.distributed import DistContext
from torchslim.runtime.precision import evaluating
from torchslim.runtime.resources import limiting_threads
from torchslim.settings.eval import PredictSettings

log = logging.getLogger(__name__)


def classes_of(model: nn.Module, count: int, labels: str | None) -> Classes:
    """What a model's outputs stand for. `labels` is the flag: a file of names, or `imagenet`."""
    classes = adapt_model(model).stated_classes or Classes(count, getattr(model, "labels", None))
    if labels and not (labels.lower() == "imagenet" and not local_path(labels).is_file()):
        return _named_by_file(classes, local_path(labels))
    if labels and count not in imagenet.COUNTS:
        raise UsageError(f"--labels=imagenet is for 1000 or 1001 outputs, and there are {count}.")
    if labels or classes.is_imagenet:
        return replace(classes, names=imagenet.names(count))
    if count in imagenet.COUNTS and not (classes.names or classes.ids):
        log.info("The classes have no names. If they are ImageNet's, pass --labels=imagenet")
    return classes


def _named_by_file(classes: Classes, path: Path) -> Classes:
    """A file with ids names the owner's ids, and a bare list names the outputs in turn."""
    found, count = read_labels_file(path), classes.count
    if isinstance(found, list) and len(found) == count:
        return replace(classes, names=found)
    by_id = found if isinstance(found, dict) else dict(enumerate(found))
    ids = classes.ids or (sorted(by_id) if len(by_id) == count else range(count))
    extra = [name for n, name in by_id.items() if n not in ids and name_key(name) not in BACKGROUND]
    if extra or not by_id.keys() & set(ids) or max(by_id) != max(ids):
        raise DataError(
            f"{path} has {len(by_id)} names for {count} classes, whose ids are "
            f"{listing(map(str, ids), 5)}."
        )
    return Classes(count, [by_id.get(label, "") for label in ids], list(ids))


def outputs(
    net: Model, datasets: Sequence[ImageDataset], s: PredictSettings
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
                    yield [dataset.item_name(index) for index, _ in drawn], result.cpu()


def top_classes(
    model: Model, datasets: Sequence[ImageDataset], s: PredictSettings
) -> Iterator[dict[str, Any]]:
    if not model.num_classes:
        raise UsageError(f"This {model.name} has no classifier. Fine-tune it, or pass --end_point.")
    classes = classes_of(model, model.num_classes, s.labels)
    task = Classification(classes)
    for files, logits in outputs(model, datasets, s):
        if logits.ndim != 2 or logits.isnan().any():
            raise DataError("The model's logits are NaN, or are a map. Check the checkpoint.")
        best = task.activation(logits).topk(min(s.top_k, model.num_classes))
        for file, shares, top in zip(files, best[0].tolist(), best[1].tolist(), strict=True):
            ids, labels = list(map(classes.id_of, top)), list(map(classes.text_of, top))
            yield {"file": file, "ids": ids, "labels": labels, "probabilities": shares}
