"""List files and CSVs: a path and a label on each line, or a path and a box."""

import math
import re
from pathlib import Path

from torchslim import limits
from torchslim.data.sources.items import Box, ImageFinder, Item, Label
from torchslim.data.splits import UNSPLIT, WORDS
from torchslim.data.transforms.images import SUFFIXES
from torchslim.errors import DataError, listing
from torchslim.io.text_table import Row, TextTable, read_table

_LABEL_HEADINGS = "label", "class", "classname", "labelname", "category", "target", "classid", "y"
_EDGE_HEADINGS = ("xmin", "x1", "left"), ("ymin", "y1", "top")
_EDGE_HEADINGS += ("xmax", "x2", "right"), ("ymax", "y2", "bottom")  # type: ignore[assignment]
_PATH = rf".*(?:{'|'.join(map(re.escape, SUFFIXES))})"
_PATH_FIRST = re.compile(rf"\"?({_PATH})\"?\s+(.+)", re.I)
_PATH_LAST = re.compile(rf"(\d+)\s+\"?({_PATH})\"?", re.I)


def read_list(path: Path, label_column: str | None) -> list[Item]:
    table = read_table(path, lambda row: any(map(_is_image, row)), _split_on_spaces)
    if not table.rows:
        return []
    columns, find = _Columns(table, label_column), ImageFinder(path)
    items: list[Item] = []
    boxes: dict[tuple[str, str], list[Box]] = {}
    for number, row in table.rows:
        try:
            image, split = find(columns.image(row)), columns.split(row)
            if columns.edges:
                boxes.setdefault((image, split), []).extend(columns.boxes(row))
            else:
                items.append(Item(image, columns.label(row), split=split))
        except ValueError as error:
            raise DataError(f"Line {number} of {path} {error}: {listing(row)[:200]}") from None
    return items + [
        Item(image, None, tuple(found), split) for (image, split), found in boxes.items()
    ]


class _Columns:
    """What each column holds, from the header if there is one and else from the first full row."""

    def __init__(self, table: TextTable, label_column: str | None) -> None:
        widths = [len(row) for _, row in table.rows]
        first = table.rows[widths.index(max(widths[:200]))][1]
        self._image = next((n for n, cell in enumerate(first) if _is_image(cell)), 0)
        self._split = table.column("split", "set", "subset")
        edges = [table.column(*names) for names in _EDGE_HEADINGS]
        self.edges = [n for n in edges if n is not None] if None not in edges else []
        if not table.header and len(first) == 6 and all(map(_is_number, first[1:5])):
            self.edges = [1, 2, 3, 4]
        self._width = len(table.header or table.rows[0][1] if not self.edges else first)
        others = [n for n in range(len(first)) if n not in (self._image, self._split, *self.edges)]
        label = table.column(*([label_column] if label_column else _LABEL_HEADINGS))
        if label is None and (label_column or len(others) != 1):
            found = f"columns are {listing(table.header or [], 20)}" if table.header else "row is"
            raise DataError(
                f"Which column of {table.path} holds the label? Its {found} "
                f"{'' if table.header else listing(first)}. Give it a header with `label`, or "
                "name the column with --label_key."
            )
        self._label = others[0] if label is None else label

    def image(self, row: Row) -> str:
        if not _is_image(_cell(row, self._image)):
            raise ValueError("names no image")
        if len(row) > self._width:
            raise ValueError("has too many cells; put a name with a separator in quotes")
        return row[self._image]

    def label(self, row: Row) -> Label:
        text = _cell(row, self._label)
        if not text:
            raise ValueError("has no label")
        if re.fullmatch(r"-\d+|\d+[.,]\d*[1-9]\d*", text):
            raise ValueError("has a label that is neither a class id nor a name")
        whole = re.fullmatch(r"(\d{1,18})([.,]0*)?", text)
        return int(whole[1]) if whole and int(whole[1]) < limits.CLASSES else text

    def split(self, row: Row) -> str:
        text = UNSPLIT if self._split is None else _cell(row, self._split).lower()
        if text not in (UNSPLIT, *WORDS):
            raise ValueError("has a split that is not train, validation or test")
        return text

    def boxes(self, row: Row) -> list[Box]:
        cells = [_cell(row, n) for n in self.edges]
        if not any(cells):
            return []
        if not all(map(_is_number, cells)):
            raise ValueError("has a box edge that is not a number")
        return [Box(self.label(row), tuple(float(cell.replace(",", ".")) for cell in cells))]


def _cell(row: Row, column: int) -> str:
    return row[column] if column < len(row) else ""


def _is_image(cell: str) -> bool:
    return cell.lower().endswith(SUFFIXES)


def _is_number(cell: str) -> bool:
    try:
        return math.isfinite(float(cell.replace(",", ".")))
    except ValueError:
        return False


def _split_on_spaces(line: str) -> Row:
    """The image's suffix marks the end of its path, so both path and label may hold spaces."""
    match = _PATH_FIRST.fullmatch(line.strip()) or _PATH_LAST.fullmatch(line.strip())
    return [part.strip('"') for part in match.groups()] if match else [line.strip()]
