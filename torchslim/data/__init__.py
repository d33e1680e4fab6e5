"""Datasets, slim's preprocessing, and the TFRecord builder."""

from torchslim.data.builder.building import build_dataset
from torchslim.data.dataset import ImageDataset
from torchslim.data.open import list_splits, open_dataset
from torchslim.data.transforms.preprocessing import Preprocessing

__all__ = ["ImageDataset", "Preprocessing", "build_dataset", "list_splits", "open_dataset"]
