"""A class keeps the id and the name that its owner gave it."""

from pathlib import Path

import torch
from makers import (
    BOX,
    TINY,
    attempt,
    folders,
    jpeg,
    mobilenet,
    photo,
    records,
    run,
    scores,
    slim_checkpoint,
    top_label,
)

import torchslim
from torchslim.data import open_dataset


def test_labels_from_one_come_back_as_given():
    rows = [f"{photo(f'img/{k}_{n}.jpg', k - 1)},{k}" for k in (1, 2, 3) for n in range(8)]
    Path("stars.csv").write_text("image,label\n" + "\n".join(rows))
    run(f"train {TINY} --data stars.csv --train_dir run --max_number_of_steps 60")
    assert top_label("run", "img/3_0.jpg") == "3"


def test_a_subset_keeps_its_classes():
    torchslim.save(mobilenet(1001), "m.ckpt")
    folders("photos", ["daisy", "rose", "tulip"], 10)
    train, held = torch.utils.data.random_split(open_dataset("photos"), [24, 6])
    torchslim.fit("m.ckpt", train, held, train_dir="run", max_number_of_steps=2, batch_size=8)
    assert torchslim.load("run").labels == ["daisy", "rose", "tulip"]


def test_names_are_not_inherited_by_other_data():
    folders("pets", ["cat", "dog"])
    run(f"train {TINY} --data pets --train_dir pets_run --max_number_of_steps 2")
    Path("welds.csv").write_text(
        "".join(f"{photo(f'w/{n}.jpg', n % 2 + 2)},{n % 2}\n" for n in range(16))
    )
    run(
        "train --ckpt pets_run --data welds.csv --train_dir run --max_number_of_steps 2 --batch_size 8"
    )
    assert top_label("run", "w/1.jpg") in ("0", "1")


def test_a_thousand_classes_are_not_imagenet_by_their_count():
    torchslim.save(mobilenet(1001), "m.ckpt")
    Path("products.csv").write_text("".join(f"{photo(f'p/{n}.jpg', n)},{n}\n" for n in range(1000)))
    run(
        "train --ckpt m.ckpt --data products.csv --train_dir run --max_number_of_steps 1 --batch_size 4"
    )
    assert top_label("run", "p/0.jpg").isdigit()


def test_one_imagenet_shard_with_a_net_of_1000():
    records(
        "d/validation-00000-of-00128",
        [{"image/encoded": jpeg(n), "image/class/label": 700} for n in range(4)],
    )
    ckpt = slim_checkpoint("m.ckpt", 1000, answer=699)
    assert (
        scores(ckpt, "d/validation-00000-of-00128", "--image_size 32 --dataset_name imagenet")[
            "accuracy"
        ]
        == 1
    )


def test_numbers_in_class_names_are_not_ids():
    Path("names.txt").write_text("003 kite\n001 anvil\n004 lamp\n002 drum\n")
    ckpt = slim_checkpoint("m.ckpt", 4, answer=0)
    done = attempt(
        f"predict --ckpt {ckpt} --image_size 32 --labels names.txt --top_k 1 {photo('a.png')}"
    )
    assert "names.txt" in done.err if done.status else "kite" in done.out


def test_records_own_names_outrank_a_label_map():
    for n in range(4):
        named = {
            "image/object/class/label": n % 2,
            "image/object/class/text": [b"mug", b"key"][n % 2],
        }
        records(f"d/frame{n}.tfrecord", [{"image/encoded": jpeg(n), **BOX, **named}])
    Path("d/tf_label_map.pbtxt").write_text(
        "item { id: 1 name: 'mug' }\nitem { id: 2 name: 'key' }\n"
    )
    data = open_dataset("d", crop_boxes=True)
    assert [data.class_names[data[n][1]] for n in range(4)] == ["mug", "key"] * 2


def test_a_label_map_is_protobuf_text():
    records(
        "d/train.tfrecord",
        [
            {"image/encoded": jpeg(n), **BOX, "image/object/class/label": n % 2 + 1}
            for n in range(4)
        ],
    )
    text = "item { id: 1 name: 'caf\\303\\251' }\nitem {\n # id: 7\n id: 2\n name: 'bar'\n}\n# item { id: 2 name: 'old' }\n"
    Path("d/label_map.pbtxt").write_text(text)
    data = open_dataset("d", crop_boxes=True)
    assert [data.class_names[data[n][1]] for n in range(2)] == ["caf\u00e9", "bar"]


def test_another_label_key_has_its_own_classes():
    row = lambda n: {
        "image/encoded": jpeg(n),
        "image/class/label": n % 6,
        "image/class/coarse_label": n % 2,
    }
    records("d/train.tfrecord", map(row, range(12)))
    Path("d/labels.txt").write_text("".join(f"{n}:species{n}\n" for n in range(6)))
    assert open_dataset("d", label_key="image/class/coarse_label").num_classes == 2


def test_a_spreadsheets_missing_value_is_no_class():
    Path("list.csv").write_text(
        "image,label\n"
        + "".join(f"{photo(f'{n}.jpg')},{k}\n" for n, k in enumerate(["0", "1", "#N/A"]))
    )
    done = attempt("inspect list.csv")
    assert "#N/A" in done.err if done.status else open_dataset("list.csv").num_classes == 2


def test_regression_targets_reach_the_loss_unchanged():
    class Ages(torch.utils.data.TensorDataset):
        classes = ["young", "old"]

    seen = []

    def loss(output, target):
        seen.extend(target.tolist())
        return (output[:, 0] - target).square().mean()

    torchslim.fit(
        mobilenet(2),
        Ages(torch.rand(8, 3, 32, 32), torch.full((8,), 1.75)),
        loss=loss,
        train_dir="run",
        max_number_of_steps=1,
        batch_size=4,
    )
    assert set(seen) == {1.75}
