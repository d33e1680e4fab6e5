"""The masked CRC-32C that guards every TensorFlow file."""

from typing import Any

from crc32c import crc32c


def masked_crc(*buffers: Any) -> int:
    crc = 0
    for buffer in buffers:
        crc = crc32c(buffer, crc)
    return ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF
