"""Released weights, Google's and the Hub's: where they are, and what they were trained with."""

import re
from pathlib import Path

from torchslim.errors import CheckpointError, UsageError
from torchslim.io.archive import unpacked
from torchslim.io.download import download
from torchslim.io.files import PathLike
from torchslim.io.v2 import index_path
from torchslim.nets.registry import canonical_name

_HOST = "https://storage.googleapis.com/"
_MODELS = "download.tensorflow.org/models/"

# Google publishes no checksums for these. The archives and the checkpoints carry their own.
ARCHIVES = {
    **{f"inception_v{n}": f"{_MODELS}inception_v{n}_2016_08_28.tar.gz" for n in (1, 2, 3)},
    "inception_v4": f"{_MODELS}inception_v4_2016_09_09.tar.gz",
    "inception_resnet_v2": f"{_MODELS}inception_resnet_v2_2016_08_30.tar.gz",
    **{f"resnet_v1_{n}": f"{_MODELS}resnet_v1_{n}_2016_08_28.tar.gz" for n in (50, 101, 152)},
    **{f"resnet_v2_{n}": f"{_MODELS}resnet_v2_{n}_2017_04_14.tar.gz" for n in (50, 101, 152)},
    **{f"vgg_{n}": f"{_MODELS}vgg_{n}_2016_08_28.tar.gz" for n in (16, 19)},
    "mobilenet_v1": f"{_MODELS}mobilenet_v1_2018_02_22/mobilenet_v1_1.0_224.tgz",
    "mobilenet_v1_050": f"{_MODELS}mobilenet_v1_2018_02_22/mobilenet_v1_0.5_160.tgz",
    "mobilenet_v1_025": f"{_MODELS}mobilenet_v1_2018_02_22/mobilenet_v1_0.25_128.tgz",
    "mobilenet_v2": "mobilenet_v2/checkpoints/mobilenet_v2_1.0_224.tgz",
    "mobilenet_v2_140": "mobilenet_v2/checkpoints/mobilenet_v2_1.4_224.tgz",
    "mobilenet_v2_035": "mobilenet_v2/checkpoints/mobilenet_v2_0.35_224.tgz",
    "mobilenet_v3_large": "mobilenet_v3/checkpoints/v3-large_224_1.0_float.tgz",
    "mobilenet_v3_small": "mobilenet_v3/checkpoints/v3-small_224_1.0_float.tgz",
}


def net_named(given: PathLike) -> str | None:
    """The net that `given` names, unless there is a file or a folder of that name."""
    if not isinstance(given, str) or Path(given).exists() or index_path(Path(given)).exists():
        return None
    try:
        return canonical_name(given)
    except UsageError:
        return None


def fetch_release(net: str) -> Path:
    if net not in ARCHIVES:
        raise CheckpointError(f"There is no release of {net} to fetch. See `torchslim models`.")
    archive = download(_HOST + ARCHIVES[net], None, CheckpointError)
    try:
        unpacked(archive, CheckpointError)
    except CheckpointError:
        archive.unlink(missing_ok=True)  # So that the next try downloads it again.
        raise
    return archive


def fetch_from_hub(repository: str) -> Path:
    import huggingface_hub

    try:
        return Path(huggingface_hub.hf_hub_download(repository, "model.safetensors"))
    except Exception as error:  # Its HTTP client's errors share no base with its own.
        reason = (str(error).strip() or type(error).__name__).splitlines()[0]
        raise CheckpointError(
            f"Cannot fetch model.safetensors of {repository} from the Hugging Face Hub: {reason} "
            "Check the name and the connection."
        ) from error


def is_from_a_run(path: Path) -> bool:
    """Whether a checkpoint is named as slim's trainer names them. That used its own defaults."""
    return bool(re.fullmatch(r"model\.ckpt-\d+", path.name))


def trained_with(net: str, num_classes: int | None, path: Path) -> tuple[str | None, int | None]:
    """The preprocessing and the image size of a release, where they are not slim's defaults."""
    if size := re.search(r"mobilenet_v\d_[\d.]+_(\d+)", path.name):
        return None, int(size[1])
    if net.startswith("resnet_v2") and num_classes == 1001 and not is_from_a_run(path):
        return "inception", 299
    return None, None
