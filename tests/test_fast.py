"""Each fast form against the module or pipeline that it is derived from."""

import copy
import pickle

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from goldens import difference, fill_synthetic
from helpers import assert_identical, encoded, picture
from test_preprocessing import distance
from torch.utils.data import default_collate

from torchslim import UsageError, fit, optimize
from torchslim.data import Preprocessing, colour, quick
from torchslim.data.dataset import Sample
from torchslim.fast import winograd
from torchslim.io import read_checkpoint
from torchslim.nets.net import Net
from torchslim.train import feeding, trunk


@pytest.mark.parametrize(
    ("name", "size", "options"),
    [
        ("inception_v3", (140, 203), {"final_endpoint": "Mixed_6c"}),
        (
            "inception_resnet_v2",
            (90, 77),
            {"output_stride": 8, "final_endpoint": "PreAuxLogits", "activation_fn": "elu"},
        ),
        ("vgg_16", (301, 83), {"final_endpoint": "conv3_2"}),
    ],
)
def test_optimize_at_other_sizes_dtypes_and_after_pickling(name, size, options):
    model, images = fill_synthetic(Net(name, **options)).eval(), torch.rand(5, 3, *size)
    fast, expected = optimize(model), model(images).detach()
    assert difference(fast(images), expected) < 1e-5
    assert difference(pickle.loads(pickle.dumps(fast))(images[:1]), expected[:1]) < 1e-5
    assert difference(copy.deepcopy(fast).double()(images[:1].double()), expected[:1]) < 1e-5
    assert torch.equal(model(images), expected)
    with pytest.raises(UsageError, match="smallest"):
        fast(torch.rand(1, 3, 2, 2))


@pytest.mark.parametrize(
    ("kernel", "pads"),
    [((3, 3), (1, 1)), ((3, 3), (0, 0)), ((5, 5), (2, 2)), ((1, 7), (0, 3)), ((3, 1), (1, 0))],
)
@pytest.mark.parametrize("shape", [(7, 5, 9, 14), (2, 5, 131, 97)])
def test_winograd_and_its_gradients(kernel, pads, shape):
    torch.manual_seed(0)
    inputs = [torch.randn(size, requires_grad=True) for size in (shape, (6, 5, *kernel), 6)]
    exact = [each.detach().double().requires_grad_() for each in inputs]
    ours, theirs = winograd.Convolution.apply(*inputs, pads), F.conv2d(*exact, padding=pads)
    weights = torch.randn(ours.shape)
    assert difference(ours.detach(), theirs.detach()) < 1e-5
    gradients = (
        torch.autograd.grad(ours, inputs, weights),
        torch.autograd.grad(theirs, exact, weights.double()),
    )
    assert max(map(difference, *gradients)) < 1e-5


@pytest.mark.parametrize("trained", ["", "Mixed_6b", "Mixed_7c", "Logits"])
def test_the_trunk_and_the_rest_are_the_net(trained):
    model = fill_synthetic(
        Net("inception_v3", num_classes=3, image_size=107, depth_multiplier=0.5)
    ).eval()
    for name, parameter in model.named_parameters():
        parameter.requires_grad = name.startswith((trained, "AuxLogits.Conv2d_2"))
    images, (frozen, rest) = (
        torch.rand(4, 3, 107, 107),
        trunk.split(model, uses_aux=True, freeze=True),
    )
    assert (frozen is None) == (not trained)
    ours, theirs = rest(*(frozen(images) if frozen else [images])), model(images, aux=True)
    assert max(difference(a.detach(), b.detach()) for a, b in zip(ours, theirs, strict=True)) < 1e-5
    assert {p for p in model.parameters() if p.requires_grad} <= set(rest.parameters())


@pytest.fixture
def heads(small_checkpoint, records):
    return {"ckpt": small_checkpoint, "data": records, "batch_size": 9, "clone_on_cpu": True}


def test_the_cache_draws_a_fresh_view_every_fifth_epoch(heads, monkeypatch, cli):
    encode, seen = feeding.Feed._encode, []
    monkeypatch.setattr(
        feeding.Feed, "_encode", lambda self, e, draws: seen.extend(draws) or encode(self, e, draws)
    )
    said = cli("train", *(f"--{k}={v}" for k, v in heads.items()), "--max_number_of_steps=33").err
    assert "Caching" in said
    assert np.bincount([index for index, _ in seen[1:]]).tolist() == [3] * 27


@pytest.mark.parametrize("cache_gb", [4, 27 * 1024 * 2.5 / 1e9])
def test_a_cached_run_resumes_exactly(heads, cache_gb):
    for folder, steps in ("whole", 50), ("parts", 7), ("parts", 38), ("parts", 50):
        fit(
            **heads,
            cache_features=True,
            cache_gb=cache_gb,
            train_dir=folder,
            max_number_of_steps=steps,
        )
    assert_identical("parts", "whole")


def test_the_cache_can_be_turned_off_and_keeps_to_its_memory(heads):
    flags = heads | {"max_number_of_steps": 5}
    fit(**flags, train_dir="on"), fit(**flags, train_dir="off", cache_features=False)
    fit(**flags, train_dir="no room", cache_gb=1e-6)
    assert_identical("no room", "off")
    name = "MobilenetV1/Logits/Conv2d_1c_1x1/weights"
    assert not np.array_equal(read_checkpoint("on")[name], read_checkpoint("off")[name])
    with pytest.raises(UsageError, match="must be frozen"):
        fit(**flags, cache_features=True, trainable_scopes="all")


def test_batched_colour_is_the_exact_colour():
    pixels = torch.randint(256, (5, 3, 9, 9), dtype=torch.uint8)
    pixels[:, :, 0] = pixels[:, :1, 0]
    recipe = torch.tensor([[-0.12, 1.5], [0.12, 1.5], [0.1, 0.5], [-0.1, 0.7], [0, 1]])
    finished = quick.finish(quick.Crop(pixels, recipe), torch.channels_last)
    for image, (brightness, saturation), actual in zip(
        pixels.numpy(), recipe.tolist(), finished, strict=True
    ):
        expected = colour.saturation(colour.brightness(image / 255, brightness), saturation)
        assert difference(actual, expected.clip(0, 1) * 2 - 1) < 1e-5


@pytest.mark.parametrize(("name", "size"), [("inception", 32), ("vgg", 224)])
def test_quick_crops_are_distributed_as_the_exact_ones(name, size):
    def measures(batch):
        sideways = batch[..., : size // 2].mean((1, 2, 3)) - batch.mean((1, 2, 3))
        return [*batch.mean((2, 3)).T, batch[:, 0].std((1, 2)), sideways]

    jpeg, rng = encoded(picture(3, 600, 700, (170, 110, 70)), "JPEG"), np.random.default_rng(0)
    transform, pixels = Preprocessing(name, size, training=True), Sample(jpeg).pixels
    crops = default_collate([quick.crop(transform, Sample(jpeg), rng) for _ in range(400)])
    exact = torch.stack([transform(pixels, rng=rng) for _ in range(400)])
    assert (
        max(map(distance, measures(quick.finish(crops, torch.preserve_format)), measures(exact)))
        < 1
    )
