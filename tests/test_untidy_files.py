"""Every file and row is used, or is named; nothing of the user's is lost."""

import os
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import assert_identical
from makers import (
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
)

import torchslim
from torchslim.data import open_dataset
from torchslim.io.files import scratch, sweep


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
    def row(n):
        return {"image": jpeg(n), "image_name": b"scan_%d" % n, "site": n % 3}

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
    flags = f"--checkpoint_exclude_scopes {scopes} --trainable_scopes {scopes} {ONE_STEP}"
    run(f"train --ckpt {slim_checkpoint('m.ckpt', 7)} --image_size 32 --data d {flags}")
    assert torchslim.load("run").num_classes == 2


def test_resuming_keeps_what_the_run_was_told_to_keep():
    folders("d", ["a", "b"])
    run(
        f"train {TINY} --data d --train_dir run --max_number_of_steps 12 "
        "--save_every_n_steps 1 --max_to_keep 0"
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
        f"eval --ckpt {torchslim.save(mobilenet(2), 'm.ckpt')} --data val.csv "
        "--predictions test.csv"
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


def test_a_run_goes_on_from_its_folder_alone(monkeypatch):
    folders("d", ["a", "b"], 10)
    flags = f"{TINY} --data d --optimizer adam --learning_rate 0.003 --moving_average_decay 0.9"
    run(f"train {flags} --train_dir whole --max_number_of_steps 4")
    run(f"train {flags} --train_dir run --max_number_of_steps 2")
    monkeypatch.chdir("d")
    run("train --train_dir ../run --max_number_of_steps 4")
    assert_identical("../run", "../whole")
    done = attempt("train --train_dir ../run --max_number_of_steps 5 --learning_rate 0.1")
    assert "was 0.003 in this run, and is now 0.1" in done.err


def test_the_held_out_part_stays_the_same():
    def scored(ckpt, data="d"):
        scores(ckpt, data, "--predictions p.csv")
        return [line.split(",")[0][-7:] for line in Path("p.csv").read_text().splitlines()[1:]]

    folders("d", ["a", "b"], 20)
    run(f"train {TINY} {ONE_STEP} --data d")
    first = scored("run")
    for n in range(20):
        photo(f"d/a/new{n}.jpg")
    run("train --ckpt run --data d --train_dir second --max_number_of_steps 1")
    shutil.move("d", "moved")
    second = scored("second", "moved")
    assert (len(first), len(second)) == (4, 6) and {*first} < {*second}
    assert len(scored("run", "moved")) == 24  # Those, and the new ones.
    assert scores("run", "moved", "--dataset_split_name train")["count"] == 60
    folders("fresh", ["a", "b"], 5)
    assert scores("run", "fresh")["count"] == 10


def test_the_trainer_holds_out_what_the_builder_does():
    folders("d", ["a", "b"], 20)
    run("dataset d built")
    trained = torchslim.fit(mobilenet(2), "d", train_dir="run", max_number_of_steps=1)
    built = torchslim.evaluate("run", "built")
    assert np.allclose(sorted(built.confidences), sorted(trained.scores.confidences), atol=1e-6)
    whole = torchslim.fit(
        mobilenet(2), "d", train_dir="all", max_number_of_steps=1, validation_fraction=0
    )
    assert whole.scores is None and "flatter" in attempt("eval --ckpt all --data d").err
    assert torchslim.fit("all", "d", train_dir="later", max_number_of_steps=1).scores is None


def test_copies_and_wider_lists_join_no_split():
    for name in "train", "val", "val - Copy":
        folders(f"d/{name}", ["a", "b"], 2)
    assert [len(open_dataset("d", split)) for split in ("train", "val", "val - Copy")] == [4, 4, 4]


def test_stale_records_do_not_hide_newer_photos():
    folders("d", ["a", "b"])
    run("dataset d d --validation_fraction 0")
    assert len(open_dataset("d")) == 12
    os.utime(photo("d/a/new.jpg"), (2e9, 2e9))
    assert "--data_format=folders" in attempt("inspect d").err
    assert [len(open_dataset("d", data_format=each)) for each in ("folders", "records")] == [13, 12]


def test_avif_and_a_table_for_the_validation_folder():
    folders("d/train", ["a", "b"], 2)
    photo("d/train/a/more.avif")
    rows = [f"{Path(photo(f'd/val/{n}.jpg')).name},{'ab'[n % 2]}\n" for n in range(4)]
    Path("d/val.csv").write_text("".join(rows))
    assert np.asarray(open_dataset("d")[2][0]).mean((0, 1)).argmax() == 0
    assert (len(open_dataset("d")), open_dataset("d", "val").labels.tolist()) == (5, [0, 1, 0, 1])


def test_healthy_files_of_other_kinds_are_named():
    np.savez("arrays.npz", x=np.zeros(3))
    torch.save({"state_dict": {"w": torch.zeros(1)}}, "epoch=1.ckpt")
    Path("a.heic").write_bytes(b"\0\0\0\x18ftypheic" + bytes(64))
    Path("m.tflite").write_bytes(b"\x1c\0\0\0TFL3" + bytes(64))
    ckpt = torchslim.save(mobilenet(2), "m.ckpt")
    for line, kind in [
        (f"train {TINY} --data arrays.npz", ".npz file"),
        ("inspect epoch=1.ckpt", "Lightning"),
        (f"predict --ckpt {ckpt} a.heic", "HEIC"),
        ("convert m.tflite", "TFLite"),
    ]:
        done = attempt(line)
        assert done.status and kind in done.err and "damaged" not in done.err, done.err


def test_max_num_batches_counts_as_slim_does():
    records("d/val.tfrecord", [{"image/encoded": jpeg(0), "label": n % 2} for n in range(210)])
    ckpt = torchslim.save(mobilenet(2), "m.ckpt")
    counts = [
        scores(ckpt, "d", f"--max_num_batches 2 {more}")["count"] for more in ("", "--batch_size 8")
    ]
    assert counts == [200, 16]


def test_reports_replace_only_their_own_kind():
    folders("d", ["a", "b"])
    ckpt = torchslim.save(mobilenet(2), "m.ckpt")
    for line, file in (
        (f"eval --ckpt {ckpt} --data d --predictions", "p.csv"),
        ("inspect d --contact_sheet", "s.png"),
    ):
        run(f"{line} {file}")
        run(f"{line} {file}")
        Path(file).write_text("mine")
        assert "--overwrite" in attempt(f"{line} {file}").err and Path(file).read_text() == "mine"
        run(f"{line} {file} --overwrite")


def test_a_live_commands_scratch_file_and_anothers_state_file_stay():
    folders("d", ["a", "b"])
    with scratch(Path("run")) as partial:
        partial.touch()
        os.utime(partial, (0, 0))
        run(f"train {TINY} {ONE_STEP} --data d")
        sweep(Path("run"))
        assert partial.exists()
    Path("theirs").mkdir()
    Path("theirs/checkpoint").write_text('model_checkpoint_path: "cnn.ckpt-9"')
    assert "cnn.ckpt-9" in attempt(f"train {TINY} --data d --train_dir theirs").err


def test_save_refuses_before_it_touches_the_old_file():
    model = mobilenet(3)
    before = dict(torchslim.io.read_checkpoint(torchslim.save(model, "m.ckpt")))
    model.labels = ["one", "too few"]
    with pytest.raises(torchslim.UsageError, match="2 entries for 3"):
        torchslim.save(model, "m.ckpt")
    model.labels, model.Conv2d_0 = None, torch.nn.Conv2d(3, 8, 5, 2, 2)
    with pytest.raises(torchslim.UsageError, match=r"Conv2d_0.*Sequential"):
        torchslim.save(model, "m.ckpt")
    assert_identical("m.ckpt", before)
    torchslim.restore(
        torch.nn.Sequential(model), torchslim.save(torch.nn.Sequential(model), "own.ckpt")
    )


def test_a_head_replaced_by_hand_drops_the_auxiliary_head_of_the_old_classes():
    model = torchslim.create_model("inception_v3", num_classes=3, depth_multiplier=0.125).eval()
    model.Logits.Conv2d_1c_1x1 = torch.nn.Conv2d(model.num_features, 5, 1)
    images = torch.rand(1, 3, 299, 299)
    for name in "m.ckpt", "m.pt":
        assert torch.allclose(
            torchslim.load(torchslim.save(model, name))(images), model(images), atol=1e-6
        )
    assert model.aux_source  # The user's own module is as it was.


def test_what_a_save_would_refuse_stops_the_run_before_its_first_step(monkeypatch):
    folders("d", ["a", "b"])
    monkeypatch.setattr(shutil, "disk_usage", lambda _: shutil._ntuple_diskusage(10**9, 10**9, 9))
    done = attempt(f"train {TINY} {ONE_STEP} --data d")
    assert "MB free" in done.err and "Training to" not in done.err


def test_slims_decay_is_an_option():
    decays = [
        1 - torchslim.create_model("mobilenet_v1_025", **options).Conv2d_0.BatchNorm.momentum
        for options in ({}, {"batch_norm_decay": "slim"}, {"batch_norm_decay": 0.99})
    ]
    assert decays == pytest.approx([0.9, 0.9997, 0.99])
