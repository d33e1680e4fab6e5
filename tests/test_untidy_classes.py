"""A class keeps the id and the name that its owner gave it."""

import json
from pathlib import Path

import pytest
import torch
from makers import (
    BOX,
    ONE_STEP,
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
from torch.utils.data import ConcatDataset, Subset, TensorDataset
from torchvision.datasets import ImageFolder

import torchslim
from torchslim.data import Preprocessing, imagenet, open_dataset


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
    run(f"train --ckpt pets_run --data welds.csv {ONE_STEP}")
    assert top_label("run", "w/1.jpg") in ("0", "1")


def test_a_thousand_classes_are_not_imagenet_by_their_count():
    torchslim.save(mobilenet(1001), "m.ckpt")
    Path("products.csv").write_text("".join(f"{photo(f'p/{n}.jpg', n)},{n}\n" for n in range(1000)))
    run(f"train --ckpt m.ckpt --data products.csv {ONE_STEP}")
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
    text = "item { id: 1 name: 'caf\\303\\251' }\n"
    text += "item {\n # id: 7\n id: 2\n name: 'bar'\n}\n# item { id: 2 name: 'old' }\n"
    Path("d/label_map.pbtxt").write_text(text)
    data = open_dataset("d", crop_boxes=True)
    assert [data.class_names[data[n][1]] for n in range(2)] == ["caf\u00e9", "bar"]


def test_another_label_key_has_its_own_classes():
    def row(n):
        return {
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
        classes = "young", "old"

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


def listed(path, labels, each=6):
    rows = [
        f"{photo(f'img/{label}_{n}.jpg', kind)},{label}\n"
        for kind, label in enumerate(labels)
        for n in range(each)
    ]
    Path(path).write_text("image,label\n" + "".join(rows))
    return path


def test_sparse_ids_come_back_from_every_command():
    listed("codes.csv", [10, 200, 3000], 10)
    run(f"train {TINY} --data codes.csv --train_dir run --max_number_of_steps 60")
    run("convert run model.pt")
    run("convert model.pt back.ckpt")
    answer = json.loads(run("predict --ckpt back.ckpt img/200_0.jpg --json"))
    assert (answer["ids"][0], sorted(answer["labels"])) == (200, ["10", "200", "3000"])
    scored = scores("back.ckpt", "codes.csv", "--predictions p.csv")
    assert (scored["accuracy"], [row["id"] for row in scored["classes"]]) == (1, [10, 200, 3000])
    assert ",3000,3000," in Path("p.csv").read_text()
    Path("names.txt").write_text("3000:blue\n10:red\n200:green\n")
    assert top_label("run", "img/3000_0.jpg", "--labels names.txt") == "blue"
    pytest.importorskip("tensorflow")
    run("export --ckpt run --output out/model.pb")
    assert Path("out/labels.txt").read_text().split() == ["10", "200", "3000"]


def test_numbered_folders_and_numbered_rows_are_the_same_classes():
    run(
        f"train {TINY} --data {listed('a.csv', [1, 2, 3])} --train_dir run --max_number_of_steps 60"
    )
    folders("d", ["1", "2", "3"])
    assert scores("run", "d")["accuracy"] == 1
    run(f"train {TINY} --data d --train_dir other --max_number_of_steps 60")
    assert scores("other", "a.csv", "--dataset_split_name train")["accuracy"] == 1


@pytest.mark.parametrize(
    ("flag", "answer"), [("--labels_offset=0", 700), ("--labels_offset=1", 699)]
)
def test_labels_that_fit_two_offsets_stop_and_either_flag_works(flag, answer):
    records("d/val.tfrecord", [{"image/encoded": jpeg(n), "label": 700} for n in range(4)])
    ckpt = slim_checkpoint("m.ckpt", 1000, answer)
    assert flag in attempt(f"eval --ckpt {ckpt} --data d --image_size 32").err
    assert scores(ckpt, "d", f"--image_size 32 {flag}")["accuracy"] == 1


def test_a_shards_own_names_show_imagenets_numbering():
    named = {"image/class/label": 282, "image/class/text": b"tabby, tabby cat"}
    records("d/val.tfrecord", [{"image/encoded": jpeg(n), **named} for n in range(4)])
    for count, answer in (1000, 281), (1001, 282):
        ckpt = slim_checkpoint(f"m{count}.ckpt", count, answer)
        assert scores(ckpt, "d", "--image_size 32")["accuracy"] == 1


def test_imagenets_names_need_imagenets_weights_or_the_flag():
    ckpt = torchslim.save(mobilenet(1001), "m.ckpt")
    assert top_label(ckpt, photo("a.jpg")).isdigit()
    assert top_label(ckpt, "a.jpg", "--labels imagenet") in imagenet.names(1001)
    assert not imagenet.is_its_head(torch.zeros(1000, 8))


def test_a_loaded_modules_names_are_not_inherited_but_those_set_by_hand_stay():
    named = mobilenet(2)
    named.labels = ["cat", "dog"]
    loaded = torchslim.load(torchslim.save(named, "pets.ckpt"))
    data = TensorDataset(torch.rand(8, 3, 32, 32), torch.arange(8) % 2)
    for folder, model, names in ("a", loaded, None), ("b", named, ["cat", "dog"]):
        torchslim.fit(model, data, train_dir=folder, max_number_of_steps=1, batch_size=4)
        assert torchslim.load(folder).labels == names


def test_joined_datasets_are_matched_by_name_or_refused():
    folders("a", ["cat", "dog"])
    folders("b", ["bird", "cat"])
    how = Preprocessing("inception", 32)
    joined = ConcatDataset(
        [open_dataset("a", "train", how), Subset(open_dataset("b", "train", how), range(8))]
    )
    trained = torchslim.fit(mobilenet(7), joined, joined, train_dir="run", max_number_of_steps=1)
    counts = {row["class"]: row["count"] for row in trained.scores.per_class()}
    assert counts == {"cat": 8, "dog": 6, "bird": 6}
    with pytest.raises(torchslim.DataError, match="bird, cat against cat, dog"):
        torchslim.fit(mobilenet(2), ImageFolder("a") + ImageFolder("b"), train_dir="other")
    torchslim.fit(
        mobilenet(7), Subset(ImageFolder("b"), range(8)), train_dir="b_run", max_number_of_steps=1
    )
    assert torchslim.load("b_run").labels == ["bird", "cat"]


@pytest.mark.parametrize("command", [f"train {TINY} {ONE_STEP} --data d", "dataset d out"])
def test_a_class_folder_that_only_validation_has_stops(command):
    folders("d/train", ["cat", "dog"])
    folders("d/val", ["cats", "dog"])
    done = attempt(command)
    assert done.status and "cats" in done.err
    Path("d/val/cats").rename("d/val/cat")
    run(command)


def test_one_output_stays_under_a_users_loss():
    folders("d", ["a", "b"])

    def loss(output, target):
        return torch.nn.functional.binary_cross_entropy_with_logits(output[:, 0], target.float())

    torchslim.fit(mobilenet(1), "d", loss=loss, train_dir="run", max_number_of_steps=1)
    assert torchslim.load("run").num_classes == 1


def test_googles_own_weights_show_that_they_are_imagenets(real_data):
    graph = real_data / "graphs/mobilenet_v1_0.25_128/frozen_graph.pb"
    daisy = min(real_data.glob("flower_photos/daisy/*.jpg"))
    assert top_label(graph, daisy) == "daisy"


@pytest.mark.parametrize("text", ["c 2\na 0\nb 1\n", "2 - c\n0 - a\n1 - b\n"])
def test_ids_beside_names_are_read_where_they_count_the_lines(text):
    Path("labels.txt").write_text(text)
    assert open_dataset(listed("list.csv", [0, 1, 2], 1)).class_names == ["a", "b", "c"]


def test_numbered_folders_join_numbered_rows_and_keep_their_numbers():
    folders("d", ["1", "2", "3"])
    joined = open_dataset("d") + open_dataset(listed("a.csv", [1, 2, 3]))
    for folder, data in ("joined", joined), ("folders", "d"):
        trained = torchslim.fit(mobilenet(7), data, train_dir=folder, max_number_of_steps=1)
        assert trained.model.label_ids == [1, 2, 3]
    folders("named", ["a", "b", "c"])
    with pytest.raises(torchslim.DataError, match="no name to match"):
        torchslim.fit(mobilenet(7), open_dataset("named") + open_dataset("a.csv"), train_dir="x")


def test_a_new_head_of_the_same_size_drops_the_old_names_until_it_is_trained():
    folders("d", ["a", "b"])
    model = torchslim.fit(mobilenet(2), "d", train_dir="run", max_number_of_steps=1).model
    model.Logits.Conv2d_1c_1x1 = torch.nn.Conv2d(256, 2, 1)
    assert torchslim.load(torchslim.save(model, "m.ckpt")).labels is None
    torchslim.fit(model, "d", train_dir="again", max_number_of_steps=1)
    assert torchslim.load(torchslim.save(model, "m.ckpt")).labels == ["a", "b"]


def test_a_split_column_is_no_label():
    Path("list.csv").write_text(f"file,split\n{photo('a.jpg')},train\n{photo('b.jpg')},val\n")
    assert "no label" in attempt(f"train {TINY} --data list.csv").err
