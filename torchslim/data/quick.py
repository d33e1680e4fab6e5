"""The fast form of the inception and vgg training pipelines.

A loader chooses the crop before decoding, decodes at the smallest scale that covers it, and hands
on uint8. Colour and normalisation follow a batch at a time, on the training device.
"""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from torchslim.data import crops, images, resize
from torchslim.data.dataset import Sample
from torchslim.data.preprocessing import COLOUR_STEPS, VGG_MEANS, Preprocessing, flips


class Crop(NamedTuple):
    """One image, or collated, a batch."""

    pixels: Tensor  # uint8, channel first.
    recipe: Tensor  # Inception's brightness and saturation. Empty for vgg.


def covers(preprocessing: object) -> bool:
    if not (isinstance(preprocessing, Preprocessing) and preprocessing.training):
        return False
    simple = preprocessing.name == "vgg" or (
        preprocessing.name == "inception" and preprocessing.fast_mode
    )
    return simple and preprocessing.channels == 3


def crop(preprocessing: Preprocessing, sample: Sample, rng: np.random.Generator) -> Crop:
    stored, size = sample.image, preprocessing.size
    jpeg_size = images.jpeg_size(stored) if isinstance(stored, bytes) else None
    pixels = sample.pixels if jpeg_size is None else None
    height, width = jpeg_size or pixels.shape[:2]  # type: ignore[union-attr]
    if preprocessing.name == "vgg":
        side = round(size * min(height, width) / preprocessing.shorter_side(rng))
        rows, columns = crops.square(height, width, max(side, 1), rng)
    else:
        boxes = sample.boxes if preprocessing.use_boxes else None
        rows, columns = crops.distorted_box(height, width, rng, boxes)
    if pixels is None:
        spare = min(rows.stop - rows.start, columns.stop - columns.start) // size
        shrink = next(factor for factor in (8, 4, 2, 1) if factor <= max(spare, 1))
        pixels = images.decode(bytes(stored), shrink)
        if pixels.shape[:2] != (height, width):
            rows, columns = (slice(s.start // shrink, s.stop // shrink) for s in (rows, columns))
    planes = resize.resize(
        pixels[rows, columns].transpose(2, 0, 1), (size, size), mirror=flips(rng)
    )
    part = torch.from_numpy(np.rint(planes, out=planes).astype(np.uint8)).expand(3, -1, -1)
    steps = "BS" if preprocessing.name == "inception" else ""
    return Crop(part, torch.tensor([rng.uniform(*COLOUR_STEPS[step][1:]) for step in steps]))


def finish(batch: Crop, layout: torch.memory_format) -> Tensor:
    """Brightness, then saturation, as one scale and one shift for each pixel."""
    pixels, recipe = batch
    result = torch.empty_like(pixels, dtype=torch.float32, memory_format=layout)
    if not recipe.numel():
        for channel, mean in enumerate(VGG_MEANS.flat):
            torch.sub(pixels[:, channel], float(mean), out=result[:, channel])
        return result
    size = 4 if pixels.device.type == "cpu" else len(pixels)  # What the cache holds.
    for x, amounts, out in zip(
        *(each.split(size) for each in (pixels, recipe, result)), strict=True
    ):
        brightness, saturation = amounts.T[..., None, None, None]
        red, green, blue = x.split(1, 1)
        top = torch.maximum(torch.maximum(red, green), blue)
        chroma = (top - torch.minimum(torch.minimum(red, green), blue)).float().clamp_(min=1e-6)
        top = top.float()
        value = top + brightness * 255
        scale = torch.minimum((value / chroma).clamp_(min=0), saturation)
        shift = value.addcmul_(top, scale, value=-1).mul_(2 / 255).sub_(1)
        out.copy_(x.float().mul_(scale.mul_(2 / 255)).add_(shift).clamp_(-1, 1))
    return result
