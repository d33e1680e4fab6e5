"""Opens images to run a model on. They keep their labels if they have any, but need none."""

from collections.abc import Sequence
from contextlib import suppress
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


def open_images(given: str, options: DataOptions, *splits: str | None) -> ImageDataset:
    """The first of `splits` that a dataset has, else any; or all the images of a plain folder."""
    try:
        source = DataSource(given, options)
    except DataError:
        if files := _image_files(Path(given).expanduser()):
            return _as_dataset(files, options)
        raise
    for split in splits:
        with suppress(DataError if split in (None, "train") else ()):  # type: ignore[arg-type]
            return _opened(source, choose_split(source.splits, split, given))
    return _opened(source, source.splits[0])


def _opened(source: DataSource, split: str) -> ImageDataset:
    try:
        return source.open(split)
    except DataError:
        return source.open(split, labelled=False)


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
    """None for records and lists."""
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
