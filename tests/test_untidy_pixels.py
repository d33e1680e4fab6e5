"""The net sees the picture that its owner sees."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from makers import mobilenet, photo, records, run, save_image, scores, smooth
from PIL import Image

import torchslim
from torchslim.data import Preprocessing, open_dataset


def test_a_phone_photo_is_upright():
    exif, upright = Image.Exif(), smooth(0, 48, 64)
    exif[0x0112] = 6
    save_image("phone.jpg", np.rot90(upright), exif=exif, quality=98)
    transform = mobilenet(2).transform
    assert (transform("phone.jpg") - transform(upright)).abs().mean() < 0.03


def test_float_tiffs_do_not_train_on_black():
    for split in "train", "val":
        for name, level in ("dim", 0.6), ("bright", 0.95):
            for n in range(16):
                save_image(
                    f"d/{split}/{name}/{n}.tif",
                    np.random.normal(level, 0.01, (40, 40)).clip(0, 1).astype(np.float32),
                )
    run(
        "train --model_name mobilenet_v1_025 --image_size 32 --data d --batch_size 16 --max_number_of_steps 150 --train_dir run"
    )
    assert scores("run", "d")["accuracy"] > 0.9


@pytest.mark.parametrize(
    ("suffix", "dtype", "top"),
    [("png", np.uint16, 4095), ("tif", np.int32, 255), ("tif", np.float32, 255)],
)
def test_deep_images_keep_their_contrast(suffix, dtype, top):
    for n in range(4):
        save_image(
            f"d/{n % 2}/{n}.{suffix}",
            (np.roll(np.linspace(0, top, 1024), n).reshape(32, 32)).astype(dtype),
        )
    run("dataset d records --validation_fraction 0")
    for source in "d", "records":
        image, _ = open_dataset(source, "train", Preprocessing("inception", 32))[0]
        assert image.max() - image.min() > 1.5


def test_ink_on_a_transparent_ground_is_visible():
    ink = np.zeros((32, 32, 4), np.uint8)
    ink[8:24, 12:20, 3] = 255
    image = mobilenet(2).transform(save_image("ink.png", ink))
    assert image.max() - image.min() > 1


@pytest.mark.parametrize(
    "layout",
    [
        lambda image: {"image_raw": image.transpose(2, 0, 1).tobytes(), "shape": [3, 24, 40]},
        lambda image: {
            "image": pytest.importorskip("tensorflow").io.serialize_tensor(image).numpy()
        },
    ],
    ids=["a channel-first shape", "a serialized tensor"],
)
def test_stated_layouts_are_read(layout):
    records("d/train.tfrecord", [{**layout(smooth(n, 24, 40)), "label": n % 2} for n in range(16)])
    assert np.array_equal(open_dataset("d")[0][0], smooth(0, 24, 40))


def test_planes_are_read_or_refused_but_never_scrambled():
    sizes = {"height": 24, "width": 40, "depth": 3}
    records(
        "d/train.tfrecord",
        [
            {"image_raw": smooth(n, 24, 40).transpose(2, 0, 1).tobytes(), "label": n % 2, **sizes}
            for n in range(16)
        ],
    )
    try:
        data = open_dataset("d")
    except torchslim.DataError as error:
        assert "3,24,40" in str(error)
        data = open_dataset("d", image_shape="3,24,40")
    assert np.array_equal(data[0][0], smooth(0, 24, 40))


def test_flags_outrank_a_wrong_format_entry():
    records(
        "d/train.tfrecord",
        [
            {
                "image/encoded": smooth(n).tobytes(),
                "image/format": b"jpg",
                "image/class/label": n % 2,
            }
            for n in range(8)
        ],
    )
    assert np.array_equal(
        open_dataset("d", image_shape="32,32,3", image_dtype="uint8")[0][0], smooth(0)
    )


def test_all_splits_share_one_pixel_range():
    for split, widest in ("train", 0.9), ("validation", 0.45):
        ramp = lambda n: (np.linspace(-1, 1, 64) * (0.4 if n else widest)).tolist()
        records(
            f"d/{split}.tfrecord",
            [{"image": ramp(n), "label": n % 2, "height": 8, "width": 8} for n in range(8)],
        )
    assert np.array_equal(open_dataset("d", "train")[1][0], open_dataset("d", "validation")[1][0])


def test_a_small_net_sees_the_whole_photo():
    for n in range(8):
        photo(f"d/{n % 2}/{n}.jpg", n % 2, (500, 375))
    run(
        "train --model_name cifarnet --data d --train_dir run --max_number_of_steps 1 --batch_size 2"
    )
    whole = smooth(1, 375, 500)
    centre = np.zeros_like(whole)
    centre[130:-130, 190:-190] = whole[130:-130, 190:-190]
    transform = torchslim.load("run").transform
    assert not torch.equal(transform(whole), transform(centre))


def test_the_preprocessing_that_was_used_is_stored():
    for n in range(8):
        photo(f"d/{n % 2}/{n}.jpg", n % 2)
    data = open_dataset("d", "train", Preprocessing("inception", 32, training=True))
    torchslim.fit(
        None,
        data,
        model_name="mobilenet_v1_025",
        train_dir="run",
        batch_size=4,
        max_number_of_steps=1,
    )
    assert torchslim.load("run").transform("d/0/0.jpg").shape == (3, 32, 32)


def test_index_and_data_files_alone_carry_the_model():
    model = mobilenet(2)
    model.labels = ["cat", "dog"]
    torchslim.save(model, "run/model.ckpt")
    Path("copy").mkdir()
    for file in [*Path("run").glob("*.index"), *Path("run").glob("*.data-*")]:
        shutil.copy(file, "copy")
    copy = torchslim.load("copy")
    assert (copy.labels, copy.transform(smooth(0)).shape) == (["cat", "dog"], (3, 32, 32))


def test_boxes_from_zero_to_one():
    photo("d/a.jpg", 0, (400, 300))
    Path("d/boxes.csv").write_text(
        "filename,class,xmin,ymin,xmax,ymax\na.jpg,cat,0.25,0.25,0.75,0.75\n"
    )
    run("dataset d/boxes.csv out --validation_fraction 0")
    assert np.allclose(open_dataset("out")[0][1]["boxes"], [[0.25, 0.25, 0.75, 0.75]], atol=0.01)
