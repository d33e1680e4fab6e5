"""Your own loop over TFRecords, saved for TensorFlow: python plain_loop.py CHECKPOINT DATASET"""

import sys
from dataclasses import replace

import torch
import torch.nn.functional as F
from torch.utils.data import DataLoader

import torchslim

checkpoint, data = sys.argv[1:]
device = "cuda" if torch.cuda.is_available() else "cpu"
model = torchslim.load(checkpoint).to(device)
images = torchslim.data.open_dataset(data, "train", replace(model.transform, training=True))
model.reset_classifier(images.num_classes)
model.labels = images.class_names

model.train()
optimizer = torch.optim.Adam(model.parameters(), 1e-4)
for epoch in range(2):
    for batch, labels in DataLoader(images, batch_size=16, shuffle=True):
        loss = F.cross_entropy(model(batch.to(device)), labels.to(device))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    print(f"epoch {epoch}: loss {loss.item():.3f}")

print(torchslim.save(model, "out/model.ckpt"))
