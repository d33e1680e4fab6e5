"""Where an export goes: the model's file, and `labels.txt` beside it."""

import logging
import shutil
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from torchslim.data.class_names import names_by_id
from torchslim.errors import DataError, UsageError, listing
from torchslim.io import metadata_file
from torchslim.io.files import atomic_write, local_path, move_into_place, sync, visible
from torchslim.io.locate import prefix_of, spare_inputs
from torchslim.io.v2 import index_path
from torchslim.settings.export import SUFFIXES, ExportSettings

log = logging.getLogger(__name__)

_SAVED_MODEL, _LABELS = "saved_model.pb", "labels.txt"
VARIABLES = Path("variables", "variables")  # A SavedModel's checkpoint, from its folder.


@dataclass(frozen=True)
class Destination:
    format: str
    path: Path  # What the user loads: a file, or a SavedModel's folder.

    @classmethod
    def of(cls, settings: ExportSettings) -> "Destination":
        if not settings.output:
            raise UsageError("Name the file to write with --output, such as --output=model.tflite.")
        path = local_path(settings.output)
        by_suffix = {suffix: name for name, suffix in SUFFIXES.items() if suffix}
        implied = "saved_model" if path.name == _SAVED_MODEL else by_suffix.get(path.suffix.lower())
        format = settings.format or implied
        if format is None:
            raise UsageError(f"Which format is {path}? Pass --format: {listing(SUFFIXES)}.")
        if implied not in (None, format):
            raise UsageError(f"{path} is named like {implied}, not {format}. Change one of them.")
        if format == "saved_model":
            return cls(format, path.parent if path.name == _SAVED_MODEL else path)
        if path.is_dir() or settings.output.endswith(("/", "\\")):
            path /= f"model{SUFFIXES[format]}"
        return cls(format, path)

    @property
    def file(self) -> Path:
        return self.path / _SAVED_MODEL if self.format == "saved_model" else self.path

    @property
    def labels(self) -> Path:
        return self.file.with_name(_LABELS)

    @property
    def nearest_folder(self) -> Path:
        """That exists. A scratch folder there is on the output's own file system."""
        return next(folder for folder in self.file.parents if folder.exists())

    def require_free(self, names: Sequence[str], s: ExportSettings) -> None:
        spare_inputs(self.file, s.ckpt, s.data, s.labels)
        if self.format == "saved_model":
            variables = self.path / VARIABLES
            spare_inputs(index_path(variables), s.ckpt)
            if index_path(variables).exists() and not metadata_file.exists(variables):
                raise UsageError(
                    f"{self.path} is another program's SavedModel. Choose another folder."
                )
        if self.format == "meta":
            spare_inputs(index := index_path(prefix_of(self.file)), s.ckpt)
            if self.file.suffix != ".meta":
                raise UsageError(f"End {self.file} in .meta, as in model.ckpt.meta.")
            if index.exists() and not s.overwrite:
                raise UsageError(f"{index} exists. Pass --overwrite to replace it.")
        if self.file.exists() and not s.overwrite:
            raise UsageError(f"{self.path} exists. Pass --overwrite to replace it.")
        if self.labels.exists() and not self._lists(names):
            self._require_labels_free(names, s)

    def _require_labels_free(self, names: Sequence[str], s: ExportSettings) -> None:
        if not names:
            log.warning("%s is not this model's: it has no classes", self.labels)
            return
        spare_inputs(self.labels, s.labels)
        beside = {*visible(self.file.parent)} - {self.labels, self.path / VARIABLES.parent}
        if self.format == "meta":
            beside = {
                self.file if prefix_of(each) == prefix_of(self.file) else each for each in beside
            }
        if beside != {self.file}:  # It may be a dataset's, or another model's.
            raise UsageError(
                f"{self.labels} names other classes. Export to another folder, or remove it."
            )

    def take(self, file: Path, names: Sequence[str]) -> None:
        """Moves `file` in from its scratch folder. Labels never lie beside another's model."""
        sync(file)
        staged_labels = file.with_name(_LABELS)
        if names and not self._lists(names):
            with atomic_write(staged_labels) as written:
                written.writelines(f"{name}\n".encode(errors="replace") for name in names)
        if not self.file.parent.exists():
            self.file.parent.parent.mkdir(parents=True, exist_ok=True)
            move_into_place(file.parent, self.file.parent)
            return
        if staged_labels.exists():
            self.labels.unlink(missing_ok=True)
        if self.format == "saved_model":
            self.file.unlink(missing_ok=True)  # The old graph must never meet the new variables.
            variables = self.path / VARIABLES.parent
            if variables.exists():
                shutil.rmtree(variables)
            move_into_place(file.parent / VARIABLES.parent, variables)
        if self.format == "meta":
            self.file.unlink(missing_ok=True)
            for member in sorted({*file.parent.iterdir()} - {file, staged_labels}):
                move_into_place(member, self.file.with_name(member.name))
        move_into_place(file, self.file)
        if staged_labels.exists():
            move_into_place(staged_labels, self.labels)

    def _lists(self, names: Sequence[str]) -> bool:
        try:
            lines = self.labels.read_bytes().decode(errors="replace").splitlines()
            return list(names) in (lines, names_by_id(self.labels))
        except (DataError, OSError):
            return False
