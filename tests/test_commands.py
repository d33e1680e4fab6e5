import csv
import json
import shutil
import threading
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import flip_byte, python
from PIL import Image

import torchslim
from torchslim.cli import COMMANDS
from torchslim.cli.flags import Flags
from torchslim.data import open_dataset
from torchslim.settings.train import TrainSettings

SLIM_TRAIN_FLAGS = """--master= --train_dir=run --num_clones=1 --worker_replicas=1
--clone_on_cpu=False
--num_ps_tasks=0 --num_readers=4 --num_preprocessing_threads=1 --log_every_n_steps=10
--save_summaries_secs=600 --save_interval_secs=600 --task=0 --weight_decay=0.00004
--optimizer=rmsprop --adadelta_rho=0.95 --adagrad_initial_accumulator_value=0.1 --adam_beta1=0.9
--adam_beta2=0.999 --opt_epsilon=1.0 --ftrl_learning_rate_power=-0.5 --ftrl_l1=0 --ftrl_l2=0
--ftrl_initial_accumulator_value=0.1 --momentum=0.9 --rmsprop_momentum=0.9 --rmsprop_decay=0.9
--quantize_delay=-1 --learning_rate_decay_type=polynomial --learning_rate=0.01 --warmup_epochs=0.5
--end_learning_rate=0.0001 --label_smoothing=0.1 --learning_rate_decay_factor=0.94
--num_epochs_per_decay=2 --sync_replicas --replicas_to_aggregate=2 --moving_average_decay=0.9
--dataset_name=colours --dataset_split_name=train --labels_offset=0 --model_name=cifarnet
--preprocessing_name=lenet --batch_size=2 --train_image_size=16 --max_number_of_steps=2
--use_grayscale=True --checkpoint_exclude_scopes= --trainable_scopes= --noignore_missing_vars
--alsologtostderr"""
SLIM_EVAL_FLAGS = """--batch_size=4 --max_num_batches=2 --master= --checkpoint_path=run
--eval_dir=run --labels_offset=0
--num_preprocessing_threads=1 --dataset_name=colours --dataset_split_name=validation
--model_name=cifarnet --preprocessing_name=lenet --moving_average_decay=0.9 --eval_image_size=16
--quantize=False --use_grayscale --alsologtostderr"""


@pytest.fixture(scope="module")
def trained(records, tmp_path_factory):
    folder = tmp_path_factory.mktemp("trained")
    flags = {
        "image_size": 24,
        "max_number_of_steps": 30,
        "moving_average_decay": 0.9,
        "batch_size": 8,
    }
    return torchslim.fit(data=records, model_name="lenet", train_dir=folder, **flags)


def test_every_flag_of_slims_scripts(cli, records):
    said = cli("train", f"--dataset_dir={records}", *SLIM_TRAIN_FLAGS.split()).err
    assert said.count("Ignoring --alsologtostderr, --master, --num_ps_tasks") == 1
    assert "4 images a step" in said
    assert (
        json.loads(cli("eval", f"--dataset_dir={records}", *SLIM_EVAL_FLAGS.split(), "--json").out)[
            "count"
        ]
        == 8
    )


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        ("--batch_size=3 --learning-rate 0.5", {"batch_size": 3, "learning_rate": 0.5}),
        (
            "-batch_size 3 --ftrl_learning_rate_power -5e-1",
            {"batch_size": 3, "ftrl_learning_rate_power": -0.5},
        ),
        (
            "--clone_on_cpu --strict_slim=True --histograms false",
            {"clone_on_cpu": True, "strict_slim": True, "histograms": False},
        ),
        (
            "--nofast_mode --no-clone-on-cpu --checkpoint-path a-b",
            {"fast_mode": False, "clone_on_cpu": False, "ckpt": "a-b"},
        ),
        ("--flagfile=flags.txt --seed=2", {"seed": 2, "data": "my photos"}),
    ],
)
def test_spellings(words, expected):
    Path("flags.txt").write_text("# Defaults\n--seed=1\n--data=my photos\n")
    flags = Flags("train", "", words.split())
    flags.add_settings(TrainSettings)
    assert flags.parse() == expected


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("trian", "Did you mean train?"),
        ("train --learning_rat=1", "Did you mean --learning_rate?"),
        ("train --batch_size=0", "at least 1"),
        ("train --batch_size=many", "invalid int"),
        ("train --optimizer=adamw", "Did you mean adam?"),
        ("train --quantize_delay=100", "not supported"),
        ("train --ckpt", "needs a value"),
        ("train", "--data"),
        ("train --ckpt gone.ckpt", "no checkpoint at gone.ckpt"),
        ("train --data gone", "nothing at gone"),
        ("train --data .", "no labelled images"),
        ("eval --data .", "--ckpt"),
        ("predict --ckpt gone.pt a.jpg", "Cannot read gone.pt"),
        ("convert gone.ckpt", "no checkpoint"),
        ("dataset gone out", "nothing at gone"),
        ("inspect gone", "nothing at gone"),
    ],
)
def test_a_mistake_is_one_message_and_leaves_nothing(cli, words, message):
    printed = cli(*words.split(), fails=True)
    assert message in printed.err
    assert (printed.out, printed.err.count("\n"), list(Path().iterdir())) == ("", 1, [])


def test_help_and_inspecting_a_checkpoint_import_no_torch(small_checkpoint):
    program = f"""
import contextlib, sys
from torchslim.cli import main
helps = [[name, "--help"] for name in {[*COMMANDS]}]
for words in [["--help"], ["inspect", {str(small_checkpoint)!r}], *helps]:
    with contextlib.suppress(SystemExit):
        main(words)
assert "torch" not in sys.modules"""
    assert "mobilenet_v1_025 with 7 classes" in python("-c", program).stdout


def test_eval_counts_each_record_once_with_the_runs_own_settings(cli, trained, records):
    printed = cli(
        "eval", "--ckpt", trained.checkpoint.parent, "--data", records, "--batch_size=4", "--json"
    )
    assert all(
        words in printed.err for words in ("validation split", "at 24 pixels", "moving averages")
    )
    model = torchslim.load(trained.checkpoint)
    right = [
        model(image[None]).argmax() == label
        for image, label in open_dataset(records, None, model.transform)
    ]
    result = json.loads(printed.out)
    assert (result["count"], result["recall_5"]) == (9, 1)
    assert result["accuracy"] == np.mean(right) == trained.scores.accuracy > 0.8


def test_eval_reports_match_their_definitions():
    logits = torch.tensor(
        [
            [9.0, 1, 2, 3, 4, 5, 6],
            [9, 1, 2, 3, 4, 5, 6],
            [1, 9, 2, 3, 4, 5, 6],
            [9, 8, 2, 3, 4, 5, 6],
        ]
    )
    data = torch.utils.data.TensorDataset(logits, torch.tensor([0, 1, 1, 1]))
    scores = torchslim.evaluate(torch.nn.Identity(), data, batch_size=3)
    assert (scores.accuracy, scores.recall_5) == (0.5, 0.75)
    assert [(c["precision"], c["recall"]) for c in scores.per_class()[:3]] == [
        (1 / 3, 1),
        (1, 1 / 3),
        (None, None),
    ]
    assert scores.confusion()[:2, :2].tolist() == [[1, 0], [2, 1]]


def test_eval_matches_classes_by_name_and_writes_reports(cli, trained, photos):
    Path("list.csv").write_text("".join(f"{p},{p.parent.name}\n" for p in photos.glob("*/0.jpg")))
    Path("labels.txt").write_text("0:Red\n1:blue\n2:green\n")
    printed = cli(
        "eval",
        "--ckpt",
        trained.checkpoint,
        "--data=list.csv",
        "--eval_dir=out",
        "--predictions=p.csv",
    )
    assert ["red", "0", "0", "1"] in map(str.split, printed.out.splitlines())
    rows = list(csv.DictReader(Path("p.csv").read_text().splitlines()))
    assert [row["prediction"] for row in rows] == [Path(row["image"]).parent.name for row in rows]
    assert Image.open("out/confusion-30.png").width > 100


def test_eval_refuses_another_datasets_classes(cli, trained, small_checkpoint, photos):
    assert (
        "Fine-tune it" in cli("eval", "--ckpt", small_checkpoint, "--data", photos, fails=True).err
    )
    shutil.copytree(photos / "red", "other/rust"), shutil.copytree(photos / "blue", "other/blue")
    assert "rust" in cli("eval", "--ckpt", trained.checkpoint, "--data=other", fails=True).err


def test_names_stay_text_in_spreadsheets_and_terminals(cli, photos):
    shutil.copytree(photos / "red", "data/=cmd()"), shutil.copytree(photos / "blue", "data/\x1b[2J")
    torchslim.fit(data="data", model_name="lenet", train_dir="run", max_number_of_steps=1)
    printed = cli(
        "eval", "--ckpt=run", "--data=data", "--predictions=p.csv", "--confusion_matrix=c.csv"
    )
    assert "\x1b" not in printed.out + printed.err
    for name in "p.csv", "c.csv":
        assert ",'=cmd()" in Path(name).read_text() and ",=cmd" not in Path(name).read_text()


def test_watch_follows_a_folder(cli, trained, records):
    model = torchslim.load(trained.checkpoint)
    torchslim.save(model, "run/model.ckpt-1")
    threading.Timer(1.5, torchslim.save, [model, Path("run/model.ckpt-2").absolute()]).start()
    lines = cli(
        "eval", "--ckpt=run", "--data", records, "--watch", "--timeout=3", "--json"
    ).out.splitlines()
    assert json.loads(lines[-1])["checkpoint"] == "run/model.ckpt-2"
    assert len({json.loads(line)["checkpoint"] for line in lines}) == len(lines)


def test_predict(cli, trained, photos):
    files = [photos / "red/0.jpg", photos / "blue/0.jpg"]
    results = [
        json.loads(line)
        for line in cli("predict", "--json", *files, "--ckpt", trained.checkpoint).out.splitlines()
    ]
    assert [(r["file"], r["ids"][0], r["labels"][0]) for r in results] == [
        (str(files[0]), 2, "red"),
        (str(files[1]), 0, "blue"),
    ]
    assert sum(results[0]["probabilities"]) == pytest.approx(1)


@pytest.mark.parametrize("classes", [1000, 1001])
def test_predict_takes_imagenets_names(cli, photos, classes):
    model = torchslim.create_model("lenet", num_classes=classes)
    model.fc4.bias.data[classes - 15] = 1000
    ckpt = torchslim.save(model, "a.pt")
    printed = cli("predict", "--ckpt", ckpt, photos / "red/0.jpg", "--labels=imagenet").out
    assert printed.splitlines()[1].split() == ["100.00%", str(classes - 15), "daisy"]


def test_inspect_a_run(cli, trained):
    printed = cli("inspect", trained.checkpoint.parent, "--variables", "--check").out
    for fact in (
        "lenet with 3 classes",
        "blue, green, red",
        "lenet at 24",
        "RMSProp (16)",
        "LeNet/fc4/weights",
        "whole",
    ):
        assert fact in printed


def test_inspect_a_dataset(cli, records, photos):
    printed = cli(
        "inspect",
        records,
        "--contact_sheet=s.png",
        "--preprocessing_name=vgg_16",
        "--augment",
        "--count=4",
    ).out
    for fact in "train: 27 images, 3 classes", "image/class/label", "height 40, width 48":
        assert fact in printed
    assert ["2", "red", "9", "3"] in map(str.split, printed.splitlines())
    assert Image.open("s.png").size == (400, 440)
    flip_byte(shutil.copytree(photos, Path("photos")) / "red/7.jpg", 0)
    assert "7.jpg" in cli("inspect", "photos", "--check", fails=True).err


def test_reports_never_replace_an_input(cli, trained, photos):
    image = shutil.copytree(photos, Path("photos")) / "red/0.jpg"
    Path("list.csv").write_text(f"{image},red")
    cli(
        "eval",
        "--ckpt",
        trained.checkpoint,
        "--data=list.csv",
        "--predictions=list.csv",
        fails=True,
    )
    cli("inspect", "photos", "--contact_sheet", image, fails=True)
    assert Path("list.csv").read_text() == f"{image},red"
    assert image.read_bytes() == (photos / "red/0.jpg").read_bytes()
