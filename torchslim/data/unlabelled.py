"""Opens images to run a model on. They keep their labels if they have any, but need none."""

import logging
from collections.abc import Sequence
from pathlib import Path

from torchslim.data import shards
from torchslim.data.dataset import ImageDataset
from torchslim.data.file_dataset import FileDataset
from torchslim.data.opening import DataSource
from torchslim.data.sources import Item, is_listing
from torchslim.data.sources.folders import images_under
from torchslim.data.splits import UNSPLIT, choose_split
from torchslim.errors import DataError
from torchslim.io.files import reading
from torchslim.options import DataOptions

log = logging.getLogger(__name__)


def open_images(given: str, options: DataOptions, *splits: str | None) -> ImageDataset:
    """The first of `splits` that a dataset has, else any; or all the images of a plain folder."""
    try:
        source = DataSource(given, options)
    except DataError:
        if files := _image_files(Path(given).expanduser()):
            return _as_dataset(files, options)
        raise
    split = _first_split(source, splits)
    try:
        return source.open(split)
    except DataError as error:
        dataset = source.open(split, labelled=False)  # If the images are at fault, it raises again.
        log.warning("Going on without labels. %s", error)
        return dataset


def _first_split(source: DataSource, wanted: Sequence[str | None]) -> str:
    for split in wanted:
        try:
            return choose_split(source.splits, split, source.path)
        except DataError:
            if split not in (None, "train"):  # The user named it.
                raise
    return source.splits[0]


def every_image(
    paths: Sequence[str], options: DataOptions, split: str | None
) -> list[ImageDataset]:
    """Of files, folders, lists and records, in the order given. `split` narrows a dataset."""
    datasets: list[ImageDataset] = []
    files: list[str] = []
    for given in paths:
        path = Path(given).expanduser()
        if not (split and path.is_dir()) and (more := _image_files(path)):
            files += more
            continue
        source = DataSource(given, options)
        datasets += [_as_dataset(files, options)] if files else []
        datasets += [source.open(s, labelled=False) for s in ([split] if split else source.splits)]
        files = []
    return [*datasets, _as_dataset(files, options)] if files else datasets


def _image_files(path: Path) -> list[str]:
    """Empty for records and lists."""
    with reading(path, DataError):
        if path.is_dir():
            found = [] if shards.records_under(path) else images_under(path)
            return [str(path / Path(file).relative_to(path.absolute())) for file in found]
        is_image = path.is_file() and not shards.is_record_file(path) and not is_listing(path)
        return [str(path)] * is_image


def _as_dataset(files: Sequence[str], options: DataOptions) -> ImageDataset:
    dataset = FileDataset([Item(file) for file in files], UNSPLIT, options)
    dataset.name = "the images"
    dataset.report_skipped()
    return dataset
