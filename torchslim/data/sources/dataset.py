"""A dataset of image files, read as they are."""

from collections import Counter
from collections.abc import Sequence

import numpy as np

from torchslim.data.dataset import NO_LABEL, ROW, WHOLE_IMAGE, ImageDataset, Sample
from torchslim.data.sources import Item
from torchslim.data.transforms import images
from torchslim.errors import DataError
from torchslim.settings.data import DataSettings


class FileDataset(ImageDataset):
    """A dataset of image files, whose classes already have their ids."""

    def __init__(self, items: Sequence[Item], split: str, options: DataSettings) -> None:
        self.items, self.split, self.skipped = items, split, []
        has_boxes = items[0].boxes is not None
        if options.crop_boxes and not has_boxes:
            raise DataError("These images have no boxes to crop. Leave out --crop_boxes.")
        self.is_detection = has_boxes and not options.crop_boxes
        self.box_counts = Counter(int(box.label) for item in items for box in item.boxes or ())
        self.layout = "images with boxes" if has_boxes else "labelled images"
        if options.crop_boxes:
            rows = [
                (number, 0, 0, box_number, box.label)
                for number, item in enumerate(items)
                for box_number, box in enumerate(item.boxes or ())
            ]
        else:
            rows = [
                (number, 0, 0, WHOLE_IMAGE, NO_LABEL if item.label is None else item.label)
                for number, item in enumerate(items)
            ]
        self.rows = np.array(rows, ROW)
        if options.skip_bad_records:
            self.drop_bad_items()

    def _read(self, row: np.void) -> Sample:
        item = self.items[row["file"]]
        sample = Sample(images.read_file(item.name) if item.pixels is None else item.pixels)
        if not item.boxes:
            return sample
        height, width, _ = sample.pixels.shape
        boxes = np.array([box.edges for box in item.boxes]) / [width, height, width, height]
        labels = np.array([box.label for box in item.boxes], np.int64)
        return Sample(sample.pixels, boxes.clip(0, 1).astype(np.float32), labels)

    def origin(self, index: int) -> str:
        return self.items[self.rows["file"][index]].name
