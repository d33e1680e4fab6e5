"""The way back: modules and imported graphs that go out to TensorFlow again."""

from pathlib import Path

import numpy as np
import pytest
import torch
from goldens import difference
from makers import mobilenet, run
from test_graph_import import IMAGES, NHWC, conv, frozen, weights
from torch import nn

import torchslim
from torchslim.graphs import operations

tf = pytest.importorskip("tensorflow")
tf1 = tf.compat.v1


def test_a_checkpoint_with_its_owners_head_gives_features_and_restores_under_any_attribute(caplog):
    arrays = dict(torchslim.io.read_checkpoint(torchslim.save(source := mobilenet(7), "m.ckpt")))
    arrays |= {"head/kernel": weights(256, 2), "head/bias": weights(2)}
    torchslim.io.write_checkpoint("own.ckpt", arrays)
    assert torchslim.load("own.ckpt").num_classes == 0 and "head/kernel" in caplog.text

    module = nn.ModuleDict({"trunk": mobilenet(0), "head": nn.Linear(256, 2)})
    torchslim.restore(module, "own.ckpt", flatten={})
    assert torch.equal(module["trunk"].Conv2d_0.weight, source.Conv2d_0.weight)
    back = torchslim.io.read_checkpoint(torchslim.save(module, "back.ckpt", flatten={}))
    assert back.keys() <= arrays.keys() and np.array_equal(
        back["head/kernel"], arrays["head/kernel"]
    )


@pytest.mark.parametrize(
    "layer",
    [
        nn.Upsample(scale_factor=2),
        nn.Upsample((5, 11), mode="bilinear"),
        nn.Upsample((12, 9), mode="bilinear", align_corners=True),
        nn.Upsample((12, 5), mode="nearest-exact"),
        nn.ConvTranspose2d(3, 2, 4, 2, 1),
        nn.ConvTranspose2d(3, 2, 3, 2, 1, 1),
    ],
    ids=str,
)
def test_a_decoder_exports_and_comes_back(layer):
    class Embedding(nn.Sequential):
        def forward(self, x):
            return nn.functional.normalize(super().forward(x).flatten(1))

    module = Embedding(nn.Conv2d(3, 3, 1), layer).eval()
    torchslim.export_model(module, "out/model.pb", input_shape=(3, 8, 8))
    assert (
        difference(torchslim.load("out/model.pb")(IMAGES).detach(), module(IMAGES).detach()) < 1e-5
    )


def test_an_export_opens_with_import_meta_graph(small_checkpoint):
    Path("out").mkdir()
    for _ in range(2):
        run(f"export --ckpt {small_checkpoint} --output out/model.ckpt.meta --overwrite")
    images = torch.rand(2, 3, 32, 32)
    with tf.Graph().as_default(), tf1.Session() as session:
        tf1.train.import_meta_graph("out/model.ckpt.meta").restore(session, "out/model.ckpt")
        feeds = {"input:0": images.permute(0, 2, 3, 1).numpy()}
        actual = session.run("MobilenetV1/Predictions/Reshape_1:0", feeds)
    assert difference(actual, torchslim.load(small_checkpoint)(images).softmax(1).detach()) < 1e-5


def test_statistics_that_have_no_place_to_go_back_to_stand_still():
    def build(x):
        ones = tf.constant(abs(weights(3)))
        return tf1.nn.fused_batch_norm(
            conv(x), weights(3), weights(3), ones, ones, is_training=False
        )[0]

    model = torchslim.load_graph(frozen(build))
    model.train()(IMAGES)
    assert torch.equal(
        torchslim.load_graph(torchslim.save(model, "b.pb"))(IMAGES), model.eval()(IMAGES)
    )


def test_restored_modules_keep_every_trained_value():
    def module():
        return nn.ModuleDict({"c": nn.Conv2d(3, 2, 1), "bn": nn.BatchNorm2d(2)})

    statistics = {
        f"net/bn/{name}": weights(2) for name in ("beta", "moving_mean", "moving_variance")
    }
    torchslim.io.write_checkpoint(
        "a.ckpt", {"net/c/kernel": weights(1, 1, 3, 2), "net/c/bias": weights(2), **statistics}
    )
    first, second = (torchslim.restore(module(), "a.ckpt") for _ in range(2))
    nn.init.constant_(second["bn"].weight, 2)
    assert torchslim.restore(module(), torchslim.save(second, "b.ckpt"))["bn"].weight.tolist() == [
        2,
        2,
    ]
    both = torchslim.save(nn.ModuleDict({"x": first, "y": second}), "both.ckpt")
    again = torchslim.restore(nn.ModuleDict({"x": module(), "y": module()}), both)
    assert [again[key]["bn"].weight[0].item() for key in "xy"] == [1, 2]


@pytest.mark.parametrize("format", ["frozen", "saved_model", "tflite", "onnx"])
def test_several_outputs_export_under_their_names(format):
    class Heads(nn.Module):
        def forward(self, x):
            return {"mask": x.sigmoid(), "mean colour": x.mean((2, 3))}

    imported = torchslim.load_graph(frozen(lambda x: [conv(x, "a"), conv(x, "b")]))
    for model, names in (Heads(), {"mask", "mean_colour"}), (imported, {"a", "b"}):
        exported = torchslim.export_model(
            model, f"{min(names)}/", input_shape=(3, 8, 8), format=format
        )
        assert {port.name for port in exported.outputs} == names and exported.difference < 1e-5


def test_what_both_directions_share_goes_out_and_comes_back():
    class Everything(nn.Module):
        def forward(self, x):
            results = [function(x * x + 0.1) for function in operations.UNARY.values()]
            results += [function(x, x * x + 1) for function in operations.ARITHMETIC.values()]
            results += [x - getattr(x, n)((2, 3), True) for n in operations.REDUCTIONS.values()]
            return torch.cat([*results, nn.functional.leaky_relu(-x, negative_slope=0.3)], 1)

    for name in "lite/model.tflite", "out/model.pb":
        torchslim.export_model(Everything(), name, input_shape=(3, 8, 8))
    written = {node.op for node in tf1.GraphDef.FromString(Path(name).read_bytes()).node}
    assert written >= {*operations.UNARY, *operations.ARITHMETIC, *operations.REDUCTIONS}
    back = torchslim.load_graph(name, outputs="output")
    torch.testing.assert_close(back(IMAGES), Everything()(IMAGES))


@pytest.mark.parametrize("sizes", [[1, 64, 3], [1, -1, 3]])
def test_a_graph_for_one_image_exports_for_any_batch(sizes):
    with tf.Graph().as_default() as graph:
        tf.reshape(conv(tf1.placeholder(tf.float32, [1, 8, 8, 3])), sizes)
    Path("graph.pb").write_bytes(graph.as_graph_def().SerializeToString())
    model = torchslim.load_graph("graph.pb")
    torchslim.export_model(model, "out/model.pb", input_shape=(3, 8, 8))
    with tf.Graph().as_default(), tf1.Session() as session:
        tf1.import_graph_def(tf1.GraphDef.FromString(Path("out/model.pb").read_bytes()), name="")
        assert difference(model(IMAGES).detach(), session.run("output:0", {"input:0": NHWC})) < 1e-5
