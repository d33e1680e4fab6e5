"""The inception and vgg pipelines as the loader runs them, writing straight into a batch.

On a CPU, each loader thread renders its own images. For a GPU the threads only pack the pixels
that each crop reads, and the device crops, resizes, flips and colours the whole batch.
"""

import functools
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from torchslim.data.transforms import resize
from torchslim.data.transforms.crops import Crop
from torchslim.data.transforms.preprocessing import COLOUR_STEPS, VGG_MEANS, Preprocessing, Rng
from torchslim.fast import cpu

# Past this many source pixels for each of the net's, resizing costs less than sending them.
_MOST_PACKED = 6


class View(NamedTuple):
    """One image, with all that has been drawn for it."""

    pixels: np.ndarray  # [height, width, 3]
    crop: Crop
    jitter: tuple[float, ...]  # Inception's brightness and saturation in training; else empty.


class Packed(NamedTuple):
    """Some views of a batch, ready to be sent to a device."""

    pixels: Tensor  # uint8 [count, 3]: each view's part of its image, end to end.
    table: np.ndarray  # A row for each view; see `crop_and_resize`.
    jitter: list[tuple[float, ...]]
    rendered: dict[int, Tensor]  # By row, the views that the host has done itself.


def supports(preprocessing: Preprocessing) -> bool:
    """Whether this file has a form of the pipeline."""
    plain_colour = preprocessing.fast_mode or not preprocessing.training
    known = preprocessing.name == "vgg" or (preprocessing.name == "inception" and plain_colour)
    return known and preprocessing.channels == 3


def draw_view(how: Preprocessing, pixels: np.ndarray, boxes: np.ndarray, rng: Rng) -> View:
    """Draws the numbers that `how` would draw for a grey or colour image, in the same order."""
    height, width, channels = pixels.shape
    crop = how.choose_crop(height, width, rng, boxes)
    if channels == 1:
        pixels = np.broadcast_to(pixels, (height, width, 3))
    if rng is not None and how.name == "inception" and how.distort_color:
        return View(pixels, crop, tuple(rng.uniform(*COLOUR_STEPS[step][1:]) for step in "BS"))
    return View(pixels, crop, ())


def render(view: View, pipeline: str, out: Tensor, by_kernel: bool = False) -> Tensor:
    """Writes a view into `out`, which is [height, width, 3], on the host.

    `by_kernel` uses the CPU's kernel, which rounds a little differently, unless colours change.
    """
    region, size, keep, mirror = view.crop
    scale, offsets = _normalisation(pipeline, out.shape[1], out.device)
    if by_kernel and not view.jitter and cpu.is_available():
        from torchslim.fast.cpu.resampling import can_resample, resample

        if can_resample(pixels := view.pixels[region], out):
            down, across = (
                (each.sources, each.weights)
                for each in resize.taps_of(pixels, size, resize.bilinear, keep, mirror)
            )
            resample(pixels, down, across, scale, offsets, out)
            return out
    columns = resize.resize_to_columns(view.pixels[region], size, resize.bilinear, keep, mirror)
    if view.pixels.dtype != np.uint8:
        columns *= 255
    if view.jitter:
        _adjust_colour(columns, *view.jitter)
    rows = resize.transposed(columns.view(-1, columns.shape[2]))
    torch.add(offsets, rows, alpha=scale, out=out.view_as(rows))
    return out


def pack(views: Iterable[View], pipeline: str, size: tuple[int, int], pinned: bool) -> Packed:
    """Lays the pixels that the views read end to end. Large and float images are rendered."""
    parts, table, jitter, rendered, first = [], [], [], {}, 0
    for number, view in enumerate(views):
        pixels, row = _window(view)
        if pixels.dtype != np.uint8 or pixels.size > 3 * _MOST_PACKED * size[0] * size[1]:
            rendered[number] = render(view, pipeline, torch.empty(*size, 3, pin_memory=pinned))
            pixels, row = np.zeros((1, 1, 3), np.uint8), [0, 1, 1, 1, 1, 1, 0, 0, 0]
        parts.append((first, pixels))
        table.append([first + row[0], *row[1:]])
        jitter.append(view.jitter)
        first += pixels.size // 3
    joined = torch.empty(first, 3, dtype=torch.uint8, pin_memory=pinned)
    flat = joined.numpy()
    for first, pixels in parts:
        flat[first : first + pixels.size // 3].reshape(pixels.shape)[...] = pixels
    return Packed(joined, np.array(table), jitter, rendered)


def render_on_device(
    parts: Sequence[Packed], pipeline: str, size: tuple[int, int], device: torch.device
) -> Tensor:
    """Makes a batch, [N, height, width, 3], out of packed parts. It never waits for the device."""

    def send(tensor: Tensor) -> Tensor:
        return (tensor.pin_memory() if device.type == "cuda" else tensor).to(
            device, non_blocking=True
        )

    counts = [len(part.table) for part in parts]
    table = np.concatenate([part.table for part in parts])
    table[:, 0] += np.repeat(np.cumsum([0, *(len(part.pixels) for part in parts[:-1])]), counts)
    pixels = torch.cat([send(part.pixels) for part in parts])
    images = crop_and_resize(pixels, send(torch.from_numpy(table)), size)
    jitter = torch.tensor([each for part in parts for each in part.jitter], dtype=torch.float32)
    if jitter.numel():
        _adjust_colour(images.permute(0, 3, 1, 2), *send(jitter).T[..., None, None, None])
    scale, offsets = _normalisation(pipeline, size[1], device)
    torch.add(offsets.view(-1, 3), images, alpha=scale, out=images)
    for rows, part in zip(images.split(counts), parts, strict=True):
        for number, image in part.rendered.items():
            rows[number].copy_(image, non_blocking=True)
    return images


def crop_and_resize(pixels: Tensor, table: Tensor, size: tuple[int, int]) -> Tensor:
    """TensorFlow 1's bilinear resize of many images at once, to float [N, height, width, 3].

    A row of `table` holds the place in `pixels` of the region's corner and the length of a line
    there, the region's height and width before and after resizing, the top and left of the window
    to keep, and whether to mirror it.
    """
    corner, line, height, width, new_height, new_width, top, left, mirror = table.T[..., None]
    down, steps = (torch.arange(side, device=pixels.device) for side in size)

    def taps(places: Tensor, length: Tensor, new_length: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        source = places * (length.float() / new_length)
        low = source.long()
        return torch.minimum(low, length - 1), torch.minimum(low + 1, length - 1), source - low

    upper, lower, downward = taps(top + down, height, new_height)
    near, far, across = taps(
        left + torch.where(mirror > 0, size[1] - 1 - steps, steps), width, new_width
    )

    def along(rows: Tensor) -> Tensor:
        starts = (corner + rows * line)[:, :, None]
        first, second = (pixels[starts + columns[:, None]].float() for columns in (near, far))
        return first.lerp_(second, across[:, None, :, None])

    return along(upper).lerp_(along(lower), downward[:, :, None, None])


def _window(view: View) -> tuple[np.ndarray, list[int]]:
    """The pixels that a view reads, and its row of the table if they were packed first."""
    region, resized, keep, mirror = view.crop
    pixels = view.pixels[region]
    rows, columns = (  # With a margin for rounding.
        slice(max(kept.start * old // new - 1, 0), kept.stop * old // new + 3)
        for kept, old, new in zip(keep, pixels.shape, resized, strict=False)
    )
    window = pixels[rows, columns]
    line = window.shape[1]
    corner = -(rows.start * line + columns.start)
    return window, [corner, line, *pixels.shape[:2], *resized, keep[0].start, keep[1].start, mirror]


def _adjust_colour(x: Tensor, brightness: Any, saturation: Any) -> None:
    """Applies brightness, saturation and clipping in place, to 0..255 with colours on axis 1.

    The amounts are numbers, or tensors with one for each image.
    Scaling HSV's saturation moves each colour away from the largest, until the smallest is zero.
    """
    value = x.amax(1, keepdim=True)
    x -= value
    least = x.amin(1, keepdim=True).clamp_(max=-1e-6)  # Minus the chroma.
    value += brightness * 255
    minus_scale = torch.div(value, least, out=least).clamp_(-saturation, saturation * 0)
    torch.addcmul(value, x, minus_scale, value=-1, out=x).clamp_(0, 255)


@functools.cache
def _normalisation(pipeline: str, width: int, device: torch.device) -> tuple[float, Tensor]:
    """The factor that takes 0..255 to the net's range, and the offsets for a line of pixels."""
    scale, offsets = (1.0, -VGG_MEANS.ravel()) if pipeline == "vgg" else (2 / 255, -np.ones(3))
    return scale, torch.tensor(np.tile(offsets, width), dtype=torch.float32, device=device)
