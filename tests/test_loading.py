import json
import pickle
from pathlib import Path

import numpy as np
import pytest
import reference
import safetensors.torch
import torch
from goldens import difference, fill_synthetic, golden, golden_arrays, slim_arrays, synthetic
from helpers import assert_identical, flip_byte, python

from torchslim import CheckpointError, create_model, load, save
from torchslim.io import read_checkpoint
from torchslim.nets.net import Net

ROOT = Path(__file__).parent.parent
HUB = "hf:timm/inception_resnet_v2.tf_in1k"


@pytest.fixture
def arrays():
    return golden_arrays("mobilenet_v1_025")


@pytest.mark.parametrize("suffix", [".pt", ".safetensors"])
def test_state_dicts_stay_plain_and_carry_the_description(suffix, cli):
    model = create_model("mobilenet_v1_025", num_classes=2, image_size=96, preprocessing="vgg")
    model.labels = ["rosé", "tulip"]
    save(model, "a.ckpt")
    cli("convert", "a.ckpt", f"new/folder/b{suffix}")
    cli("convert", f"new/folder/b{suffix}", "c.ckpt")
    back = load("c.ckpt")
    assert (back.labels, back.transform) == (model.labels, model.transform)
    assert_identical("c.ckpt", "a.ckpt")
    path = Path(f"new/folder/b{suffix}")
    state = (
        torch.load(path, weights_only=True)
        if suffix == ".pt"
        else safetensors.torch.load_file(path)
    )
    create_model("mobilenet_v1_025", num_classes=2).load_state_dict(state)
    start = path.read_bytes().index(state["Conv2d_0.weight"].numpy().tobytes())
    flip_byte(path, start)
    with pytest.raises(CheckpointError, match="damaged"):
        load(path)


def test_a_state_dict_saved_by_torch_alone():
    model = create_model("mobilenet_v1_050", num_classes=3)
    torch.save({"state_dict": torch.nn.DataParallel(model).state_dict()}, "plain.pth")
    assert_identical(slim_arrays(load("plain.pth")), slim_arrays(model))


def test_loading_runs_no_code():
    class Payload:
        def __reduce__(self):
            return open, ("ran", "w")

    torch.save(Payload(), "model.pt")
    with pytest.raises(CheckpointError, match="would run code"):
        load("model.pt")
    Path("bare.pt").write_bytes(pickle.dumps(Payload(), 2))
    with pytest.raises(CheckpointError, match=r"would run code|does not load safely"):
        load("bare.pt")
    assert not Path("ran").exists()


def test_the_scripts_name_their_output_and_keep_existing_files(arrays):
    reference.write_v1("net.ckpt", arrays)
    assert python(ROOT / "converters/ckpt2pt.py", "net.ckpt").stdout == "net.pt\n"
    refused = python(ROOT / "converters/pt2ckpt.py", "net.pt", check=False)
    assert (refused.returncode, refused.stderr) == (
        2,
        "error: net.ckpt exists. Pass --overwrite to replace it.\n",
    )
    python(ROOT / "converters/pt2ckpt.py", "net.pt", "out/")
    assert_identical("out", arrays | {"global_step": np.int64(0)})


def test_convert_spares_its_input_and_other_state_files(cli, arrays):
    reference.write_v2("run/model.ckpt-5", arrays)
    Path("run/checkpoint").write_text('model_checkpoint_path: "model.ckpt-5"\n')
    assert "itself" in cli("convert", "run", "run/model.ckpt-5", "--overwrite", fails=True).err
    cli("convert", "run", "run/model.ckpt-9")
    cli("convert", "run", "run/model.ckpt-9", "--overwrite")
    assert reference.tf.train.latest_checkpoint("run") == "run/model.ckpt-5"


def test_missing_and_misshapen_variables_list_both_sides(arrays):
    arrays["MobilenetV1/Conv2d_3_pointwise/wts"] = arrays.pop(
        "MobilenetV1/Conv2d_3_pointwise/weights"
    )
    arrays["MobilenetV1/Conv2d_4_pointwise/weights"] = np.zeros((1, 1, 32, 5), np.float32)
    with pytest.raises(CheckpointError) as error:
        load(reference.write_v2("broken", arrays))
    for part in (
        "3_pointwise/weights [1, 1, 32, 32]",
        "3_pointwise/wts",
        "[1, 1, 32, 5] in the file, [1, 1, 32, 64]",
    ):
        assert part in str(error.value)


def test_extra_variables_are_no_error(arrays):
    extra = {"MobilenetV1/mean_rgb": np.ones(3), "note": b"x", "beta1_power": np.float32(0.5)}
    extra |= {f"{name}/RMSProp": value for name, value in arrays.items()}
    assert_identical(slim_arrays(load(reference.write_v2("extra", arrays | extra))), arrays)


def test_another_class_count_gives_a_new_head(arrays, caplog):
    path = reference.write_v2("net", arrays)
    assert load(path, num_classes=3).num_classes == 3 and "New head for 3" in caplog.text
    assert load(path, num_classes=3, exclude="Logits")(torch.rand(1, 3, 32, 32)).shape == (1, 3)


def test_vgg_features_need_no_fc_weights():
    shapes = golden("vgg_16")["variables"]
    convs = {name: synthetic(name, shape) for name, shape in shapes.items() if "/fc" not in name}
    model = load(reference.write_v1("convs.ckpt", convs), final_endpoint="conv5_3")
    assert_identical(slim_arrays(model), convs)
    assert model(torch.rand(1, 3, 30, 40)).shape == (1, 512, 1, 2)


@pytest.mark.parametrize(
    "options",
    [
        {"depth_multiplier": 0.15, "image_size": 224},
        {"depth_multiplier": 0.125, "min_depth": 10, "batch_norm_scale": True},
        {"depth_multiplier": 0.2, "in_channels": 1, "create_aux_logits": False},
    ],
)
def test_options_are_read_from_the_shapes(options):
    model = fill_synthetic(Net("inception_v3", num_classes=4, **options))
    loaded = load(reference.write_v2("net", slim_arrays(model)))
    assert_identical(slim_arrays(loaded), slim_arrays(model))
    assert loaded.transform.size == model.image_size
    resized = load("net", image_size=128)
    assert resized.transform.size == 128
    assert_identical(slim_arrays(load(save(resized, "resized.ckpt"))), slim_arrays(model))


def test_where_preprocessing_comes_from(cli, arrays, small_checkpoint):
    def said(*arguments):
        return cli("convert", *arguments, "out.pt", "--overwrite").err

    assert "at 224 pixels (slim's default)" in said(reference.write_v2("net", arrays))
    assert "at 128 pixels (the release's)" in said(
        reference.write_v2("mobilenet_v1_0.25_128.ckpt", arrays)
    )
    assert "at 32 pixels (stored with the weights)" in said(small_checkpoint)
    assert "vgg (as asked) at 64" in said(
        small_checkpoint, "--preprocessing_name=vgg_16", "--image_size=64"
    )


def test_options_without_a_trace_are_stored():
    options = {"final_endpoint": "Mixed_6a", "output_stride": 8, "align_feature_maps": True}
    model = create_model("inception_resnet_v2", activation_fn=torch.nn.functional.elu, **options)
    images = torch.rand(1, 3, 40, 40)
    assert torch.equal(load(save(model, "a.ckpt"))(images), model.eval()(images))
    save(create_model("inception_resnet_v2", activation_fn=lambda x: x, **options), "b.pt")
    with pytest.raises(CheckpointError, match="custom activation_fn"):
        load("b.pt")


def test_a_saved_feature_extractor_ends_where_it_did():
    model = load(save(create_model("vgg_16", final_endpoint="conv1_2"), "a.pt"))
    assert model.end_point_names[-1] == "vgg_16/conv1/conv1_2"


def test_a_large_image_size_turns_global_pooling_on(small_checkpoint):
    assert load(small_checkpoint, image_size=320)(torch.rand(1, 3, 320, 320)).shape == (1, 7)


def test_a_side_file_is_checked_and_tied_to_its_weights(arrays, caplog):
    save(create_model("mobilenet_v1_025", image_size=64), "a.ckpt")
    side = Path("a.ckpt.torchslim.json")
    good = side.read_text()
    for text, message in [
        (good.replace("64", "65"), "damaged"),
        (json.dumps({"format_version": 4}), "Upgrade"),
    ]:
        side.write_text(text)
        with pytest.raises(CheckpointError, match=message):
            load("a.ckpt")
    side.write_text(good)
    assert load(reference.write_v2("a.ckpt", arrays)).transform.size == 224
    assert "describes other weights" in caplog.text


def test_one_rule_chooses_raw_or_averaged_weights(arrays):
    averages = {f"{name}/ExponentialMovingAverage": value + 1 for name, value in arrays.items()}
    path, name = reference.write_v2("both", arrays | averages), "MobilenetV1/Conv2d_0/weights"
    for weights, expected in (
        ("auto", arrays[name] + 1),
        ("ema", arrays[name] + 1),
        ("raw", arrays[name]),
    ):
        assert np.array_equal(slim_arrays(load(path, weights=weights))[name], expected)
    with pytest.raises(CheckpointError, match="no moving averages"):
        load(reference.write_v2("raw", arrays), weights="ema")


def test_googles_weights_from_the_hub_give_googles_answers(real_data):
    arrays = slim_arrays(load(HUB))
    head = "InceptionResnetV2/Logits/Logits"
    arrays[f"{head}/weights"] = np.pad(arrays[f"{head}/weights"], [(0, 0), (1, 0)])
    arrays[f"{head}/biases"] = np.insert(arrays[f"{head}/biases"], 0, -10)
    model = load(reference.write_v1("inception_resnet_v2.ckpt", arrays))
    for name, expected in golden("photos").items():
        with torch.no_grad():
            best = (
                model(model.transform(real_data / "flower_photos" / name)[None])[0]
                .softmax(0)
                .topk(5)
            )
        assert best.indices.tolist() == expected["top5"]
        assert np.abs(best.values.numpy() - expected["probabilities"]).max() < 1e-4


def test_an_absent_auxiliary_head_is_written_but_never_loaded(caplog):
    options = {"num_classes": 3, "depth_multiplier": 0.1, "create_aux_logits": False}
    model = create_model("inception_v3", **options).eval()
    path, images = save(model, "out.ckpt"), torch.rand(1, 3, 299, 299)
    assert "untrained" in caplog.text
    assert any("AuxLogits" in name for name in read_checkpoint(path))
    assert "AuxLogits" not in load(path).end_points(images)
    nhwc = images.permute(0, 2, 3, 1).numpy()
    expected = reference.restored_logits("inception_v3", path, nhwc, 3, depth_multiplier=0.1)
    assert difference(model(images).detach(), expected) < 1e-5


@pytest.mark.parametrize("order", ["torchslim, tensorflow", "tensorflow, torchslim"])
def test_imports_beside_tensorflow(order, records):
    use = {
        "torchslim": f"import torchslim; print(len(torchslim.data.open_dataset({str(records)!r})))",
        "tensorflow": "import tensorflow as tf; tf.train.Example().SerializeToString()",
    }
    assert python("-c", "\n".join(use[name] for name in order.split(", "))).stdout == "27\n"


def test_imports_beside_tensorflow_with_protobuf_in_pure_python(records, monkeypatch):
    monkeypatch.setenv("PROTOCOL_BUFFERS_PYTHON_IMPLEMENTATION", "python")
    test_imports_beside_tensorflow("torchslim, tensorflow", records)


def test_loading_training_and_saving_never_import_tensorflow(records, small_checkpoint):
    program = f"""
import sys, torchslim
run = torchslim.fit({str(small_checkpoint)!r}, {str(records)!r}, max_number_of_steps=1)
torchslim.save(torchslim.load(run.checkpoint), "out.ckpt")
print("tensorflow" in sys.modules)"""
    assert python("-c", program).stdout == "False\n"


def test_slims_recipe_starts_without_importing_the_compiler(records, small_checkpoint):
    program = f"""
import sys, torchslim
flags = dict(optimizer="adam", max_number_of_steps=1, clone_on_cpu=True)
torchslim.fit({str(small_checkpoint)!r}, {str(records)!r}, **flags)
print("torch._dynamo" in sys.modules)"""
    assert python("-c", program).stdout == "False\n"


def test_a_dense_layer_gives_away_an_unusual_size():
    arrays = slim_arrays(create_model("cifarnet", image_size=24))
    assert load(reference.write_v2("cifar.ckpt", arrays)).image_size == 24


def test_threads_that_import_tfrecord_together_leave_protobuf_as_it_was():
    script = """
from concurrent.futures import ThreadPoolExecutor
from torchslim.io.example import descriptor_pool, parse_example
default = descriptor_pool.Default
list(ThreadPoolExecutor(8).map(parse_example, [b""] * 8))
print(descriptor_pool.Default is default)
"""
    assert python("-c", script).stdout == "True\n"


def test_safetensors_files_get_the_usual_permissions(small_checkpoint):
    paths = (save(load(small_checkpoint), name) for name in ("a.pt", "a.safetensors"))
    assert len({path.stat().st_mode for path in paths}) == 1
