"""The loader against the preprocessing of one image at a time, and where it runs."""

import multiprocessing
import os
import shutil
from collections import Counter
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
import torch
from goldens import difference
from helpers import picture, python
from PIL import Image

import torchslim
from torchslim.data import Preprocessing, loader, open_dataset, torch_loader
from torchslim.data.adapter import adapt_dataset
from torchslim.data.loader import Loader, LoaderOptions
from torchslim.data.sampling import AUGMENTATION, shuffled_draws
from torchslim.data.transforms import images
from torchslim.runtime import resources
from torchslim.runtime.distributed import DistContext

DEVICE = torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")


def open_loader(data, how, device="cpu", **options):
    options = LoaderOptions(context=DistContext(torch.device(device)), **options)
    return closing(Loader(adapt_dataset(data), how, options))


@pytest.fixture(scope="module")
def odd_images(tmp_path_factory):
    """Tiny, long, large, grey and float images."""
    folder = tmp_path_factory.mktemp("odd") / "all"
    folder.mkdir()
    rng = np.random.default_rng(0)
    for n, size in enumerate([(3, 2), (40, 333), (211, 50), (700, 900), (64, 64), (97, 131)] * 2):
        Image.fromarray(rng.integers(0, 256, (*size, 3), np.uint8)).save(folder / f"{n}.png")
    picture(0, 50, 70).convert("L").save(folder / "grey.png")
    Image.fromarray(rng.random((60, 45), np.float32)).save(folder / "float.tif")
    return open_dataset(folder.parent)


@pytest.mark.parametrize("on_device", [False, True])
@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize(("name", "size"), [("inception", 75), ("vgg", 224), ("cifarnet", 32)])
def test_a_batch_is_its_images_preprocessed(
    odd_images, name, size, training, on_device, monkeypatch
):
    monkeypatch.setattr(loader, "renders_on", lambda _: on_device)
    how = Preprocessing(name, size, training=training)
    draws = [(index, 100 + index) for index in range(len(odd_images))]
    with open_loader(odd_images, how, DEVICE if on_device else "cpu", seed=7, workers=2) as loading:
        batch, _ = loading.load(draws)
    for image, (index, position) in zip(batch.cpu(), draws, strict=True):
        rng = np.random.default_rng([7, AUGMENTATION, position])
        assert difference(image, how(odd_images.sample(index).pixels, rng=rng)) < 1e-5


def epochs(data, count, **options):
    draws = shuffled_draws(len(data), 0, 0, 9, DistContext(torch.device("cpu")))
    with open_loader(data, Preprocessing("inception", 16, training=True), **options) as loading:
        stream = loading.batches(next(draws) for _ in range(count * len(data) // 9))
        return torch.cat([batch for batch, _ in list(stream)])  # All alive at once.


def test_threads_and_the_cache_change_no_value_and_later_epochs_do_not_decode(records, monkeypatch):
    data, decoded, decode = open_dataset(records), Counter(), images.decode
    monkeypatch.setattr(images, "decode", lambda *a: decoded.update([a[0]]) or decode(*a))
    expected = epochs(data, 3, workers=0, reduced_decoding=True)
    assert set(decoded.values()) == {3}
    for workers, room, decodings in (0, 10**6, {1}), (0, 10 * 40 * 48 * 3, {1, 3}), (3, 0, {3}):
        decoded.clear()
        actual = epochs(data, 3, workers=workers, cache_bytes=room, reduced_decoding=True)
        assert torch.equal(actual, expected)
        assert set(decoded.values()) == decodings


def test_reduced_decoding_gives_nearly_the_same_pixels_and_only_in_training():
    Path("large/a").mkdir(parents=True)
    picture(3, 1200, 1600).save("large/a/0.jpg", quality=95)
    data, draws = open_dataset("large"), [(0, position) for position in range(200)]

    def load(training, reduced):
        how = Preprocessing("inception", 64, training=training)
        with open_loader(data, how, reduced_decoding=reduced, cache_bytes=10**8) as loading:
            return loading.load(draws)[0]

    assert torch.equal(load(False, True), load(False, False))
    reduced, whole = load(True, True), load(True, False)
    assert not torch.equal(reduced, whole)
    assert torch.allclose(reduced.mean((0, 2, 3)), whole.mean((0, 2, 3)), atol=0.02)
    assert torch.isclose(reduced.std((2, 3)).mean(), whole.std((2, 3)).mean(), rtol=0.1)


def test_loader_threads_leave_the_callers_thread_count(records):
    program = f"""
import threading, torch, torchslim
torch.set_num_threads(2)
torchslim.evaluate(torchslim.create_model("lenet", num_classes=3), {str(records)!r})
threading.Thread(target=lambda: print(torch.get_num_threads())).start()
print(torch.get_num_threads())"""
    assert python("-c", program).stdout.replace("\n", "") == "22"


@pytest.mark.parametrize("own_transform", [False, True])
def test_no_shared_memory_is_needed(records, own_transform, monkeypatch):
    """Docker's /dev/shm has 64 MB. Here it has none."""

    def refuse(*_, **__):
        raise RuntimeError("unable to allocate shared memory")

    usage = shutil.disk_usage(".")._replace(free=64 << 20)
    monkeypatch.setattr(torch_loader.shutil, "disk_usage", lambda _: usage)
    for name in "_new_shared", "_share_fd_cpu_", "_share_filename_cpu_":
        monkeypatch.setattr(torch.UntypedStorage, name, refuse)
    how = Preprocessing("lenet", 28, channels=1)
    data = open_dataset(records, transform=(lambda image: how(image)) if own_transform else None)
    flags = {"model_name": "lenet", "use_grayscale": True, "max_number_of_steps": 2}
    assert torchslim.fit(None, data, data, num_workers=2, **flags).scores.count == 27


def test_a_script_with_no_main_guard_where_processes_are_spawned(records):
    Path("script.py").write_text(f"""
import multiprocessing, torch, torchslim
from torchslim.data import torch_loader
multiprocessing.set_start_method("spawn", force=True)
torch_loader.core_count = lambda _: 16
print(torchslim.fit(data={str(records)!r}, model_name="lenet", max_number_of_steps=1).step)
data = torch.utils.data.TensorDataset(torch.eye(2), torch.arange(2))
print(torchslim.fit(torch.nn.Linear(2, 2), data, max_number_of_steps=2).step)
""")
    assert python("script.py").stdout.split() == ["1", "2"]


def test_a_process_that_runs_the_script_again_is_told_of_the_guard(records, monkeypatch):
    monkeypatch.setattr(multiprocessing.current_process(), "_inheriting", True, raising=False)
    with pytest.raises(torchslim.UsageError, match="__main__"):
        torchslim.fit(data=records, model_name="lenet")


@pytest.mark.parametrize(
    ("groups", "files", "threads", "expected"),
    [
        ("0::/", {"cpu.max": "max 100000"}, "", 64),
        ("0::/pod/box", {"pod/cpu.max": "250000 100000", "pod/box/cpu.max": "max 100000"}, "", 3),
        ("2:cpu,cpuacct:/gone", {"cpu,cpuacct/cpu.cfs_quota_us": "400000"}, "", 4),
        ("1:cpu:/", {"cpu/cpu.cfs_quota_us": "-1"}, "6", 6),
        ("0::/", {"cpu.max": "200000 100000"}, "8,2", 2),
    ],
)
def test_threads_keep_to_the_quota_and_omp_num_threads(
    groups, files, threads, expected, monkeypatch
):
    files |= {name.replace("quota", "period"): "100000" for name in files if "quota" in name}
    for name, text in (files | {"own": groups}).items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(f"{text}\n")
    monkeypatch.setattr(resources, "_CGROUPS", Path())
    monkeypatch.setattr(resources, "_OWN_CGROUPS", Path("own"))
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64), raising=False)
    monkeypatch.setenv("OMP_NUM_THREADS", threads)
    assert resources.core_count() == expected
