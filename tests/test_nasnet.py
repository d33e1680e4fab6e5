"""What the nets of cells need beyond the golden values: drop path, cuts, training and export."""

import copy
from pathlib import Path

import numpy as np
import pytest
import reference
import torch
from goldens import difference, fill_synthetic, golden, nchw, slim_arrays, slim_variables, uniform
from helpers import assert_identical
from reference import tf, tf1
from reference_nasnet import nasnet
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.data import TensorDataset

import torchslim
from torchslim import create_model, fit, load
from torchslim.eval.adapter import adapt_model
from torchslim.fast import fused_training
from torchslim.fast.rewriting import finish_and_join
from torchslim.io import read_checkpoint
from torchslim.nets.cells import DropPath, schedule_drop_paths
from torchslim.nets.layers import BatchNorm
from torchslim.nets.net import Net
from torchslim.train.frozen import build_network

SMALL = {"num_cells": 3, "num_conv_filters": 6}


def small(name, **options):
    options = {"num_classes": 3, "image_size": 72, **SMALL, **options}
    return fill_synthetic(create_model(name, **options))


@pytest.mark.parametrize("name", ["nasnet_large", "pnasnet_large", "mobilenet_edgetpu_075"])
def test_the_nets_that_need_whole_zoo_have_slims_variables(name):
    variables = slim_variables(Net(name, num_classes=7))
    assert {k: list(v.layout.stored) for k, v in variables.items()} == golden(name)["variables"]


def test_a_step_is_tensorflows_and_its_checkpoint_has_its_variables(request):
    if not request.config.getoption("whole_zoo"):
        pytest.skip("needs --whole-zoo")
    plain = {"dropout_keep_prob": 1, "drop_path_keep_prob": 1}
    model, labels = small("nasnet_large", **plain).double(), np.arange(3)
    images, start = uniform("images", (3, 72, 72, 3)).astype(float), slim_arrays(model)
    data = TensorDataset(nchw(images), torch.tensor(labels))
    flags = {"optimizer": "sgd", "label_smoothing": 0.1, "batch_size": 3, "strict_slim": True}
    run = fit(model, data, **flags, max_number_of_steps=1, clone_on_cpu=True)
    actual = reference.read_all(run.checkpoint)
    with reference.session() as session:
        logits, maps = nasnet("nasnet_large", tf.constant(images), 3, True, **SMALL)
        optimizer = tf1.train.GradientDescentOptimizer(0.01)
        _, update = reference.slim_training(logits, maps, labels, optimizer)
        reference.initialise(session, start)
        session.run(update)
        expected = session.run({v.op.name: v for v in tf1.global_variables()})
    assert sorted(actual) == sorted(expected)
    # Only the unfused batch norm takes float64, and it keeps the biased variance; slim's does not.
    compared = (name for name in expected if not name.endswith("moving_variance"))
    assert max(difference(actual[name], expected[name]) for name in compared) < 1e-6


def test_drop_path_follows_slims_formula():
    model = Net("nasnet_large")
    for step, share in (0, 0), (50_000, 0.2), (10**6, 1):
        model.set_drop_path_step(step)
        for cell, place in (model.cell_stem_0, 1), (model.cell_6, 10), (model.cell_17, 22):
            keep = float(cell.comb_iter_0.left.drop_path.keep_prob)
            assert keep == pytest.approx(1 - 0.3 * place / 22 * share)
    assert not hasattr(model.cell_6.comb_iter_2.right, "drop_path")  # An identity.
    assert not any(isinstance(each, DropPath) for each in Net("nasnet_mobile").modules())


def test_a_recorded_drop_path_drops_whole_images_at_the_present_rate():
    layer, x = DropPath(0.4, 10), torch.ones(2000, 2, 2, 2)
    replay = make_fx(layer)(x)
    assert torch.equal(replay(x), x)
    schedule_drop_paths([layer], 5)
    y = replay(x).flatten(1)
    assert y.unique().tolist() == [0, 1.25] and torch.equal(y.amin(1), y.amax(1))
    assert (y == 0).float().mean() == pytest.approx(0.2, abs=0.03)
    assert torch.equal(layer.eval()(x), x)


def test_a_run_with_drop_path_resumes_exactly(records):
    options = {"image_size": 20, "total_training_steps": 3}
    flags = {"batch_size": 4, "eval_every_n_steps": 0, "optimizer": "sgd", "clone_on_cpu": True}
    for folder, steps in ("whole", 3), ("parts", 2), ("parts", 3):
        model = small("nasnet_cifar", **options)
        fit(model, records, **flags, train_dir=folder, max_number_of_steps=steps)
    assert_identical("parts", "whole")
    assert model.cell_2.comb_iter_0.left.drop_path.keep_prob == pytest.approx(1 - 0.4 * 2 / 3)


@pytest.mark.parametrize("trained", ["", "cell_1", "cell_2", "final_layer"])
def test_a_frozen_trunk_ends_at_any_cell(trained):
    model, images = small("nasnet_large").eval(), torch.rand(2, 3, 72, 72)
    for name, parameter in model.named_parameters():
        parameter.requires_grad = name.startswith((trained, "AuxLogits.FC"))
    network = build_network(adapt_model(model), True, True)
    assert (network.trunk is None) == (not trained)
    pairs = zip(network(images), model(images, aux=True), strict=True)
    assert max(difference(a.detach(), b.detach()) for a, b in pairs) < 1e-5


def test_the_fast_forms_take_in_the_batch_norms():
    model, images = small("pnasnet_large").double(), torch.rand(3, 3, 72, 72).double()
    model.set_drop_path_step(10**6)

    def join(parts):
        joined.extend(part.norm for part in parts)
        return finish_and_join(parts)

    joined, gradients = [], []
    kernels = fused_training.Kernels(join)
    for rewrite in lambda layer: layer, lambda layer: fused_training.fuse(layer, kernels):
        twin = copy.deepcopy(model)
        torch.manual_seed(0)
        outputs = build_network(adapt_model(twin), True, True).rewritten(rewrite)(images)
        sum(each.square().sum() for each in outputs).backward()
        gradients.append(torch.cat([each.grad.flatten() for each in twin.parameters()]))
    assert difference(*gradients) < 1e-8 and twin.cell_1.beginning_bn in joined
    left = [n for n, m in torchslim.optimize(model).named_modules() if isinstance(m, BatchNorm)]
    assert all(name.endswith(("final_path_bn", "stages.1")) for name in left)


def test_a_release_with_only_averages_and_no_auxiliary_head_fine_tunes(records, cli):
    model = small("pnasnet_mobile", num_classes=11, create_aux_logits=False)
    arrays = slim_arrays(model)
    averages = {f"{name}/ExponentialMovingAverage": value for name, value in arrays.items()}
    torchslim.io.write_checkpoint("model.ckpt", averages)
    assert "pnasnet_mobile" in cli("inspect", "model.ckpt").out
    flags = "--image_size=72", "--batch_size=9", "--max_number_of_steps=2", "--train_dir=run"
    scopes = "--trainable_scopes=cell_2,final_layer,aux_1", "--cache_features"
    said = cli("train", "--ckpt=model.ckpt", f"--data={records}", *flags, *scopes).err
    assert "Caching" in said
    trained = read_checkpoint("run")
    moved = {k.split("/")[0] for k, v in arrays.items() if not np.array_equal(trained[k], v)}
    assert moved == {"cell_2", "final_layer"} and "aux_1/aux_logits/FC/weights/RMSProp" in trained
    assert load("run").labels == ["blue", "green", "red"]


@pytest.mark.parametrize("format", ["frozen", "tflite", "saved_model", "onnx"])
def test_export(format, request):
    if format != "frozen" and not request.config.getoption("whole_zoo"):
        pytest.skip("needs --whole-zoo")
    model, images = small("pnasnet_large").eval(), uniform("images", (2, 72, 72, 3))
    assert torchslim.export_model(model, "exported", format=format).difference < 1e-5
    if format == "frozen":
        with reference.session() as session:
            tf1.import_graph_def(tf1.GraphDef.FromString(Path("exported").read_bytes()), name="")
            shares = session.run("final_layer/predictions:0", {"input:0": images})
        assert difference(shares, model(nchw(images)).softmax(1).detach()) < 1e-5


def test_a_net_is_cut_after_any_cell():
    model, images = small("nasnet_large").eval(), torch.rand(1, 3, 72, 72)
    images = images.contiguous(memory_format=torch.channels_last)  # So that all round alike.
    whole = model.end_points(images)
    for end_point in "Stem", "Reduction_Cell_0", "Cell_1":
        cut = small("nasnet_large", final_endpoint=end_point).eval()
        assert torch.equal(cut(images), whole[end_point])
    torchslim.io.write_checkpoint("cut.ckpt", slim_arrays(cut))
    assert torch.equal(load("cut.ckpt", num_cells=3, final_endpoint="Cell_1")(images), cut(images))
    assert difference(torchslim.optimize(cut)(images), cut(images).detach()) < 1e-5


def test_the_auxiliary_head_keeps_its_shapes_at_another_size():
    model = Net("nasnet_mobile", image_size=(300, 420), aux_kernel_size=4, num_classes=7)
    shapes = {name: list(each.layout.stored) for name, each in slim_variables(model).items()}
    assert shapes == golden("nasnet_mobile")["variables"] and not model.aux_fits(300, 420)


def test_initial_values_follow_the_fan_out():
    layer = create_model("nasnet_cifar", num_cells=3).cell_2.comb_iter_0.left.separable_5x5_1
    for kernel, fan_out in (layer.depthwise_weight, 25), (layer.weight, 128):
        assert kernel.detach().std() == pytest.approx((2.6 / fan_out) ** 0.5 * 0.8796, rel=0.03)
