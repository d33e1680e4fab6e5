"""Finds out from the data whether mirroring an image can change its label.

Take the difference between the features of an image and those of its mirror image. If a class
looks the same in a mirror, as flowers do, these differences point every way. If it does not, as
letters and arrows do not, those of its images agree in direction. That needs no trained head.
"""

import logging
from contextlib import closing

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from torchslim.data.loader import Loader
from torchslim.data.sampling import epoch_order, ordered_draws
from torchslim.eval.adapter import AdaptedModel
from torchslim.eval.task import Task, places_by_value
from torchslim.runtime.precision import evaluating

log = logging.getLogger(__name__)

_PER_CLASS, _MOST_IMAGES, _BATCH = 16, 1024, 16
_FEWEST_UNSORTED = 128  # Images, where they cannot be chosen by class.
_THUMBNAIL = 8
# The agreement must be this many standard errors above chance, and this large as a mean cosine.
_LEAST_SIGNIFICANCE, _LEAST_COSINE = 4.5, 0.1


def mirroring_is_safe(model: AdaptedModel, task: Task, loader: Loader) -> bool:
    """Whether no class tells left from right. `loader` gives the images as evaluation does."""
    indices = _sample(loader)
    extract, by_net, by_pixels, targets = model.feature_extractor(len(indices)), [], [], []
    with (
        evaluating(model.module),
        closing(loader.batches(ordered_draws(indices, _BATCH))) as stream,
    ):
        for images, own in stream:
            model.check_inputs(images)
            by_net.append((extract(images) - extract(images.flip(3))).flatten(1))
            # An untrained net may see little, so the pixels themselves have a say too.
            small = F.adaptive_avg_pool2d(images.cpu(), _THUMBNAIL)
            by_pixels.append((small - small.flip(3)).flatten(1))
            targets.append(own)
    groups = task.groups(torch.cat(targets))
    if any(_agree(torch.cat(each).float().cpu(), groups) for each in (by_net, by_pixels)):
        log.info(
            "These images tell left from right, so no image is mirrored. --flip overrides that"
        )
        return False
    return True


def _sample(loader: Loader) -> list[int]:
    """Some images of each class, chosen alike whatever the seed."""
    order, labels = epoch_order(len(loader.dataset), 0, 0), loader.dataset.labels
    if labels is None:
        return order[: min(max(len(order) // 10, _FEWEST_UNSORTED), _MOST_IMAGES)].tolist()
    classes = [order[places[:_PER_CLASS]] for places in places_by_value(labels[order])]
    shuffled = [classes[n] for n in epoch_order(len(classes), 0, 0)]
    return np.concatenate(shuffled)[:_MOST_IMAGES].tolist()


def _agree(differences: Tensor, groups: list[np.ndarray]) -> bool:
    """Whether the rows of some group, or those of all groups on average, share a direction."""
    sizes = differences.square().mean(0).sqrt()
    directions = F.normalize(differences / (sizes + sizes.mean()).clamp(min=1e-30))
    sums = [[0.0, 0.0, 0.0]]
    for group in groups:
        cosines = (directions[group] @ directions[group].T).triu(1)
        pairs = len(group) * (len(group) - 1) / 2
        sums.append([float(cosines.sum()), float(cosines.square().sum()), pairs])
    # By chance each cosine is as likely to have either sign, which gives the sum its variance.
    return any(
        total > _LEAST_SIGNIFICANCE * squares**0.5 and total > _LEAST_COSINE * pairs
        for total, squares, pairs in [*sums, np.sum(sums, 0).tolist()]
    )
