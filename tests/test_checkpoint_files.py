import itertools
import shutil
import tarfile
import tempfile
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
import reference
from helpers import assert_identical, flip_byte
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays
from reference import tf, tf1
from tensorflow.python.ops import gen_io_ops as io_ops

from torchslim import CheckpointError, TorchslimError
from torchslim.io import read_checkpoint, write_checkpoint
from torchslim.io.records import frame, scan_records

V1_DTYPES = "float32 float64 float16 int8 int16 int32 int64 uint8 uint16 bool complex64 complex128"
V2_DTYPES = f"{V1_DTYPES} uint32 uint64"
SMALL = {"a/weights": np.arange(6, dtype=np.float32).reshape(2, 3), "global_step": np.int64(7)}


def variables(dtypes):
    shapes = arrays.array_shapes(min_dims=0, max_dims=4, min_side=0, max_side=3)
    values = arrays.arrays(st.sampled_from(dtypes.split()), shapes)
    return st.dictionaries(
        st.text("ab/_é.0", min_size=1, max_size=9), values, min_size=1, max_size=5
    )


@given(variables(V2_DTYPES))
def test_v2_agrees_with_tensorflow_both_ways(values):
    assert_identical(reference.write_v2("theirs", values), values)
    assert_identical(reference.read_all(write_checkpoint("ours", values)), values)


@given(variables(V1_DTYPES))
def test_reads_the_v1_that_tensorflow_writes(values):
    assert_identical(reference.write_v1("v1.ckpt", values), values)


def test_strings_and_bfloat16():
    strings = {"text": np.array([[b"", b"a\0"], [b"x" * 300, b"\xff"]], object), "one": b"word"}
    values = {**strings, "half": np.array([1.5, -3], ml_dtypes.bfloat16)}
    expected = {**values, "one": np.array(b"word", object)}
    assert_identical(reference.write_v2("theirs", values), expected)
    ours = reference.read_all(write_checkpoint("ours", values))
    assert_identical({**ours, "one": np.array(ours["one"], object)}, expected)
    assert (
        read_checkpoint(reference.write_v1("v1", strings))["text"].tolist()
        == values["text"].tolist()
    )


def test_an_index_of_many_blocks():
    values = {f"{'long/' * 30}{n}": np.float32(n) for n in range(4000)}
    assert_identical(reference.read_all(write_checkpoint("ours", values)), values)
    assert_identical(reference.write_v1("v1", values), values)


@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize("axis", [0, 1])
def test_partitioned_variables_in_shards(version, axis):
    whole = np.random.default_rng(0).random((200, 130), np.float32)
    Path("run").mkdir()
    config = tf1.ConfigProto(device_count={"CPU": 2})
    with tf.Graph().as_default(), tf1.Session(config=config) as session:
        with tf.device("/cpu:0"):
            parts = tf1.fixed_size_partitioner(3, axis)
            tf1.get_variable("table", initializer=tf.constant(whole), partitioner=parts)
        with tf.device("/cpu:1"):
            tf1.get_variable("other", initializer=whole[0])
        session.run(tf1.global_variables_initializer())
        tf1.train.Saver(sharded=True, write_version=version).save(session, "run/model.ckpt", 5)
    shards = sorted(Path("run").glob("*-of-00002"))
    assert len(shards) == 2
    for path in "run", "run/model.ckpt-5", "run/model.ckpt", shards[1]:
        assert_identical(path, {"table": whole, "other": whole[0]})
    shards[1].unlink()
    with pytest.raises(CheckpointError, match=r"missing|1 of its 2 shards"):
        read_checkpoint("run")


@settings(max_examples=25)
@given(
    st.data(), st.sampled_from([1, 2]), st.sampled_from(["float32", "float64", "int32", "int64"])
)
def test_any_partition_over_any_shards(data, version, dtype):
    whole = data.draw(
        arrays.arrays(
            dtype, arrays.array_shapes(max_dims=3, max_side=200).filter(lambda s: np.prod(s) < 9999)
        )
    )
    axis = data.draw(st.integers(0, whole.ndim - 1))
    cuts = sorted(
        {0, whole.shape[axis], *data.draw(st.lists(st.integers(0, whole.shape[axis]), max_size=3))}
    )
    shard_count, folder = data.draw(st.integers(1, len(cuts) - 1)), Path(tempfile.mkdtemp(dir="."))
    specs, parts = [], []
    for start, stop in itertools.pairwise(cuts):
        extents = (f"{start},{stop - start}" if n == axis else "-" for n in range(whole.ndim))
        specs.append(f"{' '.join(map(str, whole.shape))} {':'.join(extents)}")
        parts.append(whole.take(range(start, stop), axis))
    names = [f"{folder}/m-{n:05d}-of-{shard_count:05d}" for n in range(shard_count)]
    for n, name in enumerate(names):
        own = ["é/w"] * len(specs[n::shard_count]), specs[n::shard_count], parts[n::shard_count]
        (io_ops.save_slices if version == 1 else io_ops.save_v2)(name, *own)
    if version == 2:
        io_ops.merge_v2_checkpoints(names, f"{folder}/m")
    assert_identical(folder / "m", {"é/w": whole})


@given(variables(V2_DTYPES))
def test_reads_the_constants_that_tensorflow_writes(values):
    values = {f"c{n}": array for n, array in enumerate(values.values())}
    with tf.Graph().as_default() as graph:
        for name, array in values.items():
            tf.constant(array, name=name)
    Path("graph.pb").write_bytes(graph.as_graph_def().SerializeToString())
    for name, array in read_checkpoint("graph.pb").items():
        np.testing.assert_array_equal(array, values.pop(name), strict=True)
    assert not values


@given(st.lists(st.binary(max_size=300), min_size=1, max_size=5))
def test_records_agree_with_tensorflow_both_ways(payloads):
    with tf.io.TFRecordWriter("theirs") as writer:
        for payload in payloads:
            writer.write(payload)
    assert [each for _, _, each in scan_records(Path("theirs"), None)] == payloads
    assert b"".join(map(frame, payloads)) == Path("theirs").read_bytes()


def test_a_tf2_object_graph_does_not_get_in_the_way():
    iterator = iter(tf.data.Dataset.range(3))
    tf.train.Checkpoint(v=tf.Variable([1.0, 2.0]), position=iterator).save("tf2/ckpt")
    assert dict(read_checkpoint("tf2"))["v/.ATTRIBUTES/VARIABLE_VALUE"].tolist() == [1, 2]


@pytest.mark.parametrize(
    "name",
    [
        "slim_train_dir/model.ckpt-300",
        "v1_2015/softmax-1000.ckpt",
        "v1_sharded_name/export-00000-of-00001",
        "v2_object_based/variables",
        "v2_snappy_index/variables",
        "v2_two_shards/model.ckpt-10000",
    ],
)
def test_real_checkpoints(real_data, name):
    path = real_data / "checkpoints" / name
    expected = {
        k: np.array(v, object) if isinstance(v, bytes) else v
        for k, v in reference.read_all(path).items()
    }
    assert_identical(path, expected)
    assert_identical(path.parent, expected)


def test_reads_are_lazy():
    write_checkpoint("model.ckpt", SMALL)
    flip_byte(Path("model.ckpt.data-00000-of-00001"), 0)
    checkpoint = read_checkpoint("model.ckpt")
    assert checkpoint["global_step"] == 7
    assert checkpoint.entries["a/weights"].shape == (2, 3)
    with pytest.raises(CheckpointError, match="checksum of a/weights"):
        checkpoint["a/weights"]


@pytest.mark.parametrize("name", ["v1", "v2.index", "v2.data-00000-of-00001"])
def test_any_changed_byte_gives_the_right_values_or_our_error(name):
    reference.write_v1("v1", SMALL), reference.write_v2("v2", SMALL)
    refused = 0
    for position in range(Path(name).stat().st_size):
        flip_byte(Path(name), position, 0x81)
        try:
            assert_identical(name, SMALL)
        except CheckpointError:
            refused += 1
        flip_byte(Path(name), position, 0x81)
    assert refused > Path(name).stat().st_size / 2


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "is empty"),
        (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        (b"<!DOCTYPE html><html>404", "web page"),
        (b"\x01" * 99, "cut short"),
    ],
)
def test_impostors_are_named(content, cause):
    Path("model.ckpt").write_bytes(content)
    with pytest.raises(CheckpointError, match=rf"model\.ckpt.*{cause}"):
        read_checkpoint("model.ckpt")


@pytest.fixture
def run():
    for step in 9, 100, 20:
        reference.write_v2(f"my [run]/model.ckpt-{step}", {"global_step": np.int64(step)})
    Path("my [run]/model.ckpt-9.meta").touch()
    return Path("my [run]")


@pytest.mark.parametrize(
    ("name", "step"),
    [
        ("", 100),
        ("model.ckpt", 100),
        ("model.ckpt-9", 9),
        ("model.ckpt-9.index", 9),
        ("model.ckpt-9.meta", 9),
        ("model.ckpt-9.data-00000-of-00001", 9),
    ],
)
def test_any_path_of_a_checkpoint(run, name, step):
    assert read_checkpoint(run / name)["global_step"] == step


@pytest.mark.parametrize(
    "stated", ["model.ckpt-20", "/home/x/run/model.ckpt-20", r"C:\\Users\\x\\model.ckpt-20"]
)
def test_the_state_file_decides_wherever_it_was_written(run, stated):
    (run / "checkpoint").write_text(f'model_checkpoint_path: "{stated}"\r\n')
    assert (
        read_checkpoint(run)["global_step"]
        == read_checkpoint(run / "checkpoint")["global_step"]
        == 20
    )


def test_a_step_that_is_gone_is_replaced_and_said(run, caplog):
    (run / "checkpoint").write_text('model_checkpoint_path: "model.ckpt-500"')
    assert read_checkpoint(run)["global_step"] == 100
    assert "model.ckpt-500, which is gone. Taking model.ckpt-100" in caplog.text


def test_missing_and_ambiguous_paths(run):
    with pytest.raises(CheckpointError, match=r"That folder has model\.ckpt-9"):
        read_checkpoint(run / "model.ckpt-10")
    reference.write_v1(run / "vgg_16.ckpt", SMALL)
    with pytest.raises(CheckpointError, match="several checkpoints"):
        read_checkpoint(run)


@pytest.mark.parametrize("member", ["inception_v3.ckpt", "./release/ema/inception_v3.ckpt"])
def test_archives(member):
    with tarfile.open("release.tar.gz", "w:gz") as tar:
        tar.add(reference.write_v1("inner", SMALL), member)
    assert_identical("release.tar.gz", SMALL)
    Path("cut.tar.gz").write_bytes(Path("release.tar.gz").read_bytes()[:-20])
    with pytest.raises(CheckpointError, match="cut short"):
        read_checkpoint("cut.tar.gz")


def test_an_archive_cannot_write_outside_its_folder():
    with tarfile.open("bad.tar.gz", "w:gz") as tar:
        tar.add(reference.write_v1("inner", SMALL), "../escaped.ckpt")
    with pytest.raises(CheckpointError, match="outside its folder"):
        read_checkpoint("bad.tar.gz")


def test_the_state_file_follows_our_series_and_no_other():
    for name in "model.ckpt-1", "model.ckpt-2", "other.ckpt":
        write_checkpoint(f"é/{name}", SMALL)
    assert tf.train.latest_checkpoint("é") == "é/model.ckpt-2"
    Path("é/checkpoint").write_text('model_checkpoint_path: "model.ckpt-1"\n')
    write_checkpoint("é/model.ckpt-3", SMALL)
    assert tf.train.latest_checkpoint("é") == "é/model.ckpt-1"


def test_replacing_a_checkpoint_never_shows_a_mixture(monkeypatch):
    new = {"b": np.ones(9)}
    write_checkpoint("out/model.ckpt", SMALL)
    replace, moments = Path.replace, []

    def snapshot(source, target):
        result = replace(source, target)
        moments.append(shutil.copytree("out", f"moment-{len(moments)}"))
        return result

    monkeypatch.setattr(Path, "replace", snapshot)
    write_checkpoint("out/model.ckpt", new)
    assert len(moments) >= 3
    for moment in moments:
        assert_identical(
            reference.read_all(moment), new if "b" in read_checkpoint(moment) else SMALL
        )
    assert sorted(p.name for p in Path("out").iterdir()) == [
        "checkpoint",
        "model.ckpt.data-00000-of-00001",
        "model.ckpt.index",
    ]


def test_a_failed_write_leaves_nothing():
    with pytest.raises(TorchslimError, match="cannot store"):
        write_checkpoint("out/model.ckpt", {**SMALL, "day": np.datetime64("2020-01-01")})
    assert not list(Path("out").iterdir())
