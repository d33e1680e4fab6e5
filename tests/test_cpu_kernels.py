"""The CPU's kernels against PyTorch's operators in float64, on seeded random shapes."""

import copy
import importlib.util
import math
import random
from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from goldens import difference, fill_synthetic
from helpers import python
from torch import nn

from torchslim import UsageError, optimize
from torchslim.data.transforms import batched
from torchslim.data.transforms.preprocessing import Preprocessing
from torchslim.eval.adapter import adapt_model
from torchslim.fast import cpu, fused_training
from torchslim.fast.rewriting import BOUNDS, Pending
from torchslim.nets import layers
from torchslim.nets.net import Net
from torchslim.nets.window import EXPLICIT, SAME, VALID, Window
from torchslim.train.frozen import build_network

if importlib.util.find_spec("numba") is None or torch.backends.cpu.get_cpu_capability() not in (
    "AVX2",
    "AVX512",
):
    pytest.skip("needs Numba and an x86 processor", allow_module_level=True)

from torchslim.fast.cpu import autograd, norm, operators, separable, winograd

CHANNELS = 1, 3, 5, 16, 24, 33, 48, 64, 80, 131
KERNELS = (1, 1), (3, 3), (5, 5), (1, 7), (7, 1), (1, 3), (3, 1), (2, 4)


@pytest.fixture(params=[1, 2, 5])
def rng(request):
    """A source of shapes, under each of several thread counts."""
    request.addfinalizer(partial(torch.set_num_threads, torch.get_num_threads()))
    torch.set_num_threads(request.param)
    torch.manual_seed(request.param)
    return random.Random(request.param)


def among_nans(*shape):
    """A random map inside a larger one of NaNs, which spoil whatever reads past its channels."""
    images, channels, height, width = shape
    whole = torch.full((images + 2, height, width, channels + 5), math.nan).permute(0, 3, 1, 2)
    return whole[1:-1, 2:-3].normal_(), whole


def draw_map(rng, channels, window=None):
    least = [window.span(axis) + 3 if window else 1 for axis in (0, 1)]
    shape = rng.choice([1, 2, 7]), channels, *(each + rng.randrange(19) for each in least)
    return among_nans(*shape)[0] if rng.random() < 0.7 else torch.randn(shape)


def draw_window(rng, kernels=KERNELS):
    stride, rate = rng.choice([(1, 1), (1, 1), (2, 1), (3, 1), (1, 2)])
    return Window(rng.choice(kernels), stride, rng.choice([SAME, VALID, EXPLICIT]), rate)


def assert_same_with_gradients(ours, theirs, *inputs):
    inputs = [each.requires_grad_() for each in map(torch.Tensor.detach, inputs)]
    exact = [each.detach().double().requires_grad_() for each in inputs]
    y, expected = ours(*inputs), theirs(*exact)
    grad = among_nans(*y.shape)[0]
    assert difference(y.detach(), expected.detach()) < 1e-5
    gradients = (
        torch.autograd.grad(y, inputs, grad),
        torch.autograd.grad(expected, exact, grad.double()),
    )
    assert all(difference(*pair) < 1e-5 for pair in zip(*gradients, strict=True))


def test_the_kernels_run_with_this_torch():
    assert cpu.is_available()


@pytest.mark.parametrize("method", ["direct", "winograd", "depthwise"])
def test_convolutions_and_their_gradients(method, rng, monkeypatch):
    for name in "_LEAST_WIDTH", "_LEAST_FOR_A_LINE", "_LEAST_IN_TRAINING":
        monkeypatch.setattr(winograd, name, 0 if method == "winograd" else math.inf)
    for _ in range(25):
        window, inputs, outputs = draw_window(rng), rng.choice(CHANNELS), rng.choice(CHANNELS)
        if method == "winograd":
            window = Window(rng.choice(KERNELS[1:-1]), 1, window.padding)
        elif method == "depthwise" and rng.random() < 0.5:  # This size has a kernel of its own.
            window = draw_window(rng, [(3, 3)])
        groups, outputs = (inputs, inputs) if method == "depthwise" else (1, outputs)
        weight = torch.randn(outputs, inputs // groups, *window.kernel)
        if rng.random() < 0.5:
            weight = weight.contiguous(memory_format=torch.channels_last)
        functions = (
            partial(each.convolve, window=window, groups=groups) for each in (autograd, layers)
        )
        assert_same_with_gradients(
            *functions, draw_map(rng, inputs, window), weight, torch.randn(outputs)
        )


@pytest.mark.parametrize(("inputs", "outputs", "kernel"), [(1300, 400, (1, 1)), (300, 70, (3, 3))])
def test_sums_longer_than_one_piece(inputs, outputs, kernel, rng):
    functions = (
        partial(each.convolve, window=Window(kernel), groups=1) for each in (autograd, layers)
    )
    weight, bias = torch.randn(outputs, inputs, *kernel), torch.randn(outputs)
    assert_same_with_gradients(*functions, torch.randn(3, inputs, 9, 8), weight, bias)


def test_a_convolution_adds_and_clamps_and_writes_only_its_own_channels(rng):
    for _ in range(30):
        window, inputs, outputs = draw_window(rng), rng.choice(CHANNELS), rng.choice(CHANNELS)
        x, bounds = draw_map(rng, inputs, window), rng.choice([*BOUNDS.values()])
        weight, bias = torch.randn(outputs, inputs, *window.kernel), torch.randn(outputs)
        weight /= weight[0].numel() ** 0.5
        expected = layers.convolve(x.double(), weight.double(), bias.double(), window, 1)
        plus = rng.choice(
            [None, torch.randn(expected.shape), torch.randn(1).expand(expected.shape)]
        )
        expected = expected if plus is None else expected + plus
        out, whole = among_nans(*expected.shape)
        operators.Convolution(weight, bias, window, 1, bounds)(x, plus, out)
        assert (out - expected.clamp(*bounds)).abs().max() < 1e-5 * expected.abs().max()
        assert whole.isfinite().sum() == out.numel()


def test_under_autocast_only_the_factors_are_rounded(rng, monkeypatch):
    with torch.autocast("cpu", torch.bfloat16):
        if not cpu.serves(torch.ones(1, 1, 1, 1)):
            pytest.skip("needs AVX-512's bf16 product")
    monkeypatch.setattr(winograd, "_LEAST_WIDTH", math.inf)
    for _ in range(20):
        window, inputs = draw_window(rng), rng.choice([6, 24, 80, 2300])
        x, weight = draw_map(rng, inputs, window), torch.randn(70, inputs, *window.kernel)
        bias = torch.randn(70)
        factors = (each.bfloat16().double() for each in (x, weight))
        expected = layers.convolve(*factors, bias.double(), window, 1)
        operator = operators.Convolution(weight, bias, window, 1)
        with torch.autocast("cpu", torch.bfloat16):
            assert difference(operator(x), expected) < 1e-5
        assert difference(operator(x), layers.convolve(x, weight, bias, window, 1)) < 1e-5


@pytest.mark.parametrize("kind", [layers.MaxPool, layers.AvgPool])
def test_pools_and_their_gradients(kind, rng):
    for _ in range(20):
        size, stride = rng.choice([(1, 2), (2, 2), (3, 1), (3, 2), (5, 1), (5, 2), (5, 3)])
        layer = kind(Window((size, size), stride, rng.choice([SAME, VALID])))
        x = draw_map(rng, rng.choice(CHANNELS), layer.window).round_()  # With many ties.
        assert_same_with_gradients(partial(autograd.pool, layer), layer, x)


@pytest.mark.parametrize("cached", [1, 20_000, 10**6])
def test_a_separable_block_in_bands_of_any_height(cached, rng, monkeypatch):
    monkeypatch.setattr(separable, "_CACHED", cached)
    for _ in range(12):
        inputs, inner, outputs = rng.choices(CHANNELS[1:], k=3)
        window = draw_window(rng, [(3, 3), (5, 5), (1, 1)])
        parts = [
            (torch.randn(inner, inputs, 3, 3), Window((3, 3)), 1),
            (torch.randn(inner, 1, *window.kernel), window, inner),
            (torch.randn(outputs, inner, 1, 1), Window((1, 1)), 1),
        ][rng.randrange(2) :]
        x = draw_map(rng, inputs if len(parts) == 3 else inner, window)
        convs, expected = [], x.double()
        for weight, window, groups in parts:
            bias = torch.randn(len(weight))
            convs.append(operators.Convolution(weight, bias, window, groups, (-1.0, math.inf)))
            expected = layers.convolve(
                expected, weight.double(), bias.double(), window, groups
            ).clamp(-1)
        assert difference(operators.Separable(convs)(x), expected) < 1e-5


def test_batch_norm_its_statistics_and_its_gradients(rng):
    for _ in range(12):
        channels, bounds = rng.choice(CHANNELS), rng.choice([*BOUNDS.values()])
        ours = layers.BatchNorm(channels, layers.Norm(0.9, 1e-3, rng.random() < 0.5))
        for each in ours.parameters():
            each.data.uniform_(-2, 4)
        theirs, x = copy.deepcopy(ours).double(), draw_map(rng, channels, Window((1, 1)))
        assert_same_with_gradients(
            lambda x, y, n=ours, b=bounds: norm.normalise_and_join([Pending(y), Pending(x, n, b)]),
            lambda x, y, n=theirs, b=bounds: torch.cat([y, n(x).clamp(*b)], 1),
            x.add_(5),
            torch.randn_like(x),
        )
        y = norm.normalise_and_join([Pending(x, ours, bounds)]), theirs(x.double()).clamp(*bounds)
        for each in y:
            each.square().sum().backward()
        for a, b in zip(ours.parameters(), theirs.parameters(), strict=True):
            assert difference(a.grad, b.grad) < 1e-5
        for name in "running_mean", "running_var":
            assert difference(getattr(ours, name), getattr(theirs, name)) < 1e-5


def test_a_nan_is_kept_by_clamps_and_maxima():
    x = torch.ones(1, 8, 5, 5)
    x[0, :, 2, 2], window = math.nan, Window((3, 3))
    conv = operators.Convolution(torch.ones(8, 8, 3, 3), None, window, 1, (0.0, 6.0))
    for y in conv(x), operators.Pool(window, is_maximum=True)(x):
        assert torch.equal(y.isnan(), F.max_pool2d(x, 3, 1, 1).isnan())


@pytest.mark.parametrize(
    "arguments",
    [
        [torch.ones(1, 7, 5, 5)],
        [torch.ones(1, 8, 2, 5)],
        [torch.ones(1, 8, 5, 5), torch.ones(1, 8, 2, 2)],
        [torch.ones(1, 8, 5, 5), torch.ones(1, 8, 3, 3).half()],
        [torch.ones(1, 8, 5, 5), None, torch.ones(1, 8, 3, 3)],
    ],
)
def test_maps_that_do_not_fit_never_reach_a_kernel(arguments):
    conv = operators.Convolution(torch.ones(8, 8, 3, 3), None, Window((3, 3), 1, VALID), 1)
    with pytest.raises(RuntimeError, match=r"channels|smaller|not fit"):
        conv(*arguments)


@pytest.mark.parametrize(
    ("name", "size", "options"),
    [
        ("inception_v3", 75, {"final_endpoint": "Mixed_6b", "depth_multiplier": 0.5}),
        ("inception_resnet_v2", 43, {"final_endpoint": "Mixed_6a"}),
        ("resnet_v1_50", 40, {"final_endpoint": "block2", "depth_multiplier": 0.3}),
        ("resnet_v2_50", 40, {"final_endpoint": "block1", "depth_multiplier": 0.3}),
        ("mobilenet_v2", 40, {"final_endpoint": "layer_7"}),
        ("vgg_16", 24, {"final_endpoint": "pool2"}),
    ],
)
@pytest.mark.parametrize("statistics", ["batch's", "frozen"])
def test_the_training_form_is_as_near_to_float64_as_the_plain_net(name, size, options, statistics):
    model = fill_synthetic(Net(name, **options)).train(statistics != "frozen")
    fuse = partial(fused_training.fuse, kernels=fused_training.cpu_kernels())

    def gradients(images, rewrite=lambda layer: layer):
        twin = copy.deepcopy(model).to(images.dtype)
        (y,) = build_network(adapt_model(twin), False, True).rewritten(rewrite)(images)
        y.square().sum().backward()
        return torch.cat([each.grad.flatten() for each in twin.parameters()]).double()

    def errors(seed):
        images = torch.rand(2, 3, size, size, generator=torch.Generator().manual_seed(seed))
        exact, both = gradients(images.double()), (gradients(images), gradients(images, fuse))
        return [(each - exact).norm() / exact.norm() for each in both]

    # On some batches rounding takes a ReLU's input across zero, in either form. A fault is on all.
    plain, ours = map(min, zip(*map(errors, range(4)), strict=True))
    assert ours < max(3 * plain, 1e-5)


def test_a_second_process_takes_the_compiled_kernels_from_the_disk():
    operators.Pool(Window((2, 2)), True)(torch.ones(1, 8, 4, 4))
    script = """
from torchslim.fast.cpu import channelwise, launch
print(launch._compiled(channelwise._slide)[0].cache_hits)
"""
    assert python("-c", script).stdout.split() == ["1"]


@pytest.mark.parametrize(
    ("pipeline", "training"), [("inception", False), ("vgg", False), ("vgg", True)]
)
def test_the_resizing_kernel_gives_the_pipelines_pixels(pipeline, training):
    how, draw = Preprocessing(pipeline, (37, 50), training=training), np.random.default_rng(0)
    for seed, shape in enumerate([(1, 1, 3), (20, 333, 3), (500, 61, 3), (90, 70, 1), (64, 64, 3)]):
        pixels = draw.integers(256, size=shape, dtype=np.uint8)[::-1]
        rngs = [np.random.default_rng(seed) if training else None for _ in range(2)]
        view = batched.draw_view(how, pixels, None, rngs[0])
        ours = batched.render(view, pipeline, torch.empty(37, 50, 3), by_kernel=True)
        assert difference(ours.permute(2, 0, 1), how(pixels, rng=rngs[1])) < 1e-6


def test_an_optimised_net_survives_the_move_of_its_weights_to_shared_memory():
    fast = optimize(fill_synthetic(Net("mobilenet_v2", final_endpoint="layer_4")))
    images = torch.rand(2, 3, 32, 32)
    before = fast(images)
    for each in fast.buffers():  # As sending it to another process does.
        each.untyped_storage().share_memory_()
    litter = [torch.full((size,), math.nan) for size in range(8, 200) for _ in range(8)]
    assert torch.equal(fast(images), before) and litter


def test_a_weight_of_another_size_than_its_window_is_left_to_pytorch():
    model = fill_synthetic(Net("resnet_v1_50", final_endpoint="block1")).eval()
    model.conv1.weight = nn.Parameter(torch.randn(64, 3, 3, 3))
    images = torch.rand(2, 3, 32, 32)
    assert difference(optimize(model)(images), model(images).detach()) < 1e-5


def test_batches_with_no_usable_address_are_left_to_pytorch():
    fast = optimize(fill_synthetic(Net("inception_v3", final_endpoint="Conv2d_2a_3x3")))
    images = torch.rand(2, 20, 20, 3)
    message = bytearray(b"?" + images.numpy().tobytes())
    shifted = torch.frombuffer(message, dtype=torch.float32, offset=1).view(images.shape)
    images, shifted = (each.permute(0, 3, 1, 2) for each in (images, shifted))
    assert difference(fast(shifted), fast(images)) < 1e-5
    assert difference(torch.vmap(fast)(images[:, None])[:, 0], fast(images)) < 1e-5


def test_second_derivatives_are_refused():
    x, weight = torch.randn(2, 8, 5, 5), torch.randn(8, 8, 1, 1, requires_grad=True)
    y = autograd.convolve(x, weight, None, Window((1, 1)), 1)
    with pytest.raises(UsageError, match="--strict_slim"):
        torch.autograd.grad(y.sum(), weight, create_graph=True)
