"""Downloads into the cache. A file is there whole and checked, or not at all."""

import hashlib
import http.client
import logging
import os
import urllib.request
from collections.abc import Iterator
from pathlib import Path

from tqdm import tqdm

from torchslim.errors import TorchslimError
from torchslim.io.cache import cache_path
from torchslim.io.files import atomic_write

log = logging.getLogger(__name__)


def download(url: str, checksum: str | None, failure: type[TorchslimError]) -> Path:
    """Fetches a file into the cache, unless it is there, and returns its path.

    `checksum` is `algorithm:hex`. TORCHSLIM_MIRROR names another place with the same files.
    """
    base, _, name = url.rpartition("/")
    target = cache_path("downloads", base) / name
    if target.exists():
        return target
    if mirror := os.environ.get("TORCHSLIM_MIRROR"):
        url = f"{mirror.rstrip('/')}/{name}"
    log.info("Downloading %s into %s", url, target.parent)
    algorithm, _, expected = (checksum or "sha256:").partition(":")
    digest = hashlib.new(algorithm, usedforsecurity=False)
    with atomic_write(target) as file:
        for chunk in _chunks(url, failure):
            digest.update(chunk)
            file.write(chunk)
        if expected and digest.hexdigest() != expected:
            raise failure(f"{url} arrived with the wrong checksum. Try again.")
    return target


def _chunks(url: str, failure: type[TorchslimError]) -> Iterator[bytes]:
    try:
        with urllib.request.urlopen(url, timeout=60) as response:
            if url.startswith("https:") and not response.url.startswith("https:"):
                raise OSError("it redirects to an unencrypted address")
            size = response.length
            with tqdm(total=size, unit="B", unit_scale=True, leave=False, disable=None) as bar:
                while chunk := response.read(1 << 20):
                    bar.update(len(chunk))
                    yield chunk
            if response.length:
                raise OSError("the connection closed early")
    except (OSError, ValueError, http.client.HTTPException) as error:
        raise failure(
            f"Cannot download {url}: {getattr(error, 'reason', error)}. Try again, or fetch it "
            "yourself and pass its path."
        ) from error
