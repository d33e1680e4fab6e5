"""Opens a TensorFlow checkpoint of either version."""

from torchslim.io.checkpoint import Checkpoint
from torchslim.io.files import PathLike
from torchslim.io.locate import locate, v1_shards
from torchslim.io.v1 import V1Checkpoint
from torchslim.io.v2 import V2Checkpoint, index_path


def read_checkpoint(path: PathLike) -> Checkpoint:
    """A lazy mapping from variable name to array, in TensorFlow's layout.

    `path` is a prefix, any of the checkpoint's files, its folder, or a tar archive of it.
    """
    prefix = locate(path)
    if index_path(prefix).exists():
        return V2Checkpoint(prefix)
    return V1Checkpoint(prefix, v1_shards(prefix))
