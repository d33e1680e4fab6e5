"""Every file and row is used, or is named; nothing of the user's is lost."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from makers import (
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
)

import torchslim
from torchslim.data import open_dataset


def test_a_list_of_both_splits_joins_neither():
    rows = [f"{Path(photo(f'd/img/{n}.jpg', n % 2)).relative_to('d')} {n % 2}\n" for n in range(20)]
    for name, part in {"train": rows[:16], "val": rows[16:], "train_val": rows}.items():
        Path(f"d/{name}.txt").write_text("".join(part))
    assert (len(open_dataset("d", "train")), len(open_dataset("d", "val"))) == (16, 4)


def test_a_split_column_splits():
    rows = [f"{photo(f'{n}.jpg')},{'ab'[n % 2]},{'test' if n > 3 else 'train'}\n" for n in range(6)]
    Path("list.csv").write_text("file,label,partition\n" + "".join(rows))
    assert len(open_dataset("list.csv", "train")) == 4


def test_a_header_chooses_the_image_column():
    Path("list.csv").write_text(
        "mask,image,label\n"
        + "".join(f"{photo('m.jpg', 0)},{photo(f'{k}.jpg', 2)},{k}\n" for k in "ab")
    )
    assert np.asarray(open_dataset("list.csv")[0][0]).mean((0, 1)).argmax() == 2


def test_ids_without_a_suffix_find_their_images():
    Path("d").mkdir()
    Path("d/labels.csv").write_text(
        "id,breed\n"
        + "".join(f"{Path(photo(f'd/train/x{n}.jpg')).stem},{'ab'[n % 2]}\n" for n in range(6))
    )
    data = open_dataset("d/labels.csv")
    assert (len(data), data.class_names) == (6, ["a", "b"])


def test_a_storage_boxs_thumbnails_are_no_class():
    folders("d", ["a", "b"])
    photo("d/@eaDir/a/SYNOFILE_THUMB_M.jpg")
    assert open_dataset("d").class_names == ["a", "b"]


def test_an_archive_of_class_folders_opens():
    folders("d", ["a", "b"])
    assert len(open_dataset(shutil.make_archive("photos", "zip", ".", "d"))) == 12


def test_an_unlabelled_test_split_does_not_stop_training():
    row = lambda n: {"image": jpeg(n), "image_name": b"scan_%d" % n, "site": n % 3}
    records("d/train00-6.tfrec", [{**row(n), "target": n % 2} for n in range(6)])
    records("d/test00-6.tfrec", map(row, range(6, 12)))
    run(f"train {TINY} --data d --train_dir run --max_number_of_steps 1")
    assert torchslim.load("run").num_classes == 2


def test_predictions_carry_the_records_own_ids():
    records("d/test.tfrec", [{"image": jpeg(n), "id": b"item_%d" % n} for n in range(3)])
    assert "item_2" in run(f"predict --ckpt {slim_checkpoint('m.ckpt', 2)} --image_size 32 --csv d")


def test_predict_takes_every_image_and_bare_lists():
    ckpt = torchslim.save(mobilenet(2), "m.ckpt")
    for name in "b.jpe", "c.jpg_large", "d":
        shutil.copy(photo("g/a.jpg"), f"g/{name}")
    Path("list.txt").write_text("g/a.jpg\ng/b.jpe\n")
    assert [
        len(run(f"predict --ckpt {ckpt} --json {source}").splitlines())
        for source in ("g", "list.txt")
    ] == [4, 2]


def test_eval_does_not_score_what_was_trained_on():
    folders("d", ["daisy", "rose"], 20)
    run(f"train {TINY} --data d --train_dir run --max_number_of_steps 2")
    assert 0 < scores("run", "d")["count"] <= 10


def test_nested_flagfiles_count():
    folders("d", ["a", "b"])
    Path("base.flags").write_text("--train_dir=flagfile_run\n")
    Path("run.flags").write_text("--flagfile=base.flags\n")
    run(f"train {TINY} --data d --max_number_of_steps 1 --flagfile run.flags")
    assert list(Path("flagfile_run").glob("*.index"))


def test_the_common_recipe_names_an_auxiliary_head_that_the_net_lacks():
    folders("d", ["a", "b"])
    scopes = "MobilenetV1/Logits,MobilenetV1/AuxLogits"
    flags = f"--checkpoint_exclude_scopes {scopes} --trainable_scopes {scopes} --max_number_of_steps 1 --batch_size 4"
    run(
        f"train --ckpt {slim_checkpoint('m.ckpt', 7)} --image_size 32 --data d --train_dir run {flags}"
    )
    assert torchslim.load("run").num_classes == 2


def test_resuming_keeps_what_the_run_was_told_to_keep():
    folders("d", ["a", "b"])
    run(
        f"train {TINY} --data d --train_dir run --max_number_of_steps 12 --save_every_n_steps 1 --max_to_keep 0"
    )
    run(f"train {TINY} --data d --train_dir run --max_number_of_steps 13")
    assert len(list(Path("run").glob("*.index"))) == 13


def test_a_numpy_class_count_does_not_lose_the_run():
    folders("d", ["a", "b", "c"])
    torchslim.fit(
        torchslim.create_model("lenet", num_classes=np.int64(3)),
        "d",
        train_dir="run",
        max_number_of_steps=1,
        batch_size=4,
    )
    assert torchslim.load("run").num_classes == 3


def test_what_save_writes_load_opens():
    model = mobilenet(3)
    model.Logits.Conv2d_1c_1x1 = torch.nn.Conv2d(256, 5, 1)
    model.labels = np.arange(1, 6)
    torchslim.save(model, "m.ckpt")
    assert torchslim.load("m.ckpt")(torch.rand(1, 3, 32, 32)).shape == (1, 5)


def test_eval_does_not_replace_a_file():
    rows = "".join(f"{photo(f'{n}.jpg', n % 2)},{n % 2}\n" for n in range(6))
    for name in "val.csv", "test.csv":
        Path(name).write_text(rows)
    attempt(
        f"eval --ckpt {torchslim.save(mobilenet(2), 'm.ckpt')} --data val.csv --predictions test.csv"
    )
    assert Path("test.csv").read_text() == rows


@pytest.mark.parametrize(
    "command", [f"train {TINY} --max_number_of_steps 1 --data d --train_dir", "dataset d"]
)
def test_an_address_is_no_local_folder(command):
    folders("d", ["a", "b"])
    attempt(f"{command} memory://bucket/out")
    assert not Path("memory:").exists()


def test_a_plain_loop_evaluates_as_it_trained():
    folders("d", ["a", "b", "c"])
    model = mobilenet(3).train()
    images, labels = next(
        iter(torch.utils.data.DataLoader(open_dataset("d", "train", model.transform), 18))
    )
    optimizer = torch.optim.Adam(model.parameters(), 1e-3)
    for _ in range(200):
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(model(images), labels).backward()
        optimizer.step()
    assert (model.eval()(images).argmax(1) == labels).float().mean() > 0.9
