import csv
import io
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import reference
import safetensors.numpy
import torch
from goldens import difference

import torchslim


@pytest.fixture
def predict(cli, small_checkpoint):
    return lambda *words, **how: cli("predict", "--ckpt", small_checkpoint, *words, **how)


def lines(printed):
    return [json.loads(line) for line in printed.out.splitlines()]


@torch.no_grad()
def outputs(checkpoint, files, **options):
    model = torchslim.load(checkpoint, **options)
    return model(torch.stack([model.transform(file) for file in files]))


def test_files_folders_and_records_in_the_order_given(predict, small_checkpoint, photos):
    reds, blue = sorted(map(str, photos.glob("red/*"))), str(photos / "blue/0.jpg")
    # With no feature that is plainly the label.
    examples = [{"image/encoded": Path(file).read_bytes(), "a": 1, "b": 2} for file in reds[:3]]
    reference.write_records(Path("x.tfrecord"), examples)
    results = lines(predict(blue, "x.tfrecord", photos / "red", "--json", "--batch_size=5"))
    records = [f"record {n} of x.tfrecord" for n in range(3)]
    assert [each["file"] for each in results] == [blue, *records, *reds]
    expected = outputs(small_checkpoint, [blue, *reds[:3], *reds]).softmax(1).topk(5)
    assert [each["ids"] for each in results] == expected.indices.tolist()
    assert difference([each["probabilities"] for each in results], expected.values) < 1e-4


def test_a_dataset_whole_or_by_split(predict, records, photos):
    assert len(lines(predict(records, "--json"))) == len(lines(predict(photos, "--json"))) == 36
    assert len(lines(predict("--data", records, "--dataset_split_name=validation", "--json"))) == 9


def test_csv_and_json_files(predict, photos):
    shutil.copy(photos / "red/0.jpg", "=cmd.jpg")
    files = "=cmd.jpg", photos / "red/1.jpg", "--top_k=2"
    expected = lines(predict(*files, "--json"))
    for name in "a.csv", "a.json", "a.jsonl":
        predict(*files, "--output", name)
    assert json.loads(Path("a.json").read_text()) == expected
    assert list(map(json.loads, Path("a.jsonl").read_text().splitlines())) == expected
    assert predict(*files, "--csv").out == Path("a.csv").read_text()
    row = next(csv.DictReader(io.StringIO(Path("a.csv").read_text())))
    assert (row["file"], int(row["id_2"])) == ("'=cmd.jpg", expected[0]["ids"][1])


@pytest.mark.parametrize("name", ["f.npy", "f.safetensors"])
def test_features(predict, small_checkpoint, photos, name):
    predict(photos, "--end_point=Conv2d_3_pointwise", "--output", name)
    actual = np.load(name) if name == "f.npy" else safetensors.numpy.load_file(name)["features"]
    files = [row["file"] for row in csv.DictReader(io.StringIO(Path(f"{name}.csv").read_text()))]
    expected = outputs(small_checkpoint, files, final_endpoint="Conv2d_3_pointwise")
    assert len(files) == 36 and difference(actual, expected) < 1e-5


def test_a_bad_image_leaves_no_output_or_is_skipped(predict, photos):
    shutil.copytree(photos / "red", "red")
    Path("red/9.jpg").write_text("<html>")
    for flags in ["--output=a.csv"], ["--output=a.npy", "--end_point=Logits"]:
        assert "red/9.jpg: it is a web page" in predict("red", *flags, fails=True).err
    assert [path.name for path in Path().iterdir()] == ["red"]
    assert len(lines(predict("red", "--json", "--skip_bad_records"))) == 11


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--end_point=Logits"], ".npy or .safetensors"),
        (["--output=a.npy"], ".csv or .json"),
        (["--end_point=Logit", "--output=a.npy"], "Did you mean Logits"),
        (["missing.jpg"], "nothing at missing.jpg"),
    ],
)
def test_mistakes(predict, photos, flags, message):
    assert message in predict(photos / "red", *flags, fails=True).err


def test_predictions_are_probabilities_and_replace_nothing_unasked(predict, photos):
    Path("photos").mkdir(), Path("photos/red").symlink_to(photos / "red")
    Path("photos/loop").symlink_to(Path("photos").absolute())
    flags = "photos", "--end_point=Predictions", "--output=p.npy"
    predict(*flags)
    assert np.allclose(np.load("p.npy").sum(1), np.ones(12))
    assert "--overwrite" in predict(*flags, fails=True).err
