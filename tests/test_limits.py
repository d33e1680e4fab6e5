"""Small files that ask for a great deal are refused quickly, and changed files never crash."""

import gzip
import io
import itertools
import random
import struct
import sys
import tarfile
import zipfile
import zlib
from pathlib import Path

import fuzzing
import pytest
from fuzzing import TARGETS, graph, put, shape
from helpers import encoded, python

from torchslim import TorchslimError, limits
from torchslim.io import protos
from torchslim.io.crc import masked_crc
from torchslim.io.example import serialize_example
from torchslim.io.records import frame
from torchslim.io.table import encode_table

# Opens each path under a cap on memory and on processor time, and prints the error.
CAPPED = """
import resource, sys, torchslim.data, torchslim.weights.loading, torchslim.weights.foreign
mapped = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (mapped + (1 << 30),) * 2)
for path in sys.argv[1:]:
    resource.setrlimit(resource.RLIMIT_CPU, (int(resource.getrusage(0).ru_utime) + 20, -1))
    try:
        if path.endswith((".tfrecord", ".csv", ".yaml", ".xml")):
            torchslim.data.open_dataset(path)[0]
        else:
            dict(torchslim.weights.source.open_weights(path).arrays)
    except torchslim.TorchslimError as error:
        print(path, str(error).replace("\\n", " "))
"""


def bundle(name, **entry):
    header = protos.BundleHeader(num_shards=1).SerializeToString()
    record = protos.BundleEntry(dtype=1, **entry).SerializeToString()
    put(f"{name}.data-00000-of-00001", bytes(8))
    return put(f"{name}.index", encode_table([(b"", header), (b"w", record)]))


def sparse(name, size, head=b""):
    with Path(name).open("wb") as file:
        file.write(head)
        file.truncate(size)
    return Path(name)


def tar_header(**fields):
    member = tarfile.TarInfo("model.ckpt")
    for name, value in fields.items():
        setattr(member, name, value)
    return member.tobuf(tarfile.GNU_FORMAT)


def png_header(side):
    chunk = b"IHDR" + struct.pack(">2I5B", side, side, 8, 2, 0, 0, 0)
    head = b"\x89PNG\r\n\x1a\n\0\0\0\r" + chunk + struct.pack(">I", zlib.crc32(chunk))
    return head + b"\0\0\0\0IDAT"


def changed_tiff(old, new):
    return encoded(fuzzing.IMAGE, "TIFF").replace(old, new)


def zip_bomb():
    with zipfile.ZipFile(packed := io.BytesIO(), "w") as archive:
        archive.writestr("a/data.pkl", b"")
        archive.filelist[0].file_size = 1 << 40
    return packed.getvalue()


@pytest.mark.skipif(sys.platform != "linux", reason="sets its caps with Linux's calls")
def test_past_a_limit_the_refusal_is_quick_and_small():
    length = struct.pack("<Q", limits.RECORD_BYTES + 1)
    header = length + struct.pack("<I", masked_crc(length))
    put("huge.png", png_header(13_000)), sparse("long.png", limits.RECORD_BYTES + 1)
    many = [(b"%d" % n, b"") for n in range(limits.TENSORS + 1)]
    zeros = gzip.compress(bytes(1 << 24))
    laughs = "".join(f'<!ENTITY e{n + 1} "{f"&e{n};" * 10}">' for n in range(10))
    cases = {
        bundle("size", shape=shape(1 << 30), size=1 << 32): "cut short",
        bundle("wide", shape=shape(1 << 20, 1 << 20), size=8): "more than 64 GiB",
        bundle("hollow", shape=shape(0, 1 << 62, 1 << 62)): "more than 64 GiB",
        bundle("rank", shape=shape(*[1] * 99), size=4): "more than 32 dimensions",
        put("many.index", encode_table(many)): "more than 500,000 tensors",
        put("name.index", encode_table([(b"x" * 9999, b"")])): "more than 2,048 bytes",
        put("fill.pb", graph({"dtype": 1, "tensor_shape": shape(1 << 32)})): "repeated",
        sparse("long.pb", 3 << 30): "over the limit",
        put("short.tfrecord", header): "cut short",
        sparse("long.tfrecord", limits.RECORD_BYTES + 17, header): "larger than the limit",
        put("bomb.tfrecord", gzip.compress(frame(b"")) + zeros * 200): "unpacks to over",
        put("bomb.tar.gz", gzip.compress(tar_header(size=1 << 40))): "unpacks to over",
        put("header.tar", tar_header(size=1 << 32, type=tarfile.XHDTYPE)): "not a tar archive",
        put("bomb.pt", zip_bomb()): "unpacks to over",
        put("header.safetensors", struct.pack("<Q", 1 << 40) + b"{}"): "not a safetensors file",
        put("pixels.csv", b"huge.png,1"): "150,000,000 pixels",
        put("image.csv", b"long.png,1"): "over the limit",
        sparse("long.csv", limits.RECORD_BYTES + 1): "over the limit",
        put("line.csv", b"a.png" + b" " * 99_999 + b",1"): "10,000 characters",
        put("deep.yaml", b"[" * 200_000): "nest",
        put("alias.yaml", b"- &a {path: a.png}\n- *a"): "alias",
        put("laughs.xml", f'<!DOCTYPE a [<!ENTITY e0 "ha">{laughs}]><a>&e10;</a>'.encode()): "VOC",
    }
    said = dict(line.split(" ", 1) for line in python("-c", CAPPED, *cases).stdout.splitlines())
    for path, cause in cases.items():
        assert cause in said[str(path)]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", TARGETS)
def test_changed_files_are_read_or_refused(name):
    target, chance = TARGETS[name], random.Random(0)
    with fuzzing.without_checksums():
        seeds = target.seeds()
        assert all(fuzzing.attempt(target, seed) for seed in seeds)
        inputs = [fuzzing.changed(chance.choice(seeds), chance) for _ in range(150)]
        outcomes = {fuzzing.attempt(target, data) for data in inputs}
    assert outcomes == {True, False} or name == "state"  # A bad state file counts as none.


@pytest.mark.parametrize(
    ("name", "data"),
    [
        ("names", b"\2" + b"[" * 2000),
        ("names", b"\0" + b"0:a\n1:b\n" + b"9" * 5000 + b":c"),
        ("names", b"\0" + b"0 a\n1 b\n" + b"9" * 5000 + b" c"),
        ("names", b"\0" + b"9" * 5000 + b" a,1\nb,1"),
        ("lists", b"\\\\host\\a.png 1"),
        ("lists", b"b.png,1\n\x0c"),
        ("lists", b"a" * 300 + b".png,1"),
        ("annotations", b"\0" + fuzzing.VOC.replace(b"a.png", b"a" * 300)),
        ("annotations", b"\1" + fuzzing.BOSCH.replace(b"off", b"9" * 5000).replace(b"a.p", b"b.p")),
        (
            "images",
            changed_tiff(b"\x01\x01\x04\0\1\0\0\0\x08\0", b"\x01\x01\x04\0\1\0\0\0\x08\xff"),
        ),
        ("images", changed_tiff(b"\x11\x01\x04\0", b"\x11\x01\x05\0")),
        ("archive", b"\x5d\xff\xff\xff\xff" + bytes(99)),
        ("archive", tar_header(size=1 << 36, type=tarfile.GNUTYPE_LONGNAME)),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_fuzzing_found(name, data):
    TARGETS[name].seeds()
    with pytest.raises(TorchslimError):
        TARGETS[name].read(data)


@pytest.mark.parametrize("example", fuzzing.record_examples(), ids=lambda keys: min(keys))
def test_any_feature_may_hold_anything(example):
    """Fuzzing found two of these. The odd record comes first, last, or alone."""
    good, outcomes = frame(serialize_example(example)), set()
    kinds = {"byte": b"ab", "int": 3, "float": 0.5}
    for key, kind, count in itertools.product(
        [*example, "image/object/class/text"], kinds, [0, 1, 4]
    ):
        odd = frame(serialize_example({**example, key: ([kinds[kind]] * count, kind)}))
        for data in odd, odd + good, good + odd:
            outcomes.add(fuzzing.attempt(TARGETS["records"], data))
    assert outcomes == {True, False}
