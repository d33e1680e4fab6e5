"""Keeps a frozen trunk's outputs, so that most epochs cost only the heads.

A view is one way of seeing every image: view 0 is the evaluation crop, and each later one a fresh
augmentation. Every fifth epoch adds a view, and the epochs between take turns among the newest.
What a step sees depends only on its position, never on what happens to be stored.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from torchslim.data import ImageDataset
from torchslim.train.batches import Batch, Draw, Examples, epoch_order

EPOCHS_PER_VIEW = 5
# Images always go through the trunk in the same company, so that a resumed run rounds alike.
_GROUP = 16


@dataclass
class _View:
    order: np.ndarray  # Of the epoch that first uses it, so that its groups fill one by one.
    places: np.ndarray  # Each image's place in that order.
    features: list[Tensor]
    filled: np.ndarray  # By group.


class FeatureCache:
    def __init__(self, examples: Examples, encode: Callable[[Examples, list[Draw]], list[Tensor]]):
        """`encode` loads images and runs the trunk on them."""
        self._examples, self._encode, self._views = examples, encode, dict[int, _View]()
        self._like = encode(examples, [(0, 0)])
        self.view_bytes = len(examples) * sum(each.nbytes for each in self._like)

    @staticmethod
    def can_serve(examples: Examples) -> bool:
        """Only where we make the views: a transform of the user's may mix or relabel images."""
        dataset = examples.dataset
        return isinstance(dataset, ImageDataset) and dataset.transform is None

    def batches(self, draws: Iterable[list[Draw]], capacity: int) -> Iterator[Batch]:
        """Features and labels, holding at most `capacity` views."""
        labels = torch.from_numpy(np.asarray(self._examples.labels, np.int64))
        for batch in draws:
            rows = [self._row(index, position, capacity) for index, position in batch]
            features = [torch.stack(column) for column in zip(*rows, strict=True)]
            yield features, labels[[index for index, _ in batch]]

    def _row(self, index: int, position: int, capacity: int) -> list[Tensor]:
        newest, turn = divmod(position // len(self._examples), EPOCHS_PER_VIEW)
        number = newest - turn % min(newest + 1, capacity)
        if number not in self._views:
            self._views = {n: view for n, view in self._views.items() if n > newest - capacity}
            self._views[number] = self._empty_view(number)
        view = self._views[number]
        place = int(view.places[index])
        if not view.filled[place // _GROUP]:
            self._fill(number, view, place // _GROUP)
        return [each[place] for each in view.features]

    def _empty_view(self, number: int) -> _View:
        size = len(self._examples)
        order = epoch_order(size, self._examples.seed, number * EPOCHS_PER_VIEW)
        features = [each.new_empty(size, *each.shape[1:], device="cpu") for each in self._like]
        return _View(order, np.argsort(order), features, np.zeros(size // _GROUP + 1, bool))

    def _fill(self, number: int, view: _View, group: int) -> None:
        examples, places = self._examples, slice(group * _GROUP, (group + 1) * _GROUP)
        if number == 0 and examples.preprocessing:
            examples = replace(
                examples, preprocessing=replace(examples.preprocessing, training=False)
            )
        first = number * EPOCHS_PER_VIEW * len(examples) + places.start
        draws = [(int(index), first + n) for n, index in enumerate(view.order[places])]
        for store, features in zip(view.features, self._encode(examples, draws), strict=True):
            store[places] = features
        view.filled[group] = True
