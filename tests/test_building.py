import gzip
import hashlib
import os
import shutil
import struct
import tarfile
from pathlib import Path

import numpy as np
import pytest
import reference
from helpers import COLOURS, encoded, picture, write_class_folders
from PIL import Image
from reference import tf, tf1

from torchslim import DataError
from torchslim.data import build_dataset, list_splits, open_dataset
from torchslim.data.builder import building
from torchslim.data.sources import public


def examples(pattern):
    files = sorted(map(str, Path().glob(pattern)))
    payloads = tf.data.TFRecordDataset(files).as_numpy_iterator()
    features = (tf.train.Example.FromString(payload).features.feature for payload in payloads)
    return [
        {key: list(getattr(f[key], f[key].WhichOneof("kind")).value) for key in f} for f in features
    ]


def contents(folder):
    return {path.name: path.read_bytes() for path in Path(folder).iterdir()}


def test_slims_decoder_reads_the_output(cli, photos):
    printed = cli("dataset", photos, "out", "--validation_fraction=0.25", "--num_shards=2").out
    assert ["red", "9", "3"] in map(str.split, printed.splitlines())
    assert Path("out/labels.txt").read_text() == "0:blue\n1:green\n2:red\n"
    assert Path("out/colours_validation_00001-of-00002.tfrecord").exists()
    stored = {
        e["image/encoded"][0]: e["image/class/label"][0] for e in examples("out/colours_*.tfrecord")
    }
    assert stored == {
        p.read_bytes(): list(COLOURS).index(p.parent.name) for p in photos.glob("*/*")
    }
    payload = next(
        tf.data.TFRecordDataset("out/colours_train_00000-of-00002.tfrecord").as_numpy_iterator()
    )
    decoding = reference.slim().tfexample_decoder
    with reference.session() as session:
        keys = {
            key: tf1.FixedLenFeature((), tf.string) for key in ("image/encoded", "image/format")
        }
        decoder = decoding.TFExampleDecoder(keys, {"image": decoding.Image()})
        assert np.array_equal(session.run(decoder.decode(payload))[0], open_dataset("out")[0][0])


def test_the_split_depends_on_the_seed_and_not_on_file_names(photos):
    for number, path in enumerate(shutil.copytree(photos, Path("colours")).glob("*/*.jpg")):
        path.rename(path.with_name(f"renamed {99 - number}.JPG"))
    build_dataset(photos, "a"), build_dataset("colours", "b"), build_dataset(photos, "c", seed=1)
    assert contents("a") == contents("b") != contents("c")


def test_shards_follow_the_size(photos, monkeypatch):
    monkeypatch.setattr(
        building, "_SHARD_BYTES", sum(p.stat().st_size for p in photos.glob("*/*")) / 3.5
    )
    build_dataset(photos, "out", validation_fraction=0)
    assert len(list(Path("out").glob("*-of-00004.tfrecord"))) == 4
    assert len(open_dataset("out")) == 36


def test_faults_are_reported_by_name_and_strays_ignored(cli):
    write_class_folders(Path("src/train"), 2), write_class_folders(Path("src/test"), 1, seed=1)
    for stray in "LICENSE.txt", "train/red/.DS_Store", "train/red/Thumbs.db", "train/red/._0.jpg":
        Path("src", stray).write_text("x")
    Path("src/train/violet").mkdir()
    Path("src/train/red/broken.jpg").write_text("x")
    shutil.copy("src/train/red/0.jpg", "src/test/red/copy.jpg")
    said = cli("dataset", "src", "out").err
    assert all(name in said for name in ("broken.jpg", "violet", "copy.jpg"))
    assert not any(name in said for name in ("LICENSE", "Thumbs", "._0"))
    assert (len(open_dataset("out")), len(open_dataset("out", "test"))) == (6, 4)


def test_copies_never_straddle_a_split_that_we_make():
    for path in list(write_class_folders(Path("src"), 6).glob("*/*")):
        shutil.copy(path, path.with_stem(f"copy of {path.stem}"))
    build_dataset("src", "out", validation_fraction=0.5)
    train, held = (
        {e["image/encoded"][0] for e in examples(f"out/*_{s}_*")} for s in ("train", "validation")
    )
    assert (len(train), len(held), train & held) == (9, 9, set())


def test_resizing_and_other_formats():
    Path("src/a").mkdir(parents=True), Path("src/b").mkdir()
    picture(0, 40, 80).save("src/a/large.jpg"), picture(1, 8, 8).save("src/b/small.bmp")
    build_dataset("src", "out", max_side=20, validation_fraction=0)
    found = {
        e["image/format"][0]: tf.io.decode_image(e["image/encoded"][0])
        for e in examples("out/*.tfrecord")
    }
    assert found[b"jpg"].shape == (10, 20, 3)
    assert np.array_equal(found[b"png"], picture(1, 8, 8))


def test_pinned_labels_and_existing_output(cli, photos):
    Path("ids.txt").write_text("0:red\n1:violet\n2:Blue\n3:green\n")
    assert "violet" in cli("dataset", photos, "out", "--labels=ids.txt").err
    assert np.bincount(open_dataset("out").labels)[1] == 0
    before = contents("out")
    assert "--overwrite" in cli("dataset", photos, "out", fails=True).err
    assert "differently" in cli("dataset", photos, "out", "--dataset_name=b", fails=True).err
    assert contents("out") == before
    said = cli(
        "dataset", photos, "out", "--overwrite", "--validation_fraction=0", "--labels=ids.txt"
    ).err
    assert "colours_validation_00000" in said
    assert (list_splits("out"), len(open_dataset("out"))) == (["train", "validation"], 36)


def test_an_interrupted_build_leaves_nothing(photos, monkeypatch):
    def stop(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(building, "encode_example", stop)
    with pytest.raises(KeyboardInterrupt):
        build_dataset(photos, "out")
    assert not list(Path().iterdir())


@pytest.fixture
def listed():
    Path("set/my photos").mkdir(parents=True)
    for n, name in enumerate(["a 1.JPG", "b.png", "c.jpg"]):
        picture(n).save(Path("set/my photos", name))


@pytest.mark.parametrize(
    "text",
    [
        "my photos/a 1.JPG wild rosé\nmy photos/b.png daisy\nmy photos/c.jpg daisy",
        "\ufeffpath,label\r\nmy photos\\a 1.JPG,wild rosé\r\n\r\nmy photos\\b.png,daisy\r\n,\r\nmy photos\\c.jpg,daisy\r\n",
        'My list;;\nClass;Note;File\n"wild rosé";x;my photos/a 1.JPG\ndaisy;;my photos/b.png\nDaisy;y;my photos/c.jpg\n',
        "Title\n\nC:\\old\\my photos\\a 1.JPG\twild rosé\n./my photos/b.png\tdaisy \n/gone/my photos/c.jpg\tdaisy\n",
        ",file,label\n0,my photos/a 1.JPG,wild rosé\n1,my photos/b.png,daisy\n2,my photos/c.jpg,daisy\n",
    ],
)
def test_lists_as_people_save_them(listed, text):
    Path("set/list.csv").write_bytes(text.encode())
    dataset = open_dataset("set/list.csv")
    assert (dataset.class_names, [label for _, label in dataset]) == (
        ["daisy", "wild rosé"],
        [1, 0, 0],
    )
    assert build_dataset("set/list.csv", "out", validation_fraction=0) == {
        "train": {"daisy": 2, "wild rosé": 1}
    }


def test_lists_of_ids_for_each_split(listed):
    Path("set/train.txt").write_text("my photos/a 1.JPG 10\nmy photos/b.png 2\n")
    Path("set/val.txt").write_text("my photos/c.jpg 2\n")
    assert [open_dataset("set", split).labels.tolist() for split in ("train", None)] == [
        [10, 2],
        [2],
    ]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (b"b.png,a\nc.jpg\n", "Line 2 .* no label"),
        (b"b.png,a\nwhat,a\n", "Line 2 .* no image"),
        (b"b.png,a\nc.jpg,a,b\n", "label|too many"),
        (b"file,x,z\nb.png,a,b\n", "--label_key"),
        ("b.png,é\n".encode("latin-1"), "UTF-8"),
    ],
)
def test_bad_lists_name_the_cause(text, message):
    Path("list.csv").write_bytes(text)
    with pytest.raises(DataError, match=message):
        open_dataset("list.csv")


def voc(name, *boxes):
    edges = "<xmin>{}</xmin><ymin>{}</ymin><xmax>{}</xmax><ymax>{}</ymax>"
    objects = (
        f"<object><name>{label}</name><bndbox>{edges.format(*e)}</bndbox></object>"
        for label, *e in boxes
    )
    return f"<annotation><filename>{name}</filename>{''.join(objects)}</annotation>"


BOX_SOURCES = {
    "src/boxes.csv": {
        "src/boxes.csv": "filename;width;height;class;xmin;ymin;xmax;ymax\n"
        "a.png;32;24;off;8,0;6;16;12\na.png;32;24;Green;16;0;40;24\na.png;32;24;off;50;0;60;5\nb.png;32;24;;;;;\n"
    },
    "src/plain.csv": {
        "src/plain.csv": "a.png,8,6,16,12,off\na.png,16,0,40,24,Green\nb.png,,,,,\na.png,50,0,60,5,off\n"
    },
    "src": {
        "src/Annotations/a.xml": voc(
            "old.png", ("off", 8, 6, 16, 12), ("Green", 16, 0, 40, 24), ("off", 50, 0, 60, 5)
        ),
        "src/Annotations/b.xml": voc("b.png"),
    },
    "src/lights.yaml": {
        "src/lights.yaml": "- boxes:\n"
        "  - {label: off, occluded: true, x_max: 16, x_min: 8.0, y_max: 12, y_min: 6}\n"
        "  - {label: Green, occluded: false, x_max: 40, x_min: 16, y_max: 24, y_min: 0}\n"
        "  - {label: 'off', occluded: false, x_max: 60, x_min: 50, y_max: 5, y_min: 0}\n"
        "  path: ./a.png\n- boxes: []\n  path: /net/elsewhere/b.png\n"
    },
}


@pytest.mark.parametrize("source", BOX_SOURCES)
def test_boxes_get_the_object_detection_keys(cli, source):
    Path("src/Annotations").mkdir(parents=True)
    picture(0).save("src/a.png"), picture(1).save("src/b.png")
    for path, text in BOX_SOURCES[source].items():
        Path(path).write_text(text)
    said = cli("dataset", source, "out", "--validation_fraction=0").err
    assert "a.png (32x24): 16, 0, 40, 24" in said and "a.png (32x24): 50, 0, 60, 5" in said
    boxed, empty = sorted(examples("out/*.tfrecord"), key=lambda e: e["image/filename"])
    edges = [boxed[f"image/object/bbox/{edge}"] for edge in ("xmin", "ymin", "xmax", "ymax")]
    assert np.transpose(edges).tolist() == [[0.25, 0.25, 0.5, 0.5], [0.5, 0, 1, 1]]
    assert (boxed["image/object/class/label"], boxed["image/object/class/text"]) == (
        [2, 1],
        [b"off", b"Green"],
    )
    assert empty["image/object/class/label"] == []
    assert Path("out/label_map.pbtxt").read_text().startswith("item {\n  id: 1\n  name: 'Green'\n}")
    assert open_dataset("out", crop_boxes=True).class_names == ["", "Green", "off"]
    assert ["2", "off", "1"] in map(
        str.split, cli("inspect", "out", "--contact_sheet=s.png").out.splitlines()
    )
    assert (np.asarray(Image.open("s.png")) == (255, 255, 0)).all(2).sum() > 500


def trust(monkeypatch, name, mirror):
    for file in public.PUBLIC[name].checksums:
        checksum = hashlib.sha256((mirror / file).read_bytes()).hexdigest()
        monkeypatch.setitem(public.PUBLIC[name].checksums, file, f"sha256:{checksum}")


def test_flowers_by_name_is_checked(cli, mirror, photos, monkeypatch):
    assert "Cannot download" in cli("dataset", "flowers", "out", fails=True).err
    with tarfile.open(mirror / "flower_photos.tgz", "w:gz") as tar:
        tar.add(photos, "flower_photos")
    assert "wrong checksum" in cli("dataset", "flowers", "out", fails=True).err
    assert not [path for path in Path(os.environ["TORCHSLIM_CACHE"]).rglob("*") if path.is_file()]
    trust(monkeypatch, "flowers", mirror)
    cli("dataset", "--dataset_name=flowers", "--dataset_dir=out")
    assert len(examples("out/flowers_validation_*.tfrecord")) == round(36 * 350 / 3670)


def test_mnist_by_name(cli, mirror, monkeypatch):
    digits = np.random.default_rng(0).integers(0, 256, (10, 28, 28), np.uint8)
    for stem, images in ("train", digits), ("t10k", 255 - digits):
        header = struct.pack(">4I", 0x803, 10, 28, 28)
        (mirror / f"{stem}-images-idx3-ubyte.gz").write_bytes(
            gzip.compress(header + images.tobytes())
        )
        (mirror / f"{stem}-labels-idx1-ubyte.gz").write_bytes(
            gzip.compress(struct.pack(">2I", 0x801, 10) + bytes(range(10)))
        )
    trust(monkeypatch, "mnist", mirror)
    cli("dataset", "mnist", "out")
    assert "6:six\n" in Path("out/labels.txt").read_text()
    for example in examples("out/mnist_train.tfrecord"):
        assert np.array_equal(
            tf.io.decode_png(example["image/encoded"][0])[..., 0],
            digits[example["image/class/label"][0]],
        )
    assert build_dataset(mirror, "local")["test"].total() == 10


def test_cifar10_by_name(cli, mirror, monkeypatch):
    Path("bin").mkdir()
    for seed, name in enumerate(["data_batch_1.bin", "test_batch.bin"]):
        planes = (np.asarray(picture([seed, n], 32, 32)).transpose(2, 0, 1) for n in range(10))
        Path("bin", name).write_bytes(
            b"".join(bytes([n]) + p.tobytes() for n, p in enumerate(planes))
        )
    with tarfile.open(mirror / "cifar-10-binary.tar.gz", "w:gz") as tar:
        tar.add("bin", "cifar-10-batches-bin")
    trust(monkeypatch, "cifar10", mirror)
    cli("dataset", "cifar10", "out")
    dataset = open_dataset("out/cifar10_test.tfrecord")
    assert dataset.class_names[3] == "cat"
    assert all(encoded(image) == encoded(picture([1, label], 32, 32)) for image, label in dataset)


def test_split_folders_may_have_longer_names(caplog):
    for folder in "seg_train/seg_train", "val2017", "extra":
        write_class_folders(Path("data", folder), 1)
    assert (list_splits("data"), open_dataset("data").class_names) == (["train", "val"], [*COLOURS])
    assert "extra" in caplog.text


def test_numbered_class_folders_are_in_numeric_order():
    for number in range(12):
        Path(f"data/{number}").mkdir(parents=True), picture().save(f"data/{number}/a.png")
    assert open_dataset("data").class_names == [str(number) for number in range(12)]
