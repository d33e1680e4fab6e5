"""The GPU's training form and its kernels. Without a GPU they run in Triton's interpreter."""

import copy
import math

import pytest
import torch
from goldens import difference, fill_synthetic
from helpers import python

from torchslim import optimize
from torchslim.eval.adapter import adapt_model
from torchslim.fast import fused_training
from torchslim.fast.rewriting import UNBOUNDED, Pending, convolve_and_clamp, finish_and_join
from torchslim.nets.layers import AvgPool, BatchNorm, Conv2d, MaxPool, Norm
from torchslim.nets.net import Net
from torchslim.nets.window import SAME, VALID, Window
from torchslim.runtime.precision import full_float32
from torchslim.train.frozen import build_network

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


@pytest.fixture
def kernels():
    return fused_training.triton_kernels() or pytest.skip("needs Triton")


def maps(*shape):
    return torch.randn(shape, device=DEVICE).contiguous(memory_format=torch.channels_last)


def worst(actual, expected):
    pairs = zip(actual, expected, strict=True)
    return max(difference(a.detach().cpu(), b.detach().cpu()) for a, b in pairs)


@pytest.mark.parametrize(("count", "side", "widths"), [(3, 11, (48, 64, 7, 5)), (2, 1, (32,))])
def test_batch_norm_joins_slices_as_pytorch_does(kernels, count, side, widths):
    bounds = (0.0, math.inf), (0.0, 1.5), (-math.inf, math.inf), (-math.inf, math.inf)
    norms = [
        BatchNorm(width, Norm(0.9, 1e-3, n == 1)).to(DEVICE) for n, width in enumerate(widths[:3])
    ]
    for parameter in (parameter for norm in norms for parameter in norm.parameters()):
        parameter.data.normal_()
    inputs, results = maps(count, sum(widths), side, side) * 2 + 5, []
    grad = torch.randn_like(inputs)
    for join in kernels.join, finish_and_join:
        x, own = inputs.clone().requires_grad_(), copy.deepcopy(norms)
        y = join(
            [Pending(*each) for each in zip(x.split(widths, 1), [*own, None], bounds, strict=False)]
        )
        y.backward(grad)
        grads = [parameter.grad for norm in own for parameter in norm.parameters()]
        results.append([y, x.grad, *grads, *(each for norm in own for each in norm.buffers())])
    assert worst(*results) < 1e-5


@pytest.mark.parametrize("bounds", [UNBOUNDED, (0.0, math.inf), (0.0, 1.5)])
def test_a_norm_adds_a_shortcut_before_its_clamp(kernels, bounds):
    norm, inputs, results = BatchNorm(40, Norm(0.9, 1e-3, True)).to(DEVICE), maps(3, 80, 9, 7), []
    grad = maps(3, 40, 9, 7)
    for join in kernels.join, finish_and_join:
        x, own = inputs.clone().requires_grad_(), copy.deepcopy(norm)
        y = join([Pending(x[:, :40], own, bounds, x[:, 40:])])
        y.backward(grad)
        results.append([y, x.grad, own.weight.grad, own.bias.grad])
    assert worst(*results) < 1e-5


@pytest.mark.parametrize(
    ("adds", "bounds"), [(True, UNBOUNDED), (True, (0.0, 4.0)), (False, (0.0, 4.0))]
)
def test_a_convolution_with_its_bias_sum_and_clamp(kernels, adds, bounds):
    inputs = maps(3, 5, 19, 7), maps(70, 5, 3, 3), maps(70, 1, 1, 1).flatten(), maps(3, 70, 19, 7)
    results, grad = [], maps(3, 70, 19, 7)
    for convolve in kernels.convolve, convolve_and_clamp:
        x, weight, bias, plus = own = [each.clone().requires_grad_() for each in inputs]
        with full_float32():
            y = convolve(x, weight, bias, Window((3, 3)), 1, plus if adds else None, bounds)
            results.append([y, *torch.autograd.grad(y, own[: 3 + adds], grad)])
    assert worst(*results) < 1e-5


@pytest.mark.parametrize("kind", [MaxPool, AvgPool])
@pytest.mark.parametrize(
    ("size", "stride", "padding"),
    [(3, 2, VALID), (3, 1, SAME), (3, 2, SAME), (5, 3, VALID), (1, 2, VALID)],
)
def test_pools_match_pytorch(kernels, kind, size, stride, padding):
    layer, inputs, results = kind(Window((size, size), stride, padding)), maps(2, 40, 8, 7), []
    for pool in kernels.pool, lambda layer, x: layer(x.contiguous()):
        x = inputs.clone().requires_grad_()
        y = pool(layer, x[:, 16:])
        y.square().sum().backward()
        results.append([y, x.grad])
    assert worst(*results) < 1e-5


def gradients_of_both_forms(model, images, kernels):
    aux, results = model.aux_fits(*images.shape[2:]), []
    for fused in True, False:
        twin = copy.deepcopy(model).to(
            images.device, images.dtype, memory_format=torch.channels_last
        )
        network = build_network(adapt_model(twin), aux, may_rewrite=fused)
        if fused:
            network = network.rewritten(lambda layer: fused_training.fuse(layer, kernels))
        torch.manual_seed(0)
        outputs = network(images)
        sum((each * torch.randn(each.shape, device=DEVICE)).sum() for each in outputs).backward()
        grads = torch.cat([each.grad.flatten() for each in twin.parameters()])
        results.append([*outputs, grads, torch.cat(list(twin.buffers()))])
    return results


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("inception_v3", {"depth_multiplier": 0.1, "image_size": 107}),
        ("inception_resnet_v2", {"final_endpoint": "Mixed_6a", "image_size": 43}),
        ("inception_v2", {"depth_multiplier": 0.1, "image_size": 40}),
        ("resnet_v1_50", {"depth_multiplier": 0.1, "image_size": 40}),
        ("resnet_v2_50", {"depth_multiplier": 0.1, "image_size": 40}),
        ("mobilenet_v2", {"final_endpoint": "layer_5", "image_size": 40}),
        ("mobilenet_v3_small", {"image_size": 40}),
    ],
)
@pytest.mark.parametrize("statistics", ["batch's", "frozen"])
def test_the_fused_form_has_the_nets_gradients(name, options, statistics):
    model = fill_synthetic(Net(name, num_classes=5, **options)).train()
    for layer in model.modules():
        if isinstance(layer, BatchNorm):
            layer.train(statistics != "frozen")
    images = maps(3, 3, model.image_size, model.image_size).double()
    plain = fused_training.Kernels()
    assert worst(*gradients_of_both_forms(model, images, plain)) < 1e-8


@pytest.mark.parametrize(
    ("name", "end"),
    [("resnet_v1_50", "block1"), ("inception_resnet_v2", "Mixed_6a"), ("mobilenet_v2", "layer_4")],
)
def test_the_fast_forms_keep_an_activation_before_a_sum(name, end):
    model = fill_synthetic(Net(name, final_endpoint=end, image_size=43)).to(DEVICE, torch.float64)
    for layer in model.modules():
        if isinstance(layer, Conv2d):
            layer.activation = torch.nn.SiLU()
    images = maps(2, 3, 43, 43).double()
    assert worst([optimize(model)(images)], [model.eval()(images)]) < 1e-8
    assert worst(*gradients_of_both_forms(model.train(), images, fused_training.Kernels())) < 1e-8


def test_a_gamma_that_was_added_later_gets_its_own_gradient(kernels):
    norm, x = BatchNorm(8, Norm(0.9, 1e-3, False)), maps(2, 8, 5, 5)
    norm.weight = torch.nn.Parameter(torch.rand(8))
    parts, variables = [Pending(x, norm.to(DEVICE))], [norm.weight, norm.bias]
    joins = kernels.join, finish_and_join
    grads = (torch.autograd.grad((join(parts) + 1).square().sum(), variables) for join in joins)
    assert worst(*grads) < 1e-5


def test_the_fused_form_on_the_kernels(kernels):
    options = {"depth_multiplier": 0.1, "min_depth": 5, "final_endpoint": "Mixed_5b"}
    model = fill_synthetic(Net("inception_v3", **options)).train()
    with full_float32():
        assert worst(*gradients_of_both_forms(model, maps(2, 3, 43, 43), kernels)) < 1e-4


def test_the_kernels_compile_for_a_gpu(kernels, monkeypatch):
    """The interpreter accepts code that the compiler refuses. This needs no driver."""
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    monkeypatch.setenv("TRITON_CACHE_DIR", "cache")
    program = """
import torch, triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from triton.runtime.jit import JITFunction, mangle_type
from torchslim.fast import fused_training
from torchslim.nets.layers import *

def compile_only(kernel, *arguments, **_):
    given = list(zip(kernel.params, arguments, strict=True))
    types = {p.name: "constexpr" if p.is_constexpr else mangle_type(value) for p, value in given}
    constants = {p.name: value for p, value in given if p.is_constexpr}
    source = ASTSource(kernel, types, constants)
    print(kernel.__name__, len(triton.compile(source, GPUTarget("cuda", 90, 32)).asm["cubin"]))

JITFunction.run = compile_only
join, pool, convolve = fused_training.triton_kernels()
x = torch.zeros(2, 48, 9, 9, dtype=torch.bfloat16, requires_grad=True)
y = join([fused_training.Pending(x, BatchNorm(48, Norm(0.9, 1e-3, False)), (0.0, math.inf), x)])
y = convolve(y, x.new_zeros(48, 48, 1, 1), torch.zeros(48), Window((1, 1)), 1, x, (0.0, 6.0))
pool(MaxPool(Window((3, 3), 2)), pool(AvgPool(Window((3, 3))), y)).sum().backward()"""
    assert len(python("-c", program).stdout.splitlines()) == 12
