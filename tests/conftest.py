import functools
import gc
import http.server
import importlib.util
import os
import threading
from pathlib import Path

import numpy as np
import pytest
import torch
from goldens import fill_synthetic
from helpers import write_class_folders
from hypothesis import settings

import torchslim
from torchslim import cli as commands

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # Runs the kernels on the CPU.

if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)
    os.environ["OMP_NUM_THREADS"] = "1"


gc.set_threshold(100_000)  # As the commands do. Sweeping torch's and TensorFlow's objects is slow.


def pytest_collection_finish():
    gc.freeze()


def pytest_sessionfinish():
    gc.unfreeze()  # Or Triton would report each of its objects as a leak.


def pytest_addoption(parser):
    parser.addoption("--whole-zoo", action="store_true", help="export every net in every format")


# Those that have no wheels for the newest Python, and are not installed.
MISSING = [name for name in ("tensorflow", "onnxruntime") if importlib.util.find_spec(name) is None]


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector):
    """Skips the files that import a missing package."""
    report = yield
    for name in MISSING:
        if report.failed and f"named '{name}'" in report.longreprtext:
            report.outcome, report.longrepr = "skipped", (str(collector.path), 1, f"needs {name}")
    return report


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call():
    """Skips the tests in which a command asks for one."""
    try:
        return (yield)
    except (torchslim.TorchslimError, AssertionError) as error:
        for name in MISSING:
            if f"needs {name}" in str(error):
                pytest.skip(f"needs {name}")
        raise


@pytest.fixture(autouse=True)
def own_folders(tmp_path, tmp_path_factory, monkeypatch):
    monkeypatch.setenv("TORCHSLIM_CACHE", str(tmp_path_factory.mktemp("cache")))
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)
    np.random.seed(0)
    yield
    for path in tmp_path.rglob("*"):  # The zoo's checkpoints add up to many gigabytes.
        if path.is_file() and path.stat().st_size > 10_000_000:
            path.unlink()


@pytest.fixture(scope="session")
def real_data():
    """Checkpoints, records and photos that other people wrote. They are not in the repository."""
    if not os.environ.get("TORCHSLIM_TEST_DATA"):
        pytest.skip("TORCHSLIM_TEST_DATA is not set")
    return Path(os.environ["TORCHSLIM_TEST_DATA"])


@pytest.fixture(scope="session")
def photos(tmp_path_factory):
    """Class folders of red, green and blue pictures."""
    return write_class_folders(tmp_path_factory.mktemp("photos") / "colours")


@pytest.fixture(scope="session")
def records(photos, tmp_path_factory):
    """Those as TFRecords: 27 to train on and 9 held out."""
    folder = tmp_path_factory.mktemp("records")
    torchslim.data.build_dataset(photos, folder, validation_fraction=0.25)
    return folder


@pytest.fixture(scope="session")
def small_checkpoint(tmp_path_factory):
    """A narrow MobileNet with 7 classes, at 32 pixels."""
    model = torchslim.create_model("mobilenet_v1_025", num_classes=7, image_size=32)
    return torchslim.save(fill_synthetic(model), tmp_path_factory.mktemp("small") / "small.ckpt")


@pytest.fixture
def cli(capsys):
    """Runs a command in this process, checks its exit status, and returns what it printed."""

    def run(*arguments, fails=False):
        capsys.readouterr()
        status = commands.run([str(argument) for argument in arguments])
        printed = capsys.readouterr()
        assert bool(status) == fails, printed.err
        return printed

    return run


@pytest.fixture
def mirror(monkeypatch):
    """A folder that a loopback server serves in place of the real hosts."""
    Path("served").mkdir()
    handler = functools.partial(
        http.server.SimpleHTTPRequestHandler, directory=Path("served").absolute()
    )
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        monkeypatch.setenv("TORCHSLIM_MIRROR", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        yield Path("served")
        server.shutdown()
