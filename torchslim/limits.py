"""The most that a file may ask for. Each is well above real use; docs/formats.md lists them."""

RECORD_BYTES = 1 << 30  # Also of an image file and of a text file.
LINE_LENGTH = 10_000  # In a list or a labels file.
IMAGE_PIXELS = 150_000_000
CLASSES = 1_000_000

TENSORS = 500_000  # Parts of a partitioned variable count too.
TENSOR_BYTES = 64 << 30
TENSOR_RANK = 32
NAME_BYTES = 2048
REPEATED_VALUES = 1 << 22  # That a frozen graph's constant may stand for by repeating its last.

IMAGE_SIDE = 8192  # That a net is built for.
INPUT_CHANNELS = 4096
DEPTH_MULTIPLIER = 8

ARCHIVE_MEMBERS = 20_000_000
_ALWAYS_UNPACKED, _MOST_EXPANSION = 1 << 30, 250


def unpacked_bytes(packed_bytes: int) -> int:
    """The most that a file of this size may unpack to.

    Photos and weights hardly compress, and raw pixels by some tens of times.
    """
    return max(_ALWAYS_UNPACKED, _MOST_EXPANSION * packed_bytes)


GRAPH_NODES = 500_000  # With its functions inlined.
GRAPH_NESTING = 32  # Of functions that call functions.
GRAPH_FILLED_VALUES = 1 << 28  # In a tensor whose size a graph's constants dictate.
