"""How the Triton kernels see a feature map: as a matrix with a row for each pixel."""

from torch import Tensor


def pixel_rows(x: Tensor) -> Tensor:
    """[N * H * W, C]. It is a view where `x` is channels-last, or a channel slice of such a map."""
    rows = x.permute(0, 2, 3, 1).reshape(-1, x.shape[1])
    return rows if rows.stride(1) == 1 or rows.shape[1] == 1 else rows.contiguous()


def block_width(channels: int) -> int:
    """The channels that one program takes."""
    return 64 if channels % 64 == 0 else 32
