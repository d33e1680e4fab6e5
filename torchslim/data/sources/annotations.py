"""Boxes in Pascal VOC's XML and in the YAML of the Bosch Small Traffic Lights set."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from xml.etree import ElementTree

import yaml

from torchslim.data.sources.boxes import in_one_unit
from torchslim.data.sources.finder import ImageFinder
from torchslim.data.sources.items import Box, Item
from torchslim.data.splits import UNSPLIT
from torchslim.data.transforms.images import SUFFIXES
from torchslim.errors import DataError
from torchslim.io.files import opened, read_text, visible
from torchslim.io.text_table import content_lines

_DEEPEST_YAML = 16


def read_voc_folder(folder: Path, entries: Sequence[Path]) -> list[Item]:
    """Reads XML files beside their images or in `Annotations`, split by `ImageSets/Main`."""
    for entry in list(entries):
        if entry.name.lower() == "annotations" and entry.is_dir():
            entries = [*entries, *visible(entry)]
    files = [entry for entry in entries if entry.suffix.lower() == ".xml"]
    split_of = {
        line.strip(): split
        for split in ("train", "val", "test")
        if (path := folder / "ImageSets" / "Main" / f"{split}.txt").is_file()
        for _, line in content_lines(path)
    }
    return [
        item._replace(split=split_of.get(file.stem, UNSPLIT))
        for file in files
        for item in read_voc([file])
    ]


def read_voc(files: Sequence[Path]) -> list[Item]:
    items = []
    for file in files:
        try:
            with opened(file, DataError) as stream:
                root = ElementTree.parse(stream).getroot()
            if root.tag == "annotation":
                boxes = tuple(map(_voc_box, root.iterfind("object")))
                frame = (
                    float(root.findtext("size/width") or 0),
                    float(root.findtext("size/height") or 0),
                )
                image = _voc_image(file, root.findtext("filename", ""))
                items += in_one_unit([Item(image, None, boxes, frame=frame)], file)
        except (ElementTree.ParseError, ValueError) as error:
            raise DataError(f"{file} is not a whole Pascal VOC annotation: {error}.") from error
    return items


def _voc_box(element: ElementTree.Element) -> Box:
    edges = [element.findtext(f"bndbox/{edge}", "") for edge in ("xmin", "ymin", "xmax", "ymax")]
    name = element.findtext("name", "").strip()
    if not name or not all(edges):
        raise ValueError("an object lacks its name or an edge")
    flags = (element.findtext(tag, "").strip() == "1" for tag in Box._fields[2:])
    return Box(name, tuple(map(float, edges)), *flags)


def _voc_image(file: Path, stated: str) -> str:
    """The image named like the XML file comes first: renaming both leaves the old name inside."""
    find = ImageFinder(file)
    suffixes = [Path(stated.strip()).suffix or ".jpg", *SUFFIXES, *map(str.upper, SUFFIXES)]
    found = next(filter(None, (find.by_path(file.stem + suffix) for suffix in suffixes)), None)
    return found or find(stated.strip() or f"{file.stem}.jpg")


def read_bosch(file: Path) -> list[Item]:
    find = ImageFinder(file)
    try:
        # The base loader builds only strings, lists and dicts, and keeps the label `off` a word.
        loader = yaml.CBaseLoader if yaml.__with_libyaml__ else yaml.BaseLoader
        text = read_text(file, DataError)
        _require_plain_yaml(yaml.parse(text, loader))
        entries = yaml.load(text, loader)
        items = [
            Item(find(entry["path"]), None, tuple(map(_bosch_box, entry.get("boxes") or ())))
            for entry in entries
        ]
        return in_one_unit(items, file)
    except (yaml.YAMLError, KeyError, TypeError, ValueError, AttributeError) as error:
        raise DataError(
            f"{file} is not a list of `path` and `boxes`, each with label, x_min, y_min, x_max "
            f"and y_max: {error}"
        ) from error


def _require_plain_yaml(events: Iterable[yaml.Event]) -> None:
    """Deep nesting overflows libyaml's stack, and aliases multiply a small file's boxes."""
    depth = 0
    for event in events:
        depth += isinstance(event, yaml.CollectionStartEvent)
        depth -= isinstance(event, yaml.CollectionEndEvent)
        if depth > _DEEPEST_YAML or isinstance(event, yaml.AliasEvent):
            raise ValueError("it nests too deeply, or has an alias.")


def _bosch_box(box: dict[str, str]) -> Box:
    edges = tuple(float(box[edge]) for edge in ("x_min", "y_min", "x_max", "y_max"))
    return Box(box["label"], edges, box.get("occluded", "").lower() == "true")
