"""The JSON file beside a V2 checkpoint, for what TensorFlow's format has no place for."""

import json
import logging
from pathlib import Path
from typing import Any

from torchslim.errors import CheckpointError
from torchslim.io.crc import masked_crc
from torchslim.io.files import not_a, read_text

log = logging.getLogger(__name__)

FORMAT_VERSION = 1


class NewerFormat(CheckpointError):
    """A file from a later release. Nothing should fall back past it, or write over it."""


def metadata_path(prefix: Path) -> Path:
    return Path(f"{prefix}.torchslim.json")


def incoming_path(prefix: Path) -> Path:
    """Holds the new metadata while the checkpoint that it describes is being put in place."""
    return Path(f"{metadata_path(prefix)}.new")


def exists(prefix: Path) -> bool:
    return metadata_path(prefix).exists() or incoming_path(prefix).exists()


def encode(content: dict[str, Any]) -> str:
    """`content` as versioned JSON with its own checksum. State dict files embed the same text."""
    document = {"format_version": FORMAT_VERSION, **content}
    return json.dumps({**document, "checksum": _checksum(document)}, indent=1) + "\n"


def decode(text: str, path: Path) -> dict[str, Any]:
    try:
        document = json.loads(text)
        version, checksum = int(document["format_version"]), document.pop("checksum", None)
    except (ValueError, KeyError, TypeError, OverflowError, RecursionError) as error:
        raise CheckpointError(_damaged(path)) from error
    if version > FORMAT_VERSION:
        raise NewerFormat(
            f"{path} has format version {version}, and this torchslim reads up to "
            f"{FORMAT_VERSION}. Upgrade torchslim."
        )
    if checksum is not None and checksum != _checksum(document):
        raise CheckpointError(_damaged(path))
    del document["format_version"]
    return document


def read_metadata(prefix: Path, fingerprint: int) -> dict[str, Any] | None:
    paths = [path for path in (incoming_path(prefix), metadata_path(prefix)) if path.exists()]
    for path in paths:
        if not (text := read_text(path, CheckpointError)):
            raise CheckpointError(not_a("a metadata file", path))
        content = decode(text, path)
        if content.pop("fingerprint", None) == fingerprint:
            return content
    if metadata_path(prefix) in paths:
        log.warning("Ignoring %s: it describes other weights than %s", paths[-1], prefix.name)
    return None


def _checksum(document: dict[str, Any]) -> int:
    return masked_crc(json.dumps(document, sort_keys=True).encode())


def _damaged(path: Path) -> str:
    return (
        f"The metadata in {path} is damaged. Copy the file again or, if you edited it, "
        'remove its "checksum" entry.'
    )
