import math

import numpy as np
import pytest
import reference
import torch
import torch.nn.functional as F
from goldens import (
    difference,
    fill_synthetic,
    golden,
    golden_arrays,
    nchw,
    nhwc,
    slim_arrays,
    slim_variables,
    twelve_samples,
    uniform,
)
from helpers import assert_identical

import torchslim
from torchslim import UsageError, create_model
from torchslim.data.labels import Classes
from torchslim.eval.task import Classification
from torchslim.nets.families import family_defaults
from torchslim.nets.net import Net
from torchslim.nets.registry import ZOO
from torchslim.train import recipe

# Some golden values are over 1e-5 from exact arithmetic, through TensorFlow's own float32 rounding.
# Those are judged against TensorFlow in float64 instead: these nets' training losses,
IN_FLOAT64 = golden("float64") | golden("float64_nasnet")
# and these nets' inner maps. MobileNet v3 large's softmax magnifies logits that agree to 2e-6.
KERAS_TWINS = {"mobilenet_v2": 1.0, "mobilenet_v2_140": 1.4, "mobilenet_v2_035": 0.35}


def is_judged_otherwise(net, end_point):
    return (net in KERAS_TWINS and end_point.startswith("layer_")) or (net, end_point) == (
        "mobilenet_v3_large",
        "Predictions",
    )


def stored_shapes(model):
    return {name: list(v.layout.stored) for name, v in slim_variables(model).items()}


def no_dropout(name):
    return dict.fromkeys({"dropout_keep_prob", "drop_path_keep_prob"} & {*family_defaults(name)}, 1)


def golden_model(name, section):
    _, size, _, channels = section["input_shape"]
    model = Net(name, num_classes=7, image_size=size, in_channels=channels, **no_dropout(name))
    return fill_synthetic(model, section["seed"])


def golden_input(section):
    return nchw(uniform("input", section["input_shape"], section["seed"]))


def check_inference(model, section):
    with torch.no_grad():
        maps = model.eval().end_points(golden_input(section))
        assert difference(model(golden_input(section)), section["logits"]) < 1e-5
    if ZOO[model.name].family == "nasnet":  # slim builds their auxiliary head only in training.
        del maps["AuxLogits"]
    assert sorted(maps) == sorted(section["end_points"])
    for name, expected in section["end_points"].items():
        actual = nhwc(maps[name])
        assert list(actual.shape) == expected["shape"], name
        assert difference(np.sqrt(np.mean(np.square(actual, dtype=float))), expected["rms"]) < 1e-5
        error = np.abs(twelve_samples(actual) - expected["samples"]).max()
        assert error <= 1e-5 * np.abs(actual).max() or is_judged_otherwise(model.name, name), name


def check_training(model, section):
    has_aux = "aux_cross_entropy" in section
    exact, images = IN_FLOAT64.get(model.name), golden_input(section)
    model, images = (model.double(), images.double()) if exact else (model, images)
    with torch.no_grad():
        outputs = model.train()(images, aux=True) if has_aux else [model.train()(images)]
    for number, logits in enumerate(outputs):
        if exact:
            assert difference(logits, exact[number]) < 1e-8
        else:
            loss = Classification(Classes(7), label_smoothing=0.1).loss(logits, torch.arange(4))
            assert difference(loss, section[["cross_entropy", "aux_cross_entropy"][number]]) < 1e-5
    assert difference(recipe.l2_loss(recipe.regularized(model), 0.00004), section["l2"]) < 1e-5
    statistics = slim_variables(model)
    for name, expected in section["moving_after_one_step"].items():
        assert difference(statistics[name].tensor[:4], expected) < 1e-5


@pytest.mark.parametrize("name", torchslim.list_models())
def test_matches_slim(name, request):
    """Recognised from its variables alone; round trip; inference, plain and optimised; training."""
    # Each of these differs only in its depth or width from a net that does run.
    twins = "nasnet_large", "edgetpu_075", "_101", "_152", "_200", "vgg_19", "vgg_a"
    if name.endswith(twins) and not request.config.getoption("whole_zoo"):
        pytest.skip("needs --whole-zoo")
    expected, arrays = golden(name), golden_arrays(name) | {"global_step": np.int64(12)}
    renamed = {
        "tower/Mine/" + key.removeprefix(f"{ZOO[name].scope}/"): value
        for key, value in arrays.items()
        if key != "global_step"
    } | {"global_step": arrays["global_step"]}
    torchslim.convert(reference.write_v2("source", renamed), "model.pt")
    model = torchslim.load("model.pt", batch_norm_decay="slim", **no_dropout(name))
    assert (model.name, model.num_classes, model.training) == (name, 7, False)
    assert_identical(reference.read_all(torchslim.save(model, "back/model.ckpt")), arrays)
    assert stored_shapes(model) == expected["variables"]
    check_inference(model, expected["eval"])
    logits = torchslim.optimize(model)(golden_input(expected["eval"]))
    assert difference(logits, expected["eval"]["logits"]) < 1e-5
    check_training(model, expected["train"])
    if other := expected.get("eval_other_size"):
        model = golden_model(name, other)
        shapes = expected["variables"] | other["variables_changed"]
        assert stored_shapes(model) == {
            k: v for k, v in shapes.items() if k not in other["variables_dropped"]
        }
        check_inference(model, other)


@pytest.mark.parametrize("name", KERAS_TWINS)
def test_mobilenet_v2s_maps_match_keras_in_float64(name):
    keras, arrays = reference.tf.keras, golden_arrays(name)
    keras.backend.set_floatx("float64")
    try:
        twin = keras.applications.MobileNetV2((97, 96, 3), KERAS_TWINS[name], False, None)
    finally:
        keras.backend.set_floatx("float32")
    layers = {key.rpartition("/")[0]: None for key in arrays if "Logits" not in key}
    leaves = "weights", "depthwise_weights", "gamma", "beta", "moving_mean", "moving_variance"
    keys = (f"{layer}/{leaf}" for layer in layers for leaf in leaves)
    twin.set_weights([arrays[key] for key in keys if key in arrays])
    pairs = {"layer_1": "Conv1_relu", "layer_19": "out_relu"}
    for block in range(1, 17):
        pairs[f"layer_{block + 2}/expansion_output"] = f"block_{block}_expand_relu"
        pairs[f"layer_{block + 2}/depthwise_output"] = f"block_{block}_depthwise_relu"
    images = uniform("input", (1, 97, 96, 3)).astype(float)
    expected = keras.Model(twin.input, {k: twin.get_layer(v).output for k, v in pairs.items()})(
        images
    )
    maps = fill_synthetic(Net(name)).double().eval().end_points(nchw(images))
    assert max(difference(nhwc(maps[key]), expected[key]) for key in pairs) < 1e-8


@pytest.mark.parametrize(
    ("name", "size", "options"),
    [
        ("inception_v3", (150, 171), {"depth_multiplier": 0.3, "min_depth": 20}),
        ("inception_v2", (100, 111), {"depth_multiplier": 0.4}),
        ("resnet_v1_50", (65, 80), {"output_stride": 8}),
        ("resnet_v2_50", (64, 71), {"output_stride": 16}),
        ("vgg_16", (230, 260), {"spatial_squeeze": False}),
    ],
)
def test_options_match_tf_slim(name, size, options):
    images = uniform("input", (1, *size, 3))
    model = fill_synthetic(Net(name, num_classes=3, image_size=size[0], **options)).eval()
    with reference.session() as session:
        logits, _ = reference.slim_net(name, reference.tf.constant(images), 3, **options)
        arrays = {k: v for k, v in slim_arrays(model).items() if "AuxLogits" not in k}
        reference.initialise(session, arrays)
        assert difference(nhwc(model(nchw(images))).squeeze(), session.run(logits).squeeze()) < 1e-5


@pytest.mark.parametrize("size", [(7, 8), (8, 7), (9, 9), (10, 12)])
@pytest.mark.parametrize(("kernel", "stride"), [(3, 1), (3, 2), (2, 2), (1, 2), (5, 3), (7, 2)])
def test_same_padding_matches_tensorflow(size, kernel, stride):
    from torchslim.nets import layers
    from torchslim.nets.window import Shape, Window

    nn, window = reference.tf.nn, Window((kernel, kernel), stride)
    images, weights = uniform("x", (1, *size, 2)) - 2, uniform("w", (kernel, kernel, 2, 3))
    conv = layers.Conv2d(2, 3, window, layers.Style(activation=None))
    conv.load_state_dict(
        {"weight": torch.from_numpy(weights).permute(3, 2, 0, 1), "bias": torch.zeros(3)}
    )
    for layer, expected in [
        (conv, nn.conv2d(images, weights, stride, "SAME")),
        (layers.MaxPool(window), nn.max_pool2d(images, kernel, stride, "SAME")),
        (layers.AvgPool(window), nn.avg_pool2d(images, kernel, stride, "SAME")),
    ]:
        assert difference(nhwc(layer(nchw(images))), expected) < 1e-5
        assert layer.output_shape(Shape(2, *size))[1:] == tuple(expected.shape[1:3])


@pytest.mark.parametrize(
    ("name", "size", "options", "shape"),
    [
        ("inception_v3", 75, {"num_classes": 0}, (2048,)),
        ("inception_v3", 75, {"num_classes": 0, "spatial_squeeze": False}, (2048, 1, 1)),
        (
            "inception_v3",
            400,
            {"num_classes": 3, "global_pool": True, "depth_multiplier": 0.1},
            (3,),
        ),
        ("inception_v3", 75, {"num_classes": 3, "spatial_squeeze": False}, (3, 1, 1)),
        ("inception_v3", 299, {"final_endpoint": "Mixed_5b"}, (256, 35, 35)),
        ("inception_resnet_v2", 75, {"num_classes": None}, (1536,)),
        # The next three are the shapes that slim's own tests assert.
        (
            "inception_resnet_v2",
            299,
            {"output_stride": 8, "final_endpoint": "PreAuxLogits"},
            (1088, 33, 33),
        ),
        (
            "inception_resnet_v2",
            299,
            {"align_feature_maps": True, "final_endpoint": "Mixed_6a"},
            (1088, 19, 19),
        ),
        (
            "resnet_v1_50",
            224,
            {"store_non_strided_activations": True, "final_endpoint": "block1"},
            (256, 56, 56),
        ),
        ("resnet_v1_50", 224, {"depth_multiplier": 0.25, "global_pool": False}, (512, 7, 7)),
        ("mobilenet_v2", 224, {"output_stride": 16, "final_endpoint": "layer_19"}, (1280, 14, 14)),
        (
            "mobilenet_v3_small",
            224,
            {"output_stride": 8, "final_endpoint": "layer_12"},
            (96, 28, 28),
        ),
        ("vgg_16", 256, {"num_classes": 3, "spatial_squeeze": False}, (3, 2, 2)),
        ("vgg_16", 64, {"num_classes": 0, "fc_conv_padding": "SAME"}, (4096, 2, 2)),
        ("vgg_16", 64, {"num_classes": 3, "fc_conv_padding": "SAME", "global_pool": True}, (3,)),
        (
            "mobilenet_v1",
            64,
            {"output_stride": 8, "final_endpoint": "Conv2d_13_pointwise"},
            (1024, 8, 8),
        ),
    ],
)
def test_options_give_slims_shapes(name, size, options, shape):
    with torch.device("meta"):
        assert Net(name, **options).eval()(torch.empty(1, 3, size, size)).shape[1:] == shape


@pytest.mark.parametrize("name", ["resnet_v1_50", "resnet_v2_50", "mobilenet_v3_small"])
def test_features_at_every_end_point(name):
    model, images = fill_synthetic(Net(name, num_classes=3)).eval(), torch.rand(1, 3, 32, 32)
    images = images.contiguous(memory_format=torch.channels_last)  # So that all round alike.
    whole = model.end_points(images)
    for end_point in model.end_point_names:
        assert torch.equal(model.end_points(images, end_point)[end_point], whole[end_point])
    for end_point in model.end_point_names[1:7]:
        cut = fill_synthetic(Net(name, final_endpoint=end_point)).eval()
        assert torch.equal(cut(images), whole[end_point])


@pytest.mark.parametrize("name", ["mobilenet_v1", "mobilenet_v2", "resnet_v2_50"])
def test_output_stride_only_makes_the_same_map_denser(name):
    images = torch.rand(1, 3, 65, 65)
    coarse, dense = (
        fill_synthetic(Net(name, output_stride=n)).eval().forward_features(images) for n in (32, 8)
    )
    assert difference(nhwc(dense[..., ::4, ::4]), nhwc(coarse)) < 1e-5


def test_activation_fn_follows_the_residual_sums_only():
    images, options = torch.rand(1, 3, 75, 75), {"final_endpoint": "Mixed_6a"}
    plain = fill_synthetic(Net("inception_resnet_v2", **options)).eval()
    other = fill_synthetic(Net("inception_resnet_v2", activation_fn=F.elu, **options)).eval()
    block = plain.end_points(images)["Mixed_5b"]
    assert torch.equal(block, other.end_points(images)["Mixed_5b"])
    assert plain.Repeat(block).min() == 0 > other.Repeat(block).min() > -1


def test_vgg_features_compute_nothing_further():
    model = create_model("vgg16", final_endpoint="conv5_3")
    assert not any("fc" in key for key in model.state_dict())
    assert model(torch.rand(1, 3, 300, 400)).shape == (1, 512, 18, 25)
    model.conv3.conv3_2.register_forward_hook(lambda *_: pytest.fail("ran too far"))
    assert list(model.end_points(torch.rand(1, 3, 8, 8), "conv3_1"))[-1] == "vgg_16/conv3/conv3_1"


@pytest.mark.parametrize(
    ("name", "smallest"), [("inception_v3", 75), ("inception_resnet_v2", 75), ("vgg_16", 224)]
)
def test_too_small_an_input_names_the_smallest(name, smallest):
    model = Net(name).eval()
    with pytest.raises(UsageError, match=f"smallest is {smallest}x{smallest}"):
        model(torch.zeros(1, 3, smallest - 1, 300))
    assert model(torch.zeros(1, 3, smallest, smallest)).shape[0] == 1


def test_initial_values_are_slims():
    state = create_model("inception_v3").state_dict()
    truncated = 0.8796  # The deviation of a unit normal that is cut at two.
    for key, deviation in {
        "Mixed_6b.Branch_0.Conv2d_0a_1x1.weight": math.sqrt(2.6 / 768) * truncated,
        "AuxLogits.Conv2d_2a_5x5.weight": 0.01 * truncated,
        "AuxLogits.Conv2d_2b_1x1.weight": 0.001 * truncated,
    }.items():
        assert state[key].std() == pytest.approx(deviation, rel=0.02)
    assert not state["Logits.Conv2d_1c_1x1.bias"].any()
    kernel = create_model("vgg_16", final_endpoint="pool2").conv2.conv2_2.weight.detach()
    assert kernel.abs().max() == pytest.approx(math.sqrt(6 / (9 * 256)), rel=0.001)


def test_dropout_keep_prob_applies_in_training_only():
    model, images = create_model("lenet", dropout_keep_prob=0.25), torch.rand(16, 1, 28, 28)
    maps = model.end_points(images)
    assert (maps["dropout3"] != 0).sum() / (maps["fc3"] != 0).sum() == pytest.approx(0.25, abs=0.03)
    maps = model.eval().end_points(images)
    assert torch.equal(maps["dropout3"], maps["fc3"])


def test_a_batch_of_one_trains_through_the_auxiliary_head():
    model = create_model("inception_v3", num_classes=3, image_size=107, depth_multiplier=0.1)
    sum(output.sum() for output in model(torch.rand(1, 3, 107, 107), aux=True)).backward()
    assert all(parameter.grad.isfinite().all() for parameter in model.parameters())


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: create_model("inception3"), "Did you mean inception_v3"),
        (lambda: create_model("vgg_16", output_stride=8), "no option 'output_stride'"),
        (lambda: create_model("vgg_16", final_endpoint="conv5_4"), "Did you mean conv5_"),
        (lambda: create_model("inception_resnet_v2", output_stride=8), "final_endpoint"),
        (lambda: create_model("lenet")(torch.rand(1, 28, 28, 1)), r"\[N, 1, height, width\]"),
        (lambda: create_model("lenet")(torch.rand(1, 1, 28, 28), aux=True), "no auxiliary head"),
        (lambda: create_model("mobilenet_v1_025")(torch.rand(1, 3, 300, 300)), "global_pool=True"),
        (lambda: Net("inception_v3")(torch.rand(1, 3, 150, 150), aux=True), "image_size"),
    ],
)
def test_mistakes_name_the_cure(call, message):
    with pytest.raises(UsageError, match=message):
        call()
