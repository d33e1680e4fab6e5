"""Unpacks tar and zip archives into the cache."""

import logging
import shutil
import tarfile
import zlib
from gzip import BadGzipFile
from pathlib import Path, PureWindowsPath
from typing import Any, BinaryIO
from zipfile import ZIP_DEFLATED, ZIP_STORED, BadZipFile, ZipFile

from torchslim import limits
from torchslim.errors import TorchslimError, listing
from torchslim.io.cache import cache_path, require_plausible, require_space, stamp
from torchslim.io.files import not_a, opened, staged

log = logging.getLogger(__name__)

SUFFIXES = ".tar.gz", ".tgz", ".tar", ".zip"
_DAMAGE = tarfile.TarError, EOFError, ValueError, IndexError, zlib.error, BadGzipFile, BadZipFile
_LONGEST_HEADER = 1 << 20


class _Member(tarfile.TarInfo):
    @classmethod
    def fromtarfile(cls, tar: tarfile.TarFile) -> Any:
        """Reads a header, and refuses a bad one, which tarfile would take for the archive's end."""
        try:
            return super().fromtarfile(tar)
        except tarfile.EOFHeaderError:  # type: ignore[attr-defined]
            raise
        except tarfile.HeaderError as error:
            raise tarfile.ReadError(str(error)) from error

    def _proc_member(self, tar: tarfile.TarFile) -> tarfile.TarInfo:
        """tarfile's hook for subclasses. It would read a header of any stated length at once."""
        if self.size < 0 or (self.size > _LONGEST_HEADER and not self.isfile()):
            raise tarfile.ReadError("a header has an impossible length")
        return super()._proc_member(tar)  # type: ignore[misc]


def unpacked(archive: Path, failure: type[TorchslimError]) -> Path:
    """The folder that holds the archive's files. Symbolic links and devices are left out."""
    with opened(archive, failure) as file:
        folder = cache_path("archives", archive.resolve(), stamp(archive))
        if folder.is_dir():
            return folder
        log.info("Unpacking %s into %s", archive, folder)
        is_zip = archive.suffix.lower() == ".zip"
        try:
            with staged(folder) as partial:
                partial.mkdir()
                try:
                    (_unzip if is_zip else _untar)(file, partial, archive, failure)
                except (*_DAMAGE, NotImplementedError) as error:
                    kind = "a zip archive" if is_zip else "a tar archive"
                    raise failure(not_a(kind, archive)) from error
        except TorchslimError:
            if not folder.is_dir():  # Else another process has just unpacked it.
                raise
    return folder


def _inside(folder: Path, name: str, archive: Path, failure: type[TorchslimError]) -> Path:
    path = PureWindowsPath(name)  # Splits on both separators and knows drives.
    if path.anchor or ".." in path.parts:
        raise failure(f"{archive} is refused: {name!r} points outside its folder.")
    return folder.joinpath(*path.parts)


def _require_few(count: int, archive: Path, failure: type[TorchslimError]) -> None:
    if count > limits.ARCHIVE_MEMBERS:
        raise failure(f"{archive} has over {limits.ARCHIVE_MEMBERS:,} files. Unpack it yourself.")


def _unzip(file: BinaryIO, folder: Path, archive: Path, failure: type[TorchslimError]) -> None:
    with ZipFile(file) as packed:
        members = [member for member in packed.infolist() if not member.is_dir()]
        _require_few(len(members), archive, failure)
        total = sum(member.file_size for member in members)  # No member yields more than it states.
        require_plausible(total, archive, failure, archive.stat().st_size)
        require_space(folder, total, archive)
        for member in members:
            # Other methods can fill the memory with one block, whatever size they state.
            if member.flag_bits & 1 or member.compress_type not in (ZIP_STORED, ZIP_DEFLATED):
                raise failure(
                    f"{archive} is encrypted, or unusually compressed. Unpack it yourself."
                )
            target = _inside(folder, member.filename, archive, failure)
            target.parent.mkdir(parents=True, exist_ok=True)
            with packed.open(member) as source, target.open("wb") as copy:
                shutil.copyfileobj(source, copy, 1 << 20)


def _untar(file: BinaryIO, folder: Path, archive: Path, failure: type[TorchslimError]) -> None:
    # Left to itself, tarfile also tries LZMA, whose header sizes an allocation.
    mode: Any = "r:gz" if file.read(2) == b"\x1f\x8b" else "r:"
    file.seek(0)
    with tarfile.open(None, mode, file, tarinfo=_Member) as tar:
        _extract(tar, folder, archive, failure)


def _extract(
    tar: tarfile.TarFile, folder: Path, archive: Path, failure: type[TorchslimError]
) -> None:
    packed, total, left_out = archive.stat().st_size, 0, []
    for count, member in enumerate(tar, 1):
        original = _inside(folder, member.linkname, archive, failure) if member.islnk() else None
        size = original.stat().st_size if original and original.is_file() else member.size
        require_plausible(total := total + tarfile.BLOCKSIZE + size, archive, failure, packed)
        _require_few(count, archive, failure)
        if not (member.isfile() or (original and original.is_file())):
            if not member.isdir():
                left_out.append(member.name)
            continue
        target = _inside(folder, member.name, archive, failure)
        require_space(folder, size, archive)
        target.parent.mkdir(parents=True, exist_ok=True)
        if original is None:
            with target.open("wb") as file:
                shutil.copyfileobj(tar.extractfile(member), file, 1 << 20)  # type: ignore[arg-type]
        elif original != target:
            shutil.copyfile(original, target)
    while rest := tar.fileobj.read(1 << 20):  # gzip checks its CRC only at the very end.
        require_plausible(tar.fileobj.tell(), archive, failure, packed)
        if rest.strip(b"\0"):
            raise tarfile.ReadError("there is more after its end")
    if left_out:
        log.warning("Leaving out links and devices in %s: %s", archive, listing(left_out))
