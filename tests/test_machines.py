"""Jobs that span machines, each with a cache of its own."""

import errno
import gzip
import os
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import pytest
from helpers import assert_identical

import torchslim

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="uses Linux's networking")

FLAGS = {"model_name": "lenet", "max_number_of_steps": 3, "batch_size": 2, "clone_on_cpu": True}
TRAIN = ["-m", "torchslim", "train", *(f"--{name}={value}" for name, value in FLAGS.items())]
ADDRESSES = "10.213.0.1", "10.213.0.2"


def run_together(commands, environments):
    machines = [
        subprocess.Popen(
            list(map(str, command)),
            env=os.environ | {"TORCHSLIM_CACHE": f"cache-{number}"} | environment,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        for number, (command, environment) in enumerate(zip(commands, environments, strict=True))
    ]
    try:
        said = [machine.communicate(timeout=200)[0] for machine in machines]
    finally:
        for machine in machines:
            machine.kill()
    assert [machine.returncode for machine in machines] == [0, 0], "\n".join(said)
    return said


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return str(server.getsockname()[1])


def test_a_rank_for_each_machine_and_clones_on_each(records):
    """As Kubeflow starts a job. Each machine unpacks the data once, in its first clone."""
    Path("data").mkdir()
    for file in records.glob("*.tfrecord"):
        Path("data", file.name).write_bytes(gzip.compress(file.read_bytes()))
    Path("hook").mkdir()
    Path("hook/sitecustomize.py").write_text("""
import os
from torchslim.io import compression
unpack = compression._unpack
def noted(path, *rest, **more):
    print("unpacked", path.name.split("_")[1], "on rank", os.environ["RANK"], flush=True)
    unpack(path, *rest, **more)
compression._unpack = noted
""")
    shared = {"WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}
    command = [sys.executable, *TRAIN, "--data=data", "--train_dir=run", "--num_clones=2"]
    said = run_together([command] * 2, [shared | {"RANK": n, "PYTHONPATH": "hook"} for n in "01"])
    assert "8 images a step" in said[0] and "on 4 x cpu" in said[0] and "on 9 images" in said[0]
    unpacked = [line for text in said for line in text.splitlines() if "unpacked train" in line]
    assert unpacked == ["unpacked train on rank 0", "unpacked train on rank 2"]


@pytest.fixture
def two_hosts():
    """Two network namespaces joined by one link. In each, the host's name resolves to nothing
    that the other can reach."""
    names = [f"torchslim-{os.getpid()}-{number}" for number in range(2)]

    def ip(*words):
        return subprocess.run(["ip", *words], capture_output=True).returncode == 0

    try:
        if not (shutil.which("ip") and all(ip("netns", "add", name) for name in names)):
            pytest.skip("needs iproute2, and the right to make network namespaces")
        ends = ["link0", "netns", names[0], "type", "veth", "peer", "link0", "netns", names[1]]
        assert ip("link", "add", *ends)
        for name, address in zip(names, ADDRESSES, strict=True):
            assert ip("-n", name, "address", "add", f"{address}/24", "dev", "link0")
            assert all(ip("-n", name, "link", "set", link, "up") for link in ("lo", "link0"))
        yield [["ip", "netns", "exec", name] for name in names]
    finally:
        for name in names if shutil.which("ip") else ():
            ip("netns", "delete", name)


def test_two_torchrun_agents_on_two_hosts(two_hosts, records):
    agent = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2", "--nproc_per_node=1"]
    masters = "127.0.0.1", ADDRESSES[0]  # As when the master's name resolves to loopback there.
    commands = [
        [
            *host,
            *agent,
            f"--node_rank={n}",
            f"--master_addr={masters[n]}",
            *TRAIN,
            f"--data={records}",
            "--train_dir=run",
        ]
        for n, host in enumerate(two_hosts)
    ]
    said = run_together(commands, [{"OMP_NUM_THREADS": "1"}] * 2)
    assert "on 2 x cpu" in said[0] and "Checkpoint: run/model.ckpt-3" in said[0]
    assert all(list(Path(f"cache-{number}/indexes").iterdir()) for number in range(2))


def test_a_launcher_and_num_clones_must_agree(records, monkeypatch):
    for name, value in {"RANK": "0", "WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2"}.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(torchslim.UsageError, match="started 2 processes"):
        torchslim.fit(data=records, num_clones=4, **FLAGS)


@pytest.mark.parametrize("code", [errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP, errno.EPERM])
def test_a_file_system_that_refuses_flock(records, code, monkeypatch):
    def refuse(*_):
        raise OSError(code, os.strerror(code))

    expected = torchslim.fit(data=records, train_dir="locked", **FLAGS)
    monkeypatch.setattr("fcntl.flock", refuse)
    assert_identical(
        torchslim.fit(data=records, train_dir="run", **FLAGS).checkpoint, expected.checkpoint
    )
