"""Runs that are killed, stopped, damaged, doubled or spread over processes."""

import multiprocessing
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import outputs
import pytest
from goldens import difference
from helpers import assert_identical, flip_byte, python

import torchslim
from torchslim import TorchslimError, TrainingError, fit
from torchslim.io import read_checkpoint, writing
from torchslim.train import run_folder
from torchslim.train.run_folder import RunFolder

pytestmark = pytest.mark.skipif(os.name != "posix", reason="sends POSIX signals")


@pytest.fixture
def flags(small_checkpoint, records):
    given = {"ckpt": small_checkpoint, "data": records, "trainable_scopes": "all", "batch_size": 4}
    return given | {"moving_average_decay": 0.9, "optimizer": "adam", "clone_on_cpu": True}


def command(flags, **more):
    return ["-m", "torchslim", "train", *(f"--{k}={v}" for k, v in (flags | more).items())]


def start(flags, until, **more):
    process = subprocess.Popen(
        [sys.executable, *command(flags, **more)],
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
    )
    assert any(until in line for line in process.stderr)
    return process


@pytest.mark.parametrize("clones", [1, 3])
def test_a_killed_run_ends_bit_identical(flags, clones):
    flags |= {
        "max_number_of_steps": 16 if clones == 1 else 8,
        "save_every_n_steps": 1,
        "num_clones": clones,
        "max_to_keep": 2,
    }
    python(*command(flags, train_dir="whole"))
    for workers, delay in [(2, 0.13), (1, 0.05)] if clones == 1 else [(0, 0.1)]:
        process = start(flags, "Saved", train_dir="killed", num_workers=workers)
        time.sleep(delay)
        os.killpg(process.pid, signal.SIGKILL)
        process.communicate()
    assert "Resuming" in python(*command(flags, train_dir="killed")).stderr
    assert_identical("killed", "whole")


def test_a_kill_at_every_moment_of_a_save_resumes(flags, monkeypatch):
    flags |= {
        "max_number_of_steps": 3,
        "save_every_n_steps": 1,
        "max_to_keep": 1,
        "trainable_scopes": "Logits",
    }
    moments = []

    def snapshot_before(action):
        def wrapped(path, *arguments, **keywords):
            if len(saves) == 2:
                moments.append(shutil.copytree("whole", f"moment-{len(moments)}"))
            return action(path, *arguments, **keywords)

        return wrapped

    saves, save = [], RunFolder.save
    with monkeypatch.context() as patch:
        patch.setattr(RunFolder, "save", lambda *a: saves.append(1) or save(*a))
        patch.setattr(Path, "replace", snapshot_before(Path.replace))
        patch.setattr(Path, "unlink", snapshot_before(Path.unlink))
        fit(**flags, train_dir="whole")
    assert len(moments) > 8
    for moment in moments:
        fit(**flags, train_dir=moment)
        assert_identical(moment, "whole")
        assert sorted(p.name for p in Path(moment).glob("*.data-*")) == sorted(
            p.name for p in Path("whole").glob("*.data-*")
        )


@pytest.mark.parametrize("job", outputs.JOBS)
def test_a_kill_at_every_rename_leaves_the_old_output_or_the_new(job, cli, monkeypatch):
    outputs.write_inputs()
    cli(*outputs.arguments(job, "old"))
    versions, moments = {"old": outputs.content(job, "out")}, []

    def snapshot_after(action):
        def wrapped(*arguments, **keywords):
            result = action(*arguments, **keywords)
            moments.append(shutil.copytree("out", f"moment-{len(moments)}"))
            return result

        return wrapped

    with monkeypatch.context() as patch:
        for name in "replace", "unlink":
            patch.setattr(Path, name, snapshot_after(getattr(Path, name)))
        cli(*outputs.arguments(job, "new"))
    versions["new"] = outputs.content(job, "out")
    seen = [outputs.which(outputs.content(job, moment), versions) for moment in moments]
    assert seen == sorted(seen, reverse=True) and seen[-1] == "new"


@pytest.mark.parametrize("job", outputs.JOBS)
def test_a_write_that_fails_midway_keeps_the_old_output(job, cli):
    import resource

    outputs.write_inputs()
    cli(*outputs.arguments(job, "old"))
    expected, files = outputs.content(job, "out"), sorted(Path("out").rglob("*"))
    limit = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (3000, limit[1]))  # As a full disk does.
    try:
        said = cli(*outputs.arguments(job, "new"), fails=True).err
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limit)
    assert "Cannot write out" in said and "free space" in said
    assert (outputs.content(job, "out"), sorted(Path("out").rglob("*"))) == (expected, files)


def test_what_a_killed_command_left_is_cleared_a_day_later(small_checkpoint):
    abandoned, in_use = Path(".torchslim-a.partial"), Path(".torchslim-b.partial")
    abandoned.mkdir(), in_use.touch()
    os.utime(abandoned, (0, 0))
    torchslim.convert(small_checkpoint, "a.pt")
    assert (abandoned.exists(), in_use.exists()) == (False, True)


@pytest.mark.parametrize(("number", "clones"), [(signal.SIGTERM, 1), (signal.SIGINT, 2)])
def test_a_signal_saves_and_exits(flags, number, clones):
    process = start(
        flags,
        "step 1/",
        train_dir="run",
        max_number_of_steps=9999,
        num_workers=1,
        num_clones=clones,
    )
    os.killpg(process.pid, number)
    said = process.communicate(timeout=60)[1]
    assert process.returncode == 128 + number
    assert f"Stopped at step {read_checkpoint('run')['global_step']}" in said
    assert "Traceback" not in said


def test_a_second_run_is_refused(flags, monkeypatch):
    monkeypatch.setattr(run_folder, "_LOCK_WAIT_SECS", 0.1)
    with RunFolder(Path("run")).claimed(), pytest.raises(TrainingError, match="Another run"):
        fit(**flags, train_dir="run")


@pytest.mark.parametrize(
    ("member", "gone"),
    [
        *((member, gone) for member in ("data-00000-of-00001", "index") for gone in (False, True)),
        ("torchslim.json", False),  # Without it, the index's description serves.
    ],
)
def test_a_damaged_newest_checkpoint_falls_back(flags, cli, member, gone):
    flags |= {"max_number_of_steps": 2, "save_every_n_steps": 1, "train_dir": "run"}
    expected, path = (
        dict(read_checkpoint(fit(**flags).checkpoint)),
        Path(f"run/model.ckpt-2.{member}"),
    )
    path.unlink() if gone else flip_byte(path, path.stat().st_size // 2)
    assert "Falling back to model.ckpt-1" in cli(*command(flags)[2:]).err
    assert_identical("run", expected)


def test_loaders_need_no_fork_and_paths_may_hold_anything(flags, records, monkeypatch):
    flags |= {"max_number_of_steps": 2, "eval_every_n_steps": 0}
    data = shutil.copytree(records, "my données [1]/写真")
    monkeypatch.setattr(
        multiprocessing.context._default_context,
        "_actual_context",
        multiprocessing.get_context("spawn"),
    )
    fit(**flags | {"data": data}, num_workers=1, train_dir="é 100% #1")
    assert_identical("é 100% #1", fit(**flags, num_workers=0, train_dir="plain").checkpoint)


def test_a_full_disk_leaves_the_earlier_checkpoint_whole(flags, monkeypatch):
    expected = dict(
        read_checkpoint(fit(**flags, max_number_of_steps=1, train_dir="run").checkpoint)
    )

    def full(*_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(writing, "_append", full)
    with pytest.raises(TorchslimError, match="No space left"):
        fit(**flags, max_number_of_steps=2, max_to_keep=1, train_dir="run")
    assert_identical("run", expected)


def test_ranks_and_accumulation_give_the_weights_of_the_joined_batch(records):
    model = torchslim.create_model("lenet", num_classes=3, in_channels=3, dropout_keep_prob=1)
    flags = {"ckpt": torchslim.save(model, "start.ckpt"), "data": records, "max_number_of_steps": 5}
    flags |= {"class_weights": "1,2,3", "learning_rate_decay_type": "fixed", "clone_on_cpu": True}
    # With every layer training, this net can magnify rounding to 1e-4 within five steps.
    flags |= {"trainable_scopes": "fc4", "cache_features": False, "learning_rate": 0.001}
    one = fit(**flags, batch_size=8, train_dir="one")
    fit(**flags, batch_size=2, accumulate_steps=4, train_dir="accumulated")
    two = fit(**flags, batch_size=2, accumulate_steps=2, num_clones=2, train_dir="clones")
    fit(**flags | {"max_number_of_steps": 2}, batch_size=8, train_dir="torchrun")
    launcher = [
        "-m",
        "torch.distributed.run",
        "--nproc_per_node=2",
        "--standalone",
        "--local_addr=127.0.0.1",
    ]
    assert (
        python(*launcher, *command(flags, batch_size=4, train_dir="torchrun")).stdout.count(
            "Checkpoint:"
        )
        == 1
    )
    expected = read_checkpoint("one")
    for folder in "accumulated", "clones", "torchrun":
        weights = (name for name in expected if "RMSProp" not in name)
        assert (
            max(difference(read_checkpoint(folder)[name], expected[name]) for name in weights)
            < 1e-5
        )
    assert two.scores.count == 9 and np.array_equal(two.scores.labels, one.scores.labels)
    assert len(list(Path("clones").glob("events.*"))) == 1


def test_when_a_rank_fails_the_job_ends_with_its_error(flags, photos):
    shutil.copytree(photos, "photos")
    Path("photos/red/3.jpg").write_text("not a photo")
    done = python(*command(flags, data="photos", num_clones=2), check=False)
    assert done.returncode == 1
    assert "red/3.jpg" in done.stderr.splitlines()[-1]
    assert "Traceback" not in done.stderr


@pytest.mark.skipif(not Path("/proc/self/task").exists(), reason="finds the clones in /proc")
def test_when_a_rank_is_killed_the_job_ends(flags):
    process = start(flags, "step 1/", num_clones=2, max_number_of_steps=9999, num_workers=0)
    clones = Path(f"/proc/{process.pid}/task/{process.pid}/children").read_text().split()
    os.kill(int(clones[-1]), signal.SIGKILL)
    said = process.communicate(timeout=90)[1]
    assert process.returncode == 1
    assert "SIGKILL" in said
