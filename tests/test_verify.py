import pytest
import reference
from goldens import fill_synthetic, slim_arrays

import torchslim
from torchslim import verify
from torchslim.nets import inception_v3, layers
from torchslim.nets.layers import Norm

NARROW = {"depth_multiplier": 0.25}


def saved(name, path="model.ckpt", **options):
    model = fill_synthetic(torchslim.create_model(name, **{"num_classes": 5, **options}))
    return torchslim.save(model, path)


@pytest.fixture(scope="module")
def inception(tmp_path_factory):
    """As Google released it: V1, and with nothing of ours beside it."""
    model = fill_synthetic(torchslim.create_model("inception_v3", num_classes=5, **NARROW))
    return reference.write_v1(tmp_path_factory.mktemp("v1") / "v3.ckpt", slim_arrays(model))


def test_tf_slim_is_the_reference_where_it_has_the_net(cli, inception, photos):
    said = cli("verify", "--ckpt", inception, "--data", photos, "--count=2").out
    assert "tf_slim's own inception_v3, which is independent" in said
    assert all(name in said for name in ("Conv2d_1a_3x3", "Mixed_7c", "AuxLogits", "Logits"))
    assert "agree on 2 images" in said


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("resnet_v2_50", {"image_size": 64, "output_stride": 16}),
        ("vgg_16", {"final_endpoint": "conv2_2"}),
        ("inception_v2", {**NARROW, "image_size": 96, "batch_norm_scale": True}),
        ("inception_v1", {"num_classes": 0}),
    ],
)
def test_options_and_backbones_reach_tf_slim(name, options):
    result = verify(saved(name, **options), count=1)
    assert result.independent and result.first_failure is None and len(result.end_points) > 3


@pytest.mark.parametrize(
    ("name", "path", "options", "reason"),
    [
        ("mobilenet_v3_small", "a.ckpt", {"image_size": 64}, "tf_slim has no mobilenet_v3_small"),
        ("resnet_v1_50", "a.pt", {**NARROW, "image_size": 64}, "a copy that torchslim wrote"),
        ("inception_v3", "a.ckpt", {**NARROW, "global_pool": True}, "no option global_pool"),
    ],
)
def test_a_derived_graph_is_called_one(cli, name, path, options, reason):
    said = cli("verify", "--ckpt", saved(name, path, **options), "--count=1").out
    assert "derived from torchslim's module" in said and reason in said
    assert "not the architecture" in said and "independent" not in said
    assert ("AuxLogits" in said) == (name == "inception_v3")


def test_averages_under_a_renamed_scope(small_checkpoint):
    arrays = slim_arrays(torchslim.load(small_checkpoint))
    arrays |= {f"{k}/ExponentialMovingAverage": v * 0.9 for k, v in arrays.items()}
    path = reference.write_v2("wild", {f"FeatureExtractor/{k}": v for k, v in arrays.items()})
    assert verify(path, image_size=32, count=1).first_failure is None


def test_a_wrong_padding_fails_at_its_layer(cli, inception, monkeypatch):
    def counting_the_padding(pool, x):  # As timm and torchvision do.
        return layers.F.avg_pool2d(x, **pool.geometry(x))

    monkeypatch.setattr(layers.AvgPool, "forward", counting_the_padding)
    said = cli("verify", "--ckpt", inception, "--count=1", fails=True)
    assert "The first layer that differs is Mixed_5b" in said.err
    assert [line for line in said.out.splitlines() if "DIFFERS" in line][0].startswith("Mixed_5b")  # noqa: RUF015


def test_a_wrong_padding_fails_against_a_derived_graph_too(small_checkpoint, monkeypatch):
    monkeypatch.setattr(layers, "padded_evenly", lambda x, w: (x, (w.kernel[0] // 2,) * 2))
    assert verify(small_checkpoint, count=1).first_failure.name == "Conv2d_0"


def test_a_wrong_epsilon_fails_at_the_first_layer(inception, monkeypatch):
    monkeypatch.setattr(inception_v3, "inception_norm", lambda scale: Norm(0.9997, 1e-5, scale))
    assert verify(inception, count=1).first_failure.name == "Conv2d_1a_3x3"
