"""Each fast form against the module or pipeline that it is derived from."""

import copy
import pickle
import platform
from collections import Counter
from functools import partial

import numpy as np
import pytest
import torch
from goldens import difference, fill_synthetic
from helpers import assert_identical, python
from torch.fx.experimental.proxy_tensor import make_fx

import torchslim
from torchslim import UsageError, fit, optimize
from torchslim.eval.adapter import adapt_model
from torchslim.fast import cpu, fused_training
from torchslim.fast.fused import FusedConv
from torchslim.fast.training import training_form
from torchslim.io import read_checkpoint
from torchslim.nets.net import Net
from torchslim.train.feature_cache import FeatureCache
from torchslim.train.frozen import Network, build_network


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


@pytest.mark.parametrize("trained", ["", "Mixed_6b", "Mixed_7c", "Logits"])
def test_the_trunk_and_the_rest_are_the_net(trained):
    model = fill_synthetic(
        Net("inception_v3", num_classes=3, image_size=107, depth_multiplier=0.5)
    ).eval()
    for name, parameter in model.named_parameters():
        parameter.requires_grad = name.startswith((trained, "AuxLogits.Conv2d_2"))
    images, network = torch.rand(4, 3, 107, 107), build_network(adapt_model(model), True, True)
    assert (network.trunk is None) == (not trained)
    rest = network.rewritten(training_form).rest
    ours, theirs = Network(network.trunk, rest)(images), model(images, aux=True)
    assert max(difference(a.detach(), b.detach()) for a, b in zip(ours, theirs, strict=True)) < 1e-5
    assert {p for p in model.parameters() if p.requires_grad} <= set(rest.parameters())


@pytest.fixture
def heads(small_checkpoint, records):
    flags = {"batch_size": 9, "clone_on_cpu": True, "optimizer": "rmsprop"}
    return {"ckpt": small_checkpoint, "data": records, **flags}


def test_the_cache_draws_a_fresh_view_every_fifth_epoch(heads, monkeypatch, cli):
    encode, seen = FeatureCache._encode, []
    monkeypatch.setattr(
        FeatureCache, "_encode", lambda self, n, draws: seen.extend(draws) or encode(self, n, draws)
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


@pytest.mark.parametrize("strict", [False, True])
def test_the_fast_forms_are_chosen_unless_strict(records, strict, monkeypatch):
    calls = Counter()

    def count(owner, name):
        function = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *a, **k: calls.update([name]) or function(*a, **k))

    count(fused_training.Kernels, "apply"), count(FusedConv, "forward")
    model = torchslim.create_model(
        "resnet_v1_50", num_classes=3, depth_multiplier=0.6, image_size=32
    )
    flags = {
        "batch_size": 12,
        "max_number_of_steps": 1,
        "strict_slim": strict,
        "clone_on_cpu": True,
    }
    fit(
        model,
        records,
        trainable_scopes="block2,logits",
        eval_every_n_steps=0,
        image_size=64,
        **flags,
    )
    expected = {"apply", "forward"} if cpu.is_available() else {"forward"}  # The frozen trunk, too.
    assert set(calls) == (set() if strict else expected)
    calls.clear()
    monkeypatch.setattr("torchslim.eval.adapter._REPAID_AFTER", 27)
    torchslim.evaluate(model, records, dataset_split_name="train", clone_on_cpu=True)
    assert set(calls) == {"forward"}


def test_compile_compiles_once_and_gives_the_same_weights(records, monkeypatch):
    graphs, compile_module = [], torch.nn.Module.compile

    def backend(graph, _):
        graphs.append(graph)
        return graph.forward

    monkeypatch.setattr(
        torch.nn.Module,
        "compile",
        lambda self, options, **how: compile_module(self, backend=backend, **how),
    )
    torch.compiler.reset()
    flags = {"model_name": "mobilenet_v1_025", "image_size": 32, "max_number_of_steps": 4}
    flags |= {"data": records, "warmup_epochs": 1, "batch_size": 8, "clone_on_cpu": True}
    compiled = fit(**flags, compile=True, train_dir="compiled")
    assert len(graphs) == 1
    monkeypatch.setattr(fused_training, "cpu_kernels", lambda: None)  # The compiler has its own.
    assert_identical(compiled.checkpoint, fit(**flags, train_dir="eager").checkpoint)


@pytest.mark.parametrize(
    "fault", ["sys.modules['numba'] = None", "os.environ['NUMBA_DISABLE_JIT'] = '1'"]
)
def test_without_the_kernels_only_speed_is_lost(fault):
    script = f"""
import os, sys
{fault}
import torch, torchslim
from torchslim.fast import cpu
model = torchslim.create_model("mobilenet_v2", final_endpoint="layer_4").eval()
images = torch.rand(2, 3, 64, 64)
error = (torchslim.optimize(model)(images) - model(images)).abs().max() / model(images).abs().max()
print(cpu.is_available(), float(error) < 1e-5)
"""
    assert python("-c", script).stdout.split() == ["False", "True"]


@pytest.mark.parametrize(
    ("name", "options"),
    [("mobilenet_v2", {}), ("resnet_v2_50", {}), ("inception_v1", {"global_pool": True})],
)
def test_one_optimised_model_serves_any_batch_and_size(name, options):
    model = fill_synthetic(Net(name, num_classes=99, image_size=64, **options)).eval()
    fast, in_float64 = optimize(model), copy.deepcopy(model).double()
    for shape in (5, 3, 64, 64), (1, 3, 64, 64), (2, 3, 63, 58), (1, 3, 33, 36):
        images = torch.rand(shape)
        assert difference(fast(images), in_float64(images.double()).detach()) < 1e-5
    images = torch.rand(4, 3, 64, 64)
    exact = model(images).detach()
    with torch.autocast("cpu", torch.bfloat16):  # No further off than PyTorch's own operators.
        ours, theirs = (difference(each(images).detach().float(), exact) for each in (fast, model))
        assert fast(images).dtype == model(images).dtype
    assert 0 < ours < 2 * theirs


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="It asks glibc.")
def test_training_reuses_memory_and_leaves_mallocs_settings():
    script = """
import ctypes, resource, torch
from torchslim.fast.memory import reusing_memory
def faults(size):
    for _ in range(9):  # Until the heap has settled.
        torch.ones(size, dtype=torch.uint8)
    before = resource.getrusage(0).ru_minflt
    torch.ones(size, dtype=torch.uint8)
    return resource.getrusage(0).ru_minflt - before
libc = ctypes.CDLL(None)
libc.mallopt(-3, 1 << 16)  # The user's own threshold, above which blocks go back at once.
with reusing_memory():
    pass
as_set = faults(20 << 20)
libc.mallopt(-3, 32 << 20)  # Where glibc's own ends up.
with reusing_memory():
    print(faults(100 << 20), as_set)
"""
    reusing, as_set = map(int, python("-c", script).stdout.split())
    assert reusing < 5 < as_set


def test_a_plain_net_gives_its_maps_as_it_got_them_and_hooks_see_whole_batches():
    model, images = fill_synthetic(Net("mobilenet_v1_025")).eval(), torch.rand(20, 3, 224, 224)
    quick, seen = model.forward_features(images), []
    model.Conv2d_0.register_forward_hook(lambda _, __, y: seen.append(y.view(20, -1)))
    assert quick.is_contiguous() and quick.requires_grad
    assert difference(quick.detach(), model.forward_features(images).detach()) < 1e-5
    assert len(seen) == 1


def test_streams_give_the_batchs_answers_and_leave_the_thread_count(request):
    request.addfinalizer(partial(torch.set_num_threads, torch.get_num_threads()))
    torch.set_num_threads(2)
    model = fill_synthetic(Net("resnet_v1_50", final_endpoint="block1")).eval()
    images = torch.rand(9, 3, 40, 40)
    with torch.inference_mode():
        assert difference(optimize(model)(images), model(images)) < 1e-5
    assert torch.get_num_threads() == 2


def test_a_tracer_sees_every_operation_of_an_optimised_net():
    fast = optimize(fill_synthetic(Net("mobilenet_v2", final_endpoint="layer_4")))
    traced, images = make_fx(fast)(torch.rand(2, 3, 32, 32)), torch.rand(2, 3, 32, 32)
    assert difference(traced(images), fast(images)) < 1e-5


def test_sibling_pointwise_convolutions_become_one_beside_a_pooled_branch():
    fast = optimize(Net("inception_v3", final_endpoint="Mixed_5b"))
    widths = [len(each.weight) for each in fast.modules() if isinstance(each, FusedConv)]
    assert 64 + 48 + 64 in widths
