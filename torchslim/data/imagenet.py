"""The evidence that a dataset or a classifier is ImageNet's. A count of 1000 is none."""

import numpy as np
import torch.nn.functional as F
from torch import Tensor

from torchslim.data.class_names import name_key
from torchslim.data.dataset import ImageDataset

COUNTS = 1000, 1001  # Most of slim's releases put a background class first.
_FIRST_SYNSET = "n01440764"
# Classes that look alike, such as laptop and notebook. Any trained head gives them similar weights.
_TWINS = (
    *((620, 681), (657, 744), (664, 782), (435, 876), (482, 848), (987, 998)),
    *((101, 386), (504, 968), (516, 520), (461, 524), (479, 511), (413, 764)),
)
_NEAREST = 10  # In real heads a twin is among the nearest eight classes; by chance, the 500th.


def names(count: int = 1000) -> list[str]:
    """The names of the outputs of a head with 1000 or 1001 of them."""
    from torchvision.models import VGG16_Weights  # Slow to import, and only needed here.

    return ["background"] * (count - 1000) + VGG16_Weights.IMAGENET1K_V1.meta["categories"]


def first_id(dataset: ImageDataset) -> int | None:
    """The label of ImageNet's first class, 0 or 1, if the dataset is known to be ImageNet."""
    own, used = dataset.class_names or [], np.unique(dataset.labels).tolist()
    for first in 0, 1:
        if len(own) == 1000 + first and own[first].startswith(_FIRST_SYNSET):
            return first
    if 100 <= len(own) <= 1001:  # Fewer spare the common case the import of the names.
        known = dict(enumerate(map(name_key, names())))
        spelt = {n: name_key(own[n].partition(",")[0]) for n in used if n < len(own)}
        for first in 0, 1:
            if sum(known.get(n - first) == name for n, name in spelt.items()) >= 0.8 * len(used):
                return first
    return min(used[0], 1) if dataset.said_to_be_imagenet and used[-1] <= 1000 else None


def is_its_head(weight: Tensor) -> bool:
    """Whether a classifier's weights, a row for each class, were trained on ImageNet."""
    if len(weight) not in COUNTS:
        return False
    rows = weight.detach().flatten(1)[-1000:].float().cpu()
    rows = F.normalize(rows - rows.mean(0))
    first, second = map(list, zip(*_TWINS, strict=True))
    similarity = rows[first] @ rows.T
    of_twins = similarity[range(len(first)), second]
    near = (similarity >= of_twins[:, None]).sum(1) <= _NEAREST + 1  # Each is nearest itself.
    return bool((near & of_twins.isfinite()).sum() >= len(_TWINS) / 2)
