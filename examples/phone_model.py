"""From class folders of photos to an int8 TFLite model: python phone_model.py CHECKPOINT PHOTOS

The checkpoint can be a net's name, such as mobilenet_v2.
"""

import sys

import torchslim

checkpoint, photos = sys.argv[1:]
torchslim.data.build_dataset(photos, "phone/records", overwrite=True)  # Holds out a tenth.
run = torchslim.fit(checkpoint, "phone/records", train_dir="phone/run")
exported = torchslim.export_model(
    run.checkpoint, "phone/model.tflite", precision="int8", data="phone/records", overwrite=True
)
print(exported.path, exported.labels, exported.accuracy)
