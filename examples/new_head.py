"""A slim backbone under a head of your own: python new_head.py CHECKPOINT DATASET"""

import sys

from torch import Tensor, nn

import torchslim


class Classifier(nn.Module):
    def __init__(self, checkpoint: str, classes: int) -> None:
        super().__init__()
        self.backbone = torchslim.load(checkpoint, num_classes=0).requires_grad_(False)
        self.transform = self.backbone.transform  # `fit` and `export_model` look for it here.
        self.hidden = nn.Linear(self.backbone.num_features, 128)
        self.logits = nn.Linear(128, classes)

    def forward(self, images: Tensor) -> Tensor:
        features = self.backbone.forward_features(images).mean((2, 3))
        return self.logits(self.hidden(features).relu())


if __name__ == "__main__":
    checkpoint, data = sys.argv[1:]
    model = Classifier(checkpoint, torchslim.data.open_dataset(data).num_classes)
    run = torchslim.fit(model, data, train_dir="runs/new-head", max_number_of_steps=30)
    print(run.checkpoint, run.scores or "")
