"""The net sees the picture that its owner sees."""

import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from makers import (
    ONE_STEP,
    TINY,
    attempt,
    folders,
    mobilenet,
    photo,
    records,
    run,
    save_image,
    scores,
    smooth,
    top_label,
)
from PIL import Image, ImageOps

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
        "train --model_name mobilenet_v1_025 --image_size 32 --data d --batch_size 16 "
        "--max_number_of_steps 150 --train_dir run"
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

        def ramp(n, widest=widest):
            return (np.linspace(-1, 1, 64) * (0.4 if n else widest)).tolist()

        records(
            f"d/{split}.tfrecord",
            [{"image": ramp(n), "label": n % 2, "height": 8, "width": 8} for n in range(8)],
        )
    assert np.array_equal(open_dataset("d", "train")[1][0], open_dataset("d", "validation")[1][0])


def test_a_small_net_sees_the_whole_photo():
    for n in range(8):
        photo(f"d/{n % 2}/{n}.jpg", n % 2, (500, 375))
    run(f"train --model_name cifarnet --data d {ONE_STEP}")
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


@pytest.mark.parametrize("orientation", range(1, 9))
def test_built_records_are_upright_with_their_boxes(orientation):
    exif, stored = Image.Exif(), np.zeros((40, 60, 3), np.uint8)
    exif[0x0112], stored[8:16, 6:30] = orientation, 255
    save_image("d/a.jpg", stored, exif=exif, quality=98)
    Path("d/boxes.csv").write_text("filename,class,xmin,ymin,xmax,ymax\na.jpg,cat,6,8,30,16\n")
    run("dataset d/boxes.csv out --validation_fraction 0")
    shown = np.asarray(ImageOps.exif_transpose(Image.open("d/a.jpg")))
    assert np.abs(open_dataset("out").sample(0).pixels - shown.astype(int)).mean() < 2
    assert np.asarray(open_dataset("out", crop_boxes=True)[0][0]).mean() > 200


def test_a_stated_size_scales_boxes_or_is_refused():
    photo("d/a.jpg", 0, (400, 300))
    header = "filename;width;height;class;xmin;ymin;xmax;ymax\n"
    Path("d/boxes.csv").write_text(header + "a.jpg;4 000;3 000;cat;1 000;750;3 000;2 250\n")
    assert np.allclose(open_dataset("d/boxes.csv")[0][1]["boxes"], [[0.25, 0.25, 0.75, 0.75]])
    Path("d/boxes.csv").write_text(header + "a.jpg;400;400;cat;100;100;300;300\n")
    with pytest.raises(torchslim.DataError, match="400x400"):
        open_dataset("d/boxes.csv")[0]
    Path("d/boxes.csv").write_text(header + "a.jpg;4000;3000;cat;1,000;750;3,000;2,250\n")
    with pytest.raises(torchslim.DataError, match="thousand"):
        open_dataset("d/boxes.csv")


def test_a_models_pixel_range_serves_every_later_command():
    for name, level in ("dim", 300), ("bright", 3500):
        for n in range(12):
            save_image(f"d/{name}/{n}.png", np.random.normal(level, 40, (28, 28)).astype(np.uint16))
    run(f"train {TINY} --data d --train_dir run --max_number_of_steps 60")
    assert top_label("run", "d/dim/0.png") == "dim"  # On its own it would be stretched to white.
    shutil.copytree("d/dim", "only/dim")
    assert scores("run", "only", "--dataset_split_name train")["accuracy"] == 1
    assert torchslim.load("run").transform("d/dim/0.png").mean() < -0.8
    wide = save_image("wide.png", np.full((28, 28), 60000, np.uint16))
    assert "--pixel_range" in attempt(f"predict --ckpt run {wide}").err
    assert top_label("run", wide, "--pixel_range 0,65535") == "bright"


def test_swapped_sizes_stop_and_the_flag_works():
    sizes = {"height": 40, "width": 24, "depth": 3}
    rows = [{"image_raw": smooth(n, 24, 40).tobytes(), "label": n % 2, **sizes} for n in range(16)]
    records("d/train.tfrecord", rows)
    with pytest.raises(torchslim.DataError, match="--image_layout=swapped"):
        open_dataset("d")
    assert np.array_equal(open_dataset("d", image_layout="swapped")[0][0], smooth(0, 24, 40))


def test_paths_in_place_of_images_are_named():
    records(
        "d/train.tfrecord", [{"image": b"photos/%03d.jpg" % n, "label": n % 2} for n in range(8)]
    )
    assert "holds paths" in attempt("inspect d").err


def test_a_transform_of_ones_own_is_not_stored_as_slims():
    folders("d", ["a", "b"])
    model = mobilenet(2)
    wrapped = open_dataset("d", "train", lambda image: model.transform(image.rotate(90)))
    changed = open_dataset("d", "train", lambda image: model.transform(image) / 2)
    for folder, data in ("wrapped", wrapped), ("changed", changed):
        torchslim.fit(model, data, train_dir=folder, max_number_of_steps=1, batch_size=4)
    assert torchslim.load("wrapped").transform == model.transform
    assert "--preprocessing_name" in attempt("predict --ckpt changed d/a/0.jpg").err
    assert top_label("changed", "d/a/0.jpg", "--preprocessing_name inception") in ("a", "b")
    with pytest.raises(torchslim.UsageError, match="your own code"):  # Before the first step.
        torchslim.fit(model, changed, "d", train_dir="scored")
    assert not list(Path("scored").glob("*.index"))


def test_strict_slim_sees_files_as_tensorflow_does():
    folders("d", ["a", "b"])
    run(f"train {TINY} {ONE_STEP} --data d --strict_slim")
    how = torchslim.load("run").transform
    exif = Image.Exif()
    exif[0x0112] = 6
    turned = save_image("turned.png", smooth(0), exif=exif)
    assert torch.equal(how(turned), how(smooth(0))) and not how.scale_photos
    assert not torch.equal(replace(how, as_tensorflow=False)(turned), how(turned))
