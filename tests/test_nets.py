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
    nchw,
    nhwc,
    slim_arrays,
    twelve_samples,
    uniform,
)

import torchslim
from torchslim import UsageError, create_model
from torchslim.nets.net import Net, family_defaults
from torchslim.train import recipe
from torchslim.weights.naming import variables_of

# In training mode, TensorFlow's float32 loss for these is itself over 1e-5 from its float64 loss.
JUDGED_IN_FLOAT64 = ["inception_v3"]


def stored_shapes(model):
    return {f"{model.scope}/{v.name}": list(v.layout.stored) for v in variables_of(model)}


def golden_model(name, section):
    _, size, _, channels = section["input_shape"]
    no_dropout = {"dropout_keep_prob": 1} if "dropout_keep_prob" in family_defaults(name) else {}
    model = Net(name, num_classes=7, image_size=size, in_channels=channels, **no_dropout)
    return fill_synthetic(model, section["seed"])


def golden_input(section):
    return nchw(uniform("input", section["input_shape"], section["seed"]))


def check_inference(model, section):
    with torch.no_grad():
        maps = model.eval().end_points(golden_input(section))
        assert difference(model(golden_input(section)), section["logits"]) < 1e-5
    assert sorted(maps) == sorted(section["end_points"])
    for name, expected in section["end_points"].items():
        actual = nhwc(maps[name])
        assert list(actual.shape) == expected["shape"], name
        assert difference(np.sqrt(np.mean(np.square(actual, dtype=float))), expected["rms"]) < 1e-5
        error = np.abs(twelve_samples(actual) - expected["samples"]).max()
        assert error <= 1e-5 * np.abs(actual).max(), name


def check_training(model, section):
    has_aux = "aux_cross_entropy" in section
    with torch.no_grad():
        outputs = model.train()(golden_input(section), aux=has_aux)
    loss = recipe.cross_entropy(0.1, None)
    if model.name not in JUDGED_IN_FLOAT64:
        keys = ["cross_entropy", "aux_cross_entropy"]
        for key, logits in zip(keys, outputs if has_aux else [outputs], strict=False):
            assert difference(loss(logits, torch.arange(4)), section[key]) < 1e-5
    assert difference(recipe.l2_loss(recipe.regularized(model), 0.00004), section["l2"]) < 1e-5
    statistics = {f"{model.scope}/{v.name}": v.tensor for v in variables_of(model)}
    for name, expected in section["moving_after_one_step"].items():
        assert difference(statistics[name][:4], expected) < 1e-5


@pytest.mark.parametrize("name", torchslim.list_models())
def test_matches_slim(name):
    expected = golden(name)
    model = golden_model(name, expected["eval"])
    assert stored_shapes(model) == expected["variables"]
    check_inference(model, expected["eval"])
    check_training(model, expected["train"])
    if other := expected.get("eval_other_size"):
        model = golden_model(name, other)
        shapes = expected["variables"] | other["variables_changed"]
        assert stored_shapes(model) == {
            k: v for k, v in shapes.items() if k not in other["variables_dropped"]
        }
        check_inference(model, other)


@pytest.mark.parametrize("name", JUDGED_IN_FLOAT64)
def test_training_mode_matches_tf_slim_in_float64(name):
    section = golden(name)["train"]
    model, images = golden_model(name, section), golden_input(section).double()
    with reference.session() as session:
        inputs = reference.tf.constant(nhwc(images))
        logits, maps = reference.slim_net(name, inputs, 7, training=True, dropout_keep_prob=1.0)
        reference.initialise(session, slim_arrays(model))
        expected = session.run([logits, maps["AuxLogits"]])
    with torch.no_grad():
        for ours, theirs in zip(model.double()(images, aux=True), expected, strict=True):
            assert difference(ours, theirs) < 1e-9
    rounded = F.cross_entropy(torch.tensor(expected[0]), torch.arange(4), label_smoothing=0.1)
    assert difference(rounded, section["cross_entropy"]) > 1e-5


@pytest.mark.parametrize(
    ("name", "size", "options"),
    [
        ("inception_v3", (150, 171), {"depth_multiplier": 0.3, "min_depth": 20}),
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
        assert difference(nhwc(model(nchw(images))), session.run(logits)) < 1e-5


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
        ("inception_v3", 75, {"num_classes": 0}, (2048, 1, 1)),
        (
            "inception_v3",
            400,
            {"num_classes": 3, "global_pool": True, "depth_multiplier": 0.1},
            (3,),
        ),
        ("inception_v3", 75, {"num_classes": 3, "spatial_squeeze": False}, (3, 1, 1)),
        ("inception_v3", 299, {"final_endpoint": "Mixed_5b"}, (256, 35, 35)),
        ("inception_resnet_v2", 75, {"num_classes": None}, (1536, 1, 1)),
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
