import json
import os
import struct
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import encoded, flip_byte, picture
from reference import tf, write_records
from torch.utils.data import DataLoader, DistributedSampler
from torchvision import transforms

from torchslim import DataError
from torchslim.data import Preprocessing, list_splits, open_dataset
from torchslim.data.records.index import IndexBuilder
from torchslim.io.crc import masked_crc

LABELS = [2, 0, 1, 2, 1, 0]
PIXELS = [np.asarray(picture(n, 16, 16)) for n in range(6)]
WIDE = [np.asarray(picture(n, 12, 20)) for n in range(6)]


def slim_examples(labels=LABELS, **more):
    return [
        {
            "image/encoded": encoded(picture(n, 16, 16)),
            "image/format": b"png",
            "image/class/label": label,
            **more,
        }
        for n, label in enumerate(labels)
    ]


def write(name, examples=None, compression=""):
    return write_records(Path(name), slim_examples() if examples is None else examples, compression)


def as_uint8(image):
    array = np.asarray(image)
    return array if array.dtype == np.uint8 else np.rint(array * 255).astype(np.uint8)


def hot(label, dtype):
    return np.eye(4, dtype=dtype)[label]


LAYOUTS = {
    "slim raw": lambda p, y: {
        "image/encoded": p.tobytes(),
        "image/format": b"raw",
        "image/class/label": y,
    },
    "tfds": lambda p, y: {
        "id": b"train_0000000000000001",
        "image": tf.io.encode_png(p).numpy(),
        "label": y,
        "coarse_label": 0,
    },
    "no size": lambda p, y: {"img_raw": p.tobytes(), "label": y},
    "pixels": lambda p, y: {"image_raw": p.tobytes(), "pixels": 256, "label": y},
    "prefixed": lambda p, y: {"train/image": p.astype("f4").tobytes(), "train/label": y},
    "float32 0 to 1": lambda p, y: {"image_raw": (p / 255).astype("f4").tobytes(), "label": y},
    "float32 -1 to 1": lambda p, y: {
        "image_raw": (p / 127.5 - 1).astype("f4").tobytes(),
        "label": y,
    },
    "float32 centred": lambda p, y: {
        "image_raw": (p / 255 - 0.5).astype("f4").tobytes(),
        "label": y,
    },
    "float64": lambda p, y: {"image_raw": (p / 255).tobytes(), "label": float(y)},
    "whole float64": lambda p, y: {"image_raw": p.astype("f8").tobytes(), "label": y},
    "float list": lambda p, y: {"x": p / 255, "y": hot(y, float)},
    "int list": lambda p, y: {"image": p, "labels": hot(y, int)},
    "one-hot bytes": lambda p, y: {"image": p.tobytes(), "label": hot(y, "u1").tobytes()},
    "one-hot float bytes": lambda p, y: {"image": p.tobytes(), "label": hot(y, "f4").tobytes()},
    "label as int32 bytes": lambda p, y: {"image": p.tobytes(), "label": np.int32(y).tobytes()},
    "label as one byte": lambda p, y: {"image": p.tobytes(), "label": bytes([y])},
    "label misspelt": lambda p, y: {"image": p.tobytes(), "lable": y},
    "label as digits": lambda p, y: {"image": p.tobytes(), "label": b"%d" % y},
    "label as name": lambda p, y: {"image": p.tobytes(), "class": b"abc"[y : y + 1]},
}
SIZED = {
    "height, width, depth": lambda p: {
        "image_raw": p.tobytes(),
        "height": 12,
        "width": 20,
        "depth": 3,
    },
    "no depth": lambda p: {"img_raw": p.astype("f4").tobytes(), "img_height": 12, "img_width": 20},
    "shape": lambda p: {"image": p.tobytes(), "shape": [12, 20, 3]},
}


def assert_holds(dataset, pixels):
    assert [label for _, label in dataset] == LABELS
    assert all(
        np.array_equal(as_uint8(image), p) for (image, _), p in zip(dataset, pixels, strict=True)
    )


@pytest.mark.parametrize("layout", LAYOUTS)
def test_layouts_need_no_flags(layout):
    assert_holds(open_dataset(write("a.tfrecords", map(LAYOUTS[layout], PIXELS, LABELS))), PIXELS)


@pytest.mark.parametrize("layout", SIZED)
def test_sizes_come_from_the_records(layout):
    examples = [{**SIZED[layout](p), "label": y} for p, y in zip(WIDE, LABELS, strict=True)]
    assert_holds(open_dataset(write("a", examples)), WIDE)


@pytest.mark.parametrize("dtype", ["u1", "f4"])
def test_grey_bytes_are_told_from_floats_of_the_same_length(dtype):
    examples = [{"image_raw": p[..., 0].astype(dtype).tobytes(), "label": 0} for p in PIXELS]
    assert np.array_equal(
        as_uint8(open_dataset(write("a", examples)).sample(1).pixels), PIXELS[1][..., :1]
    )


@pytest.mark.parametrize(
    ("example", "flag", "cure"),
    [
        (
            lambda p: {"left_image": p.tobytes(), "right_image": p.tobytes()},
            "image_key",
            "left_image",
        ),
        (
            lambda p: {"image": p.tobytes(), "class_a": 0, "class_b": 1, "label": None},
            "label_key",
            "class_a",
        ),
        (lambda p: {"image": p[:9].tobytes()}, "image_shape", "9,16,3"),
        (lambda p: {"image": p.transpose(2, 0, 1).tobytes()}, "image_shape", "3,16,16"),
        (lambda p: {"image": p * 4.0 - 300}, "pixel_range", "-300,720"),
        (
            lambda p: {"image": (p / 255).astype("f2").tobytes(), "shape": [16, 16, 3]},
            "image_dtype",
            "float16",
        ),
    ],
)
def test_an_ambiguous_layout_names_the_flag_that_settles_it(example, flag, cure):
    examples = [
        {k: v for k, v in {"label": 0, **example(p)}.items() if v is not None} for p in PIXELS
    ]
    path = write("a.tfrecord", examples)
    with pytest.raises(DataError, match=rf"a\.tfrecord.*--{flag}"):
        open_dataset(path)
    assert np.array_equal(as_uint8(open_dataset(path, **{flag: cure})[0][0])[:9], PIXELS[0][:9])


@pytest.mark.parametrize(
    "names",
    [
        ["flowers_train_00000-of-00001.tfrecord", "flowers_validation_00000-of-00001.tfrecord"],
        ["train-00000-of-00001", "validation-00000-of-00001"],
        ["output_train.tfrecords", "output_val.tfrecords"],
        [
            "cats/3.0.2/cats-train.tfrecord-00000-of-00001",
            "cats/3.0.2/cats-test.tfrecord-00000-of-00001",
        ],
        ["train/part-0", "valid/part-0"],
        ["strainsTrain.record", "strainsTest.record"],
    ],
)
def test_splits_are_found_by_their_word(names):
    write(f"data/{names[0]}"), write(f"data/{names[1]}", slim_examples([0, 1]))
    assert (len(open_dataset("data")), len(open_dataset("data", None))) == (6, 2)
    assert len(open_dataset(f"data/{names[1]}", "train")) == 2
    with pytest.raises(DataError, match="no holdout split"):
        open_dataset("data", "holdout")


def test_globs_missing_shards_and_mixed_sets():
    for shard in 0, 2:
        write(f"data/a_train_0000{shard}-of-00003.tfrecord")
    assert len(open_dataset("data/a_train_*")) == 12
    with pytest.raises(DataError, match="2 of its 3 shards; missing: 1"):
        open_dataset("data")
    write("data/b_train.tfrecord")
    with pytest.raises(DataError, match="--dataset_name"):
        open_dataset("data")
    assert len(open_dataset("data", dataset_name="b")) == 6


@pytest.mark.parametrize(
    "text",
    [
        "0:daisy\n1:rosé: red\n2:tulip\n",
        "\ufeff2:tulip\r\n\r\n0: daisy \r\n1:rosé: red",
        "My flowers\nid;name\n0;daisy\n1;rosé: red\n2;tulip\n;\n",
        'name,id\ndaisy,0\n"rosé: red",1\ntulip,2\n',
        "0\tdaisy\n1 rosé: red\n2\ttulip\n",
        "daisy\nrosé: red\n\ntulip\n",
        "My flowers\n\ndaisy\nrosé: red\ntulip\n",
        "Labels\ndaisy\nrosé: red\ntulip\n",
    ],
)
def test_labels_txt_as_people_save_it(text):
    write("data/train.tfrecord")
    Path("data/labels.txt").write_bytes(text.encode())
    assert open_dataset("data").class_names == ["daisy", "rosé: red", "tulip"]


def test_a_title_that_could_be_a_class_is_refused():
    write("data/train.tfrecord")
    Path("data/labels.txt").write_text("flowers\ndaisy\nrose\ntulip\n")
    with pytest.raises(DataError, match="title line"):
        open_dataset("data")


def test_bare_names_for_labels_from_one():
    write("data/train-00000-of-00001", slim_examples([1, 2, 3]))
    write("data/validation-00000-of-00001", slim_examples([1, 2]))
    Path("data/labels.txt").write_text("a\nb\nc\n")
    assert (
        open_dataset("data").class_names
        == open_dataset("data", "val").class_names
        == ["", "a", "b", "c"]
    )
    shifted = open_dataset("data", labels_offset=1)
    assert (shifted.num_classes, shifted[0][1]) == (3, 0)


def test_names_from_the_records_and_from_tfds():
    path = write("a/train", slim_examples([1], **{"image/class/text": b"cat"}))
    assert open_dataset(path).class_names == ["", "cat"]
    path = write("b/b-train.tfrecord-00000-of-00001", map(LAYOUTS["tfds"], PIXELS, LABELS))
    Path("b/features.json").write_text(
        json.dumps({"featuresDict": {"features": {"label": {"classLabel": {"numClasses": "4"}}}}})
    )
    assert open_dataset(path).num_classes == 4
    Path("b/label.labels.txt").write_text("1 cent\n2 cents\n5 cents\n10 cents\n")
    assert open_dataset("b").class_names[2] == "5 cents"


def test_detection_records_give_boxes_or_crops():
    def example(boxes, labels):
        edges = np.array(boxes, float).reshape(-1, 4).T
        keys = [f"image/object/bbox/{edge}" for edge in ("xmin", "ymin", "xmax", "ymax")]
        return {
            "image/encoded": encoded(picture(0, 16, 16)),
            **dict(zip(keys, edges, strict=True)),
            "image/object/class/label": labels,
            "image/object/class/text": [b"class %d" % label for label in labels],
        }

    path = write(
        "train.record", [example([], []), example([[0, 0, 0.5, 0.25], [0.5, 0.5, 1, 1]], [2, 1])]
    )
    whole, cropped = open_dataset(path), open_dataset(path, crop_boxes=True)
    assert [target["labels"].tolist() for _, target in whole] == [[], [2, 1]]
    assert whole[1][1]["boxes"][0].tolist() == [0, 0, 0.5, 0.25]
    assert (len(cropped), cropped[0][1], cropped.class_names[2]) == (2, 2, "class 2")
    assert np.array_equal(cropped[0][0], PIXELS[0][:4, :8])


@pytest.mark.parametrize("compression", ["GZIP", "ZLIB"])
def test_compressed_files_are_unpacked_once(compression, caplog):
    caplog.set_level("INFO")
    path = write("data/train-part", compression=compression)
    assert_holds(open_dataset("data"), PIXELS)
    assert_holds(open_dataset("data"), PIXELS)
    assert caplog.text.count("Unpacking") == 1
    path.write_bytes(path.read_bytes()[:-300])
    with pytest.raises(DataError, match="cut short"):
        open_dataset("data")
    assert 0 < len(open_dataset("data", skip_bad_records=True)) < 6


def test_unpacking_checks_the_free_space(monkeypatch):
    path = write("a.gz", compression="GZIP")
    monkeypatch.setattr("shutil.disk_usage", lambda _: type("Usage", (), {"free": 10}))
    with pytest.raises(Exception, match="TORCHSLIM_CACHE"):
        open_dataset(path)


@pytest.mark.parametrize(
    ("name", "compression", "key"),
    [
        ("tfds_cifar10_test.tfrecord", "", "image"),
        ("deepvariant_6_channels.tfrecord.gz", "GZIP", "image/encoded"),
    ],
)
def test_real_records(real_data, name, compression, key):
    path = real_data / "records" / name
    theirs = tf.data.TFRecordDataset(str(path), compression).as_numpy_iterator()
    for (image, label), payload in zip(open_dataset(path), theirs, strict=True):
        features = tf.train.Example.FromString(payload).features.feature
        data = features[key].bytes_list.value[0]
        expected = (
            np.frombuffer(data, np.uint8).reshape(100, 221, 6)
            if compression
            else tf.io.decode_png(data)
        )
        assert np.array_equal(image, expected)
        assert label == features["label"].int64_list.value[0]


def test_the_index_is_cached_outside_the_data_and_rebuilt_on_change(monkeypatch):
    path, builds, build = write("data/train.tfrecord"), [], IndexBuilder.build
    monkeypatch.setattr(IndexBuilder, "build", lambda *a: builds.append(1) or build(*a))
    assert len(open_dataset("data")) == len(open_dataset("data")) == 6
    assert (len(builds), list(Path("data").iterdir())) == (1, [path])
    (index,) = Path(os.environ["TORCHSLIM_CACHE"], "indexes").iterdir()
    flip_byte(index, 260)
    assert open_dataset("data").labels.tolist() == LABELS
    write(path, slim_examples(LABELS[::-1]))
    assert open_dataset("data").labels.tolist() == LABELS[::-1]
    assert len(builds) == 3


@pytest.mark.parametrize(("offset", "cause"), [(0, "length is damaged"), (40, "checksum is wrong")])
def test_a_damaged_record_is_named_or_skipped(offset, cause, caplog):
    path = write("a.tfrecord")
    flip_byte(path, int(open_dataset(path).rows["offset"][2]) + offset)
    with pytest.raises(DataError, match=rf"record 2 of a\.tfrecord: its {cause}"):
        open_dataset(path)
    assert open_dataset(path, skip_bad_records=True).labels.tolist() == LABELS[:2] + LABELS[3:]
    assert "Skipped 1 bad" in caplog.text


def test_a_damaged_image_is_named_or_skipped():
    examples = slim_examples()
    examples[4]["image/encoded"] = examples[4]["image/encoded"][:90]
    path = write("a.tfrecord", examples)
    with pytest.raises(DataError, match=r"record 4 of a\.tfrecord"):
        open_dataset(path)[4]
    for _ in "built", "cached":
        dataset = open_dataset(path, skip_bad_records=True)
        assert (len(list(dataset)), len(dataset.skipped)) == (5, 1)


def test_a_length_field_allocates_nothing():
    length = struct.pack("<Q", 1 << 60)
    Path("a.tfrecord").write_bytes(length + struct.pack("<I", masked_crc(length)))
    with pytest.raises(DataError, match="cut short"):
        open_dataset("a.tfrecord")


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_in_a_users_own_loader(method):
    dataset = open_dataset(write("a"), transform=Preprocessing("lenet", 16))
    seen = []
    for rank, workers in enumerate([1, 0]):
        sampler = DistributedSampler(dataset, 2, rank)
        context = method if workers else None
        loader = DataLoader(
            dataset, 2, sampler=sampler, num_workers=workers, multiprocessing_context=context
        )
        seen += [image.numpy().tobytes() for images, _ in loader for image in images]
    assert sorted(seen) == sorted(image.numpy().tobytes() for image, _ in dataset)


def test_a_transform_of_the_users_own():
    image, _ = open_dataset(write("a"), transform=transforms.PILToTensor())[0]
    assert torch.equal(image, torch.tensor(PIXELS[0]).permute(2, 0, 1))
    assert list_splits("a") == ["all"]


@pytest.mark.parametrize(("listed", "ids"), [("", [1, 2]), ("dog\nant\ncat\n", [2, 0])])
def test_labels_that_are_names_get_the_same_ids_in_every_split(listed, ids):
    write("data/train", slim_examples([b"ant", b"cat", b"dog"]))
    write("data/val", slim_examples([b"cat", b"dog"]))
    if listed:
        Path("data/labels.txt").write_text(listed)
    dataset = open_dataset("data", "val")
    assert [(n, dataset.class_names[n]) for _, n in dataset] == [
        *zip(ids, ["cat", "dog"], strict=True)
    ]


def test_names_may_start_with_a_number_but_must_cover_the_labels():
    write("data/train")
    Path("data/labels.txt").write_text("10 cents\n20 cents\n50 cents\n")
    assert open_dataset("data").class_names[1] == "20 cents"
    Path("data/labels.txt").write_text("1:a\n2:b\n3:c\n")
    with pytest.raises(DataError, match="no name for the labels 0"):
        open_dataset("data")


def test_splits_of_two_datasets_are_not_merged():
    write("data/cats_train.tfrecord"), write("data/dogs_test.tfrecord")
    with pytest.raises(DataError, match="several datasets"):
        open_dataset("data")
