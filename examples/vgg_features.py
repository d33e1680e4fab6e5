"""VGG's conv5_3 for an image at 300x400: python vgg_features.py CHECKPOINT IMAGE"""

import sys

import numpy as np
import torch
from PIL import Image

import torchslim

checkpoint, image = sys.argv[1:]
model = torchslim.load(checkpoint, final_endpoint="conv5_3")  # Reads no fc weights.

# `model.transform` would crop to 224x224, so subtract VGG's means from the whole image instead.
pixels = np.array(Image.open(image).convert("RGB").resize((400, 300)), np.float32)
batch = torch.from_numpy(pixels - [123.68, 116.78, 103.94]).float().permute(2, 0, 1)[None]
with torch.no_grad():
    print(list(model(batch).shape))
