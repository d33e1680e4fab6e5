"""Unpacks tar archives into the cache."""

import logging
import shutil
import tarfile
import zlib
from gzip import BadGzipFile
from pathlib import Path, PureWindowsPath
from typing import Any

from torchslim import limits
from torchslim.errors import TorchslimError, listing
from torchslim.io.cache import cache_path, require_plausible, require_space, stamp
from torchslim.io.files import not_a, opened, staged

log = logging.getLogger(__name__)

SUFFIXES = (".tar.gz", ".tgz", ".tar")
_DAMAGE = tarfile.TarError, EOFError, ValueError, IndexError, zlib.error, BadGzipFile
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
        # Left to itself, tarfile also tries LZMA, whose header sizes an allocation.
        mode: Any = "r:gz" if file.read(2) == b"\x1f\x8b" else "r:"
        file.seek(0)
        try:
            with staged(folder) as partial:
                partial.mkdir()
                try:
                    with tarfile.open(None, mode, file, tarinfo=_Member) as tar:
                        _extract(tar, partial, archive, failure)
                except _DAMAGE as error:
                    raise failure(not_a("a tar archive", archive)) from error
        except TorchslimError:
            if not folder.is_dir():  # Else another process has just unpacked it.
                raise
    return folder


def _extract(
    tar: tarfile.TarFile, folder: Path, archive: Path, failure: type[TorchslimError]
) -> None:
    def inside(name: str) -> Path:
        path = PureWindowsPath(name)  # Splits on both separators and knows drives.
        if path.anchor or ".." in path.parts:
            raise failure(f"{archive} is refused: {name!r} points outside its folder.")
        return folder.joinpath(*path.parts)

    packed, total, left_out = archive.stat().st_size, 0, []
    for count, member in enumerate(tar, 1):
        original = inside(member.linkname) if member.islnk() else None
        size = original.stat().st_size if original and original.is_file() else member.size
        require_plausible(total := total + tarfile.BLOCKSIZE + size, archive, failure, packed)
        if count > limits.ARCHIVE_MEMBERS:
            raise failure(
                f"{archive} has over {limits.ARCHIVE_MEMBERS:,} files. Unpack it yourself."
            )
        if not (member.isfile() or (original and original.is_file())):
            if not member.isdir():
                left_out.append(member.name)
            continue
        target = inside(member.name)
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
