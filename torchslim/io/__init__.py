"""TensorFlow's file formats, from bytes to arrays and records. Knows no net."""

from torchslim.io.checkpoint import Checkpoint
from torchslim.io.reading import read_checkpoint
from torchslim.io.writing import write_checkpoint

__all__ = ["Checkpoint", "read_checkpoint", "write_checkpoint"]
