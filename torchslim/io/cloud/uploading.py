"""Lets a function that writes local files write to an address.

The function gets a path in a mirror of its own, where placeholders show what the store already
holds. What it has changed there is uploaded afterwards, in an order that a kill cannot spoil.
"""

import dataclasses
import functools
import inspect
import itertools
import os
import secrets
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any, cast

from tqdm import tqdm

from torchslim.errors import TorchslimError, TrainingError
from torchslim.io import reports, state_file
from torchslim.io.cloud import mirror, store
from torchslim.io.cloud.addresses import (
    address_of,
    cache_root,
    is_address,
    mirror_of,
    mirrors_folder,
    place_of,
    with_addresses,
)
from torchslim.io.cloud.fetching import fetch, look_around
from torchslim.io.cloud.mirror import NOTES, Note, note_of
from torchslim.io.cloud.store import StorageError
from torchslim.io.files import scratch, sweep, writing
from torchslim.io.locate import SAVED_MODELS, prefix_of, spare_inputs
from torchslim.io.v2 import data_path, index_with_shard_count

UNFINISHED = ".torchslim-uploading"  # Lies in a dataset's folder while its files arrive.
_FOLDERS = "train_dir", "eval_dir", "heat_maps", "folder"  # Arguments that name only folders.
_INPUTS = "model", "ckpt", "checkpoint_path", "data", "dataset_dir", "labels", "path", "paths"
_READ_BY_WRITERS = "labels.txt", "label_map.pbtxt"
_UPLOADS = 4  # At a time. A driver holds several chunks of each in memory.


def upload_changes(folder: Path, may_delete: Callable[[Path], bool] = lambda _: True) -> None:
    """Makes the store hold what a folder in a writer's mirror holds.

    Files that point to others go after them: data, then indexes, then graphs, then the state file.
    Nothing is deleted until all have arrived.
    """
    changed = _changed(folder)
    if changed:  # So that another machine that shares the cache does not take it for abandoned.
        os.utime(mirror_of(folder) or folder)
    detours = [_protect_bundle(path) for path in changed if path.suffix == ".index"]
    total = sum(path.stat().st_size for path in changed)
    with (
        tqdm(total=total, unit="B", unit_scale=True, leave=False, disable=None, delay=2) as bar,
        ThreadPoolExecutor(_UPLOADS) as pool,
    ):
        for _, paths in itertools.groupby(sorted(changed, key=_turn), _turn):
            for size in pool.map(_upload, paths):
                bar.update(size)
    removed = {*filter(may_delete, _removed(folder)), *filter(None, detours)}
    for path in sorted(removed, key=_turn, reverse=True):
        store.delete(address_of(path))
        mirror.forget(path)


def upload_additions(folder: Path) -> None:
    """Deletes nothing. Over a long job, a missing file may be a cache cleaner's doing."""
    upload_changes(folder, may_delete=lambda _: False)


def upload_together(folder: Path) -> None:
    """For files that only make sense together: a kill leaves some missing, but never a mixture."""
    if len(changed := _changed(folder)) > 1:
        for path in sorted(filter(note_of, changed), key=_turn, reverse=True):
            store.delete(address_of(path))
    upload_changes(folder)


def upload_dataset(folder: Path) -> None:
    """Marks the dataset as unfinished until all has arrived, since a part could look whole."""
    marks = {path.with_name(UNFINISHED) for path in _changed(folder)}
    for mark in marks:
        mark.touch()
        _upload(mark)
    upload_changes(folder)
    for mark in marks:
        store.delete(address_of(mark))


def writes_to[**Arguments, Result](
    *outputs: str, upload: Callable[[Path], None] = upload_changes
) -> Callable[[Callable[Arguments, Result]], Callable[Arguments, Result]]:
    """Decorates a function so that the arguments or settings named `outputs` may be addresses.

    The paths in its result are then addresses too, as strings.
    """

    def decorate(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
        signature = inspect.signature(function)

        @functools.wraps(function)
        def staged(*args: Any, **keywords: Any) -> Any:
            positional = dict(zip(signature.parameters, args, strict=False))
            given = getattr(keywords.get("settings"), "__dict__", {}) | keywords | positional
            remote = {name: given[name] for name in outputs if is_address(given.get(name))}
            if not remote:
                return function(*args, **keywords)
            with _own_mirror() as root:
                for name, address in remote.items():
                    place = _stage(address, root, name in _FOLDERS)
                    (positional if name in positional else keywords)[name] = place
                result = function(*positional.values(), *args[len(positional) :], **keywords)
                if "folder" not in outputs:  # A dataset's folder may hold the --labels it is given.
                    _spare(root, [given.get(name) for name in _INPUTS if name not in outputs])
                with keeping_unsent(root):
                    upload(root)
            return _as_addresses(result)

        return staged

    return decorate


@contextmanager
def keeping_unsent(folder: Path) -> Iterator[None]:
    """If an upload fails, moves the files that have not arrived to where they will be kept."""
    try:
        yield
    except (StorageError, TrainingError) as error:  # The latter, if another run has the folder.
        if not (unsent := _changed(folder)):
            raise
        home = Path(os.path.commonpath([path.parent for path in unsent]))
        kept = cache_root() / "unsent" / secrets.token_hex(4)
        for path in unsent:
            (target := kept / path.relative_to(home)).parent.mkdir(parents=True, exist_ok=True)
            path.rename(target)
        raise type(error)(
            f"{error} The files that did not reach {address_of(home)} are in {kept}."
        ) from error


def require_writable(folder: Path) -> None:
    """Raises now what the first upload or deletion in a folder would raise."""
    with scratch(folder) as probe:
        probe.touch()
        store.upload(probe, address_of(probe))
        store.delete(address_of(probe))


def is_changed_in_store(path: Path) -> bool:
    """Whether someone else has written this file since it was last listed or uploaded."""
    note, entry = note_of(path), store.entry_at(address_of(path))
    if entry is None or note is None:
        return entry is not None
    return note.version not in ("", entry.version)


@contextmanager
def _own_mirror() -> Iterator[Path]:
    sweep(mirrors_folder())
    with writing(mirrors_folder()):
        mirrors_folder().mkdir(parents=True, exist_ok=True)
    try:
        with scratch(mirrors_folder()) as root:
            yield root
    except TorchslimError as error:
        error.args = (with_addresses(str(error)),)
        raise


def _stage(address: str, root: Path, is_folder: bool) -> str:
    """Shows in the mirror what a writer to `address` looks at. Returns the path to give it."""
    path, slash = place_of(address, root), "/" if str(address).endswith("/") else ""
    if mirror_of(path):
        mirror.refresh(path)
        if (is_folder or slash or not mirror_of(path.parent)) and not path.exists():
            path.mkdir(parents=True)
        look_around(path)
        folder = path if path.is_dir() else path.parent
        fetch(folder / name for name in _READ_BY_WRITERS)
        for file in filter(Path.is_file, folder.glob("*")):
            if _receipt(file).exists():
                reports.note_written(file)
    return f"{path}{slash}"


def _spare(root: Path, inputs: Sequence[Any]) -> None:
    """Refuses to replace an input. It lies in the shared mirror, so the writer could not tell."""
    flat = [each for given in inputs for each in (given if isinstance(given, list) else [given])]
    places = [place_of(each) for each in flat if is_address(each)]
    for path in filter(note_of, _changed(root)):
        if not reports.is_report(path) or not _receipt(path).exists():
            spare_inputs(place_of(address_of(path)), *places)


def _files_in(folder: Path) -> Iterator[Path]:
    """Leaves out what is hidden: notes, locks and work in progress."""
    for parent, children, names in os.walk(folder):
        children[:] = [name for name in children if not name.startswith((NOTES, ".torchslim"))]
        yield from (Path(parent, name) for name in names if not name.startswith(".torchslim"))


def _changed(folder: Path) -> list[Path]:
    def is_changed(path: Path) -> bool:
        note, status = note_of(path), path.stat()
        is_same = note and status.st_mtime_ns == note.mtime_ns and status.st_size in (0, note.size)
        return not is_same

    return sorted(filter(is_changed, _files_in(folder)))


def _removed(folder: Path) -> list[Path]:
    root = mirror_of(folder) or folder
    notes = _files_in(root / NOTES / folder.relative_to(root))
    paths = (root / note.relative_to(root / NOTES) for note in notes)
    return [path for path in paths if mirror_of(path) and not path.exists()]


def _turn(path: Path) -> int:
    if path.name == state_file.NAME:
        return 3
    if path.suffix == ".meta" or path.name in SAVED_MODELS:
        return 2
    return 1 if path.suffix == ".index" else 0


def _upload(path: Path) -> int:
    status = path.stat()
    # If the answer is lost, the file may have arrived all the same, so its version is unknown.
    mirror.write_note(path, Note(status.st_size, "", -1))
    entry = store.upload(path, address_of(path))
    mirror.write_note(path, Note(status.st_size, entry.version, status.st_mtime_ns))
    if reports.is_report(path):
        _receipt(path).touch()
    return status.st_size


def _receipt(path: Path) -> Path:
    """Says that this version of a remote file is a report of ours, which we may replace."""
    return reports.receipt_of(address_of(path), cast(Note, note_of(path)).version)


def _protect_bundle(index: Path) -> Path | None:
    """Keeps a checkpoint whole while it is replaced, as `write_bundle` does on a disk.

    The new data first goes up under a shard count that is free, with an index for that count.
    Returns that data file, which is to be deleted once the usual one has arrived.
    """
    prefix = prefix_of(index)
    data = data_path(prefix, 0, 1)
    if not (note_of(index) and note_of(data) and data in _changed(index.parent)):
        return None
    count = next(n for n in itertools.count(2) if not note_of(data_path(prefix, 0, n)))
    detour = data_path(prefix, 0, count)
    mirror.write_note(detour, Note(0, "", -1))  # So that it is deleted even after a failure.
    store.upload(data, address_of(detour))
    with scratch(index.parent) as partial:
        partial.write_bytes(index_with_shard_count(index, count))
        store.upload(partial, address_of(index))
    return detour


def _as_addresses(result: Any) -> Any:
    if isinstance(result, Path):
        return address_of(result) if mirror_of(result) else result
    if dataclasses.is_dataclass(result) and not isinstance(result, type):
        paths = {name: value for name, value in vars(result).items() if isinstance(value, Path)}
        return dataclasses.replace(result, **{k: _as_addresses(v) for k, v in paths.items()})
    return result
