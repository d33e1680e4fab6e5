"""Finds the images that a list names."""

import os
from collections import defaultdict
from functools import cached_property
from pathlib import Path, PureWindowsPath

from torchslim.data.sources.folders import has_image_suffix, is_clutter, is_image
from torchslim.data.splits import TRAINING, split_in
from torchslim.errors import listing

_DEPTH, _MOST_ENTRIES = 3, 5_000_000  # Of the search under a list's folder.


class ImageFinder:
    """Finds an image by its path, even one written on another machine, or by its name alone."""

    def __init__(self, list_file: Path) -> None:
        self._folder, self._split = list_file.absolute().parent, split_in(list_file.stem)
        nearby = ["", "images", list_file.stem, "../JPEGImages", "../images", ".."]
        self._roots = [os.path.normpath(self._folder / name) for name in nearby] + [str(Path.cwd())]

    def __call__(self, written: str) -> str:
        """The image's path, or where it ought to be. Raises ValueError if several fit."""
        if found := self.by_path(written):
            return found
        matches = self.by_name(written)
        if len(matches) > 1:  # `train/1.jpg` and `test/1.jpg`: the list's own split decides.
            wanted = [self._split] if self._split else TRAINING
            matches = [each for each in matches if self._split_of(each) in wanted] or matches
        if len(matches) > 1:
            raise ValueError(f"could mean any of {listing(matches, 3)}; write more of its path")
        return matches[0] if matches else self._candidates(written)[0]

    def by_path(self, written: str) -> str | None:
        return next(filter(os.path.isfile, self._candidates(written)), None)

    def by_name(self, written: str) -> list[str]:
        """The images under the list's folder whose paths end so, in any case or with any suffix."""
        *folders, name = [part.lower() for part in PureWindowsPath(written).parts] or [""]
        return [
            path
            for path in self._index.get(name, ())
            if path.lower().split(os.sep)[-1 - len(folders) : -1] == folders  # noqa: PTH206
        ]

    def is_image_path(self, written: str) -> bool:
        """Whether a cell ends as an image's name does, or is the path of one."""
        if has_image_suffix(PureWindowsPath(written).name):
            return True
        found = None if "\0" in written else self.by_path(written)
        return bool(found and is_image(found))

    def _candidates(self, written: str) -> list[str]:
        path = PureWindowsPath(written)
        parts = path.parts[bool(path.anchor) :]
        tails = [parts[n:] for n in range(len(parts))] if path.anchor else [parts]
        nearby = [os.path.join(root, *tail) for tail in tails for root in self._roots]  # noqa: PTH118
        return [written, *nearby] if Path(written).is_absolute() or not nearby else nearby

    def _split_of(self, path: str) -> str | None:
        return split_in(" ".join(Path(path).relative_to(self._folder).parts[:-1]))

    @cached_property
    def _index(self) -> dict[str, list[str]]:
        """Images by their names in lower case, with and without the suffix."""
        index, count = defaultdict(list), 0
        for parent, children, names in os.walk(self._folder, followlinks=True):
            deep = len(Path(parent).relative_to(self._folder).parts) >= _DEPTH
            children[:] = [] if deep else sorted(c for c in children if not is_clutter(Path(c)))
            for name in filter(has_image_suffix, names):
                for key in name.lower(), name.lower().rpartition(".")[0]:
                    index[key].append(f"{parent}{os.sep}{name}")
            if (count := count + len(names) + 1) > _MOST_ENTRIES:
                break
        return index
