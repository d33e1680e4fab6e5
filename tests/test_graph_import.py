"""Graphs as TensorFlow's own APIs write them, and what importing makes of them."""

import runpy
from pathlib import Path

import numpy as np
import pytest
import torch
from goldens import difference
from makers import attempt, run
from torch import nn

import torchslim
from torchslim import limits
from torchslim.weights import loading

tf = pytest.importorskip("tensorflow")
tf1 = tf.compat.v1

IMAGES = torch.rand(3, 3, 8, 8, generator=torch.Generator().manual_seed(0))
NHWC = IMAGES.permute(0, 2, 3, 1).numpy()


def weights(*shape):
    return np.random.normal(size=shape).astype(np.float32)


def conv(x, name="conv"):
    return tf.nn.conv2d(x, weights(3, 3, 3, 3), 1, "SAME", name=name)


def frozen(build, path="graph.pb"):
    with tf.Graph().as_default() as graph:
        build(tf1.placeholder(tf.float32, [None, 8, 8, 3], "image"))
    Path(path).write_bytes(graph.as_graph_def().SerializeToString())
    return path


def kinds(model):
    return [type(layer).__name__ for layer in model.modules()]


def keras_model(keras):
    layers = keras.layers
    stack = [
        layers.Conv2D(5, 3, strides=2, padding="same"),
        layers.BatchNormalization(moving_mean_initializer="normal"),
        layers.ReLU(),
    ]
    stack += [
        layers.SeparableConv2D(6, 3),
        layers.Flatten(),
        layers.Dropout(0.25),
        layers.Dense(4, "softmax"),
    ]
    return keras.Sequential([keras.Input((8, 8, 3)), *stack])


@pytest.mark.parametrize(
    ("package", "path"),
    [
        ("keras", "m.keras"),
        ("keras", "m.h5"),
        ("tf_keras", "m.h5"),
        ("tf_keras", "saved"),
        ("keras", "saved"),
    ],
)
def test_keras_models(package, path):
    source = keras_model(pytest.importorskip(package))
    source.export(path) if (package, path) == ("keras", "saved") else source.save(path)
    model = torchslim.load_graph(path)
    assert difference(model(IMAGES).detach(), np.asarray(source(NHWC))) < 1e-5
    assert {"Conv2d", "BatchNorm", "Linear"} <= {*kinds(model)}
    assert [each.p for each in model.modules() if isinstance(each, nn.Dropout)] == [0.25] * (
        path != "saved"
    )
    assert torchslim.load(path).num_classes == 4
    if path == "saved":
        assert torchslim.verify(path).first_failure is None
        with torch.no_grad():
            for parameter in model.parameters():
                parameter.mul_(1.5)
        torchslim.save(model, "saved/variables/variables")
        (answer,) = (
            tf.saved_model.load(path).signatures["serving_default"](tf.constant(NHWC)).values()
        )
        assert difference(model(IMAGES).detach(), answer.numpy()) < 1e-5


def test_a_keras_lambda_is_not_run():
    keras = pytest.importorskip("tf_keras")
    keras.Sequential([keras.Input((8, 8, 3)), keras.layers.Lambda(lambda x: x + 1)]).save("m.h5")
    with pytest.raises(torchslim.CheckpointError, match=r"Lambda.*run code"):
        torchslim.load_graph("m.h5")


def test_a_training_graph_with_a_queue_gives_its_logits_with_moving_statistics():
    with tf.Graph().as_default(), tf1.Session() as session:
        queue = tf1.FIFOQueue(2, [tf.float32, tf.int32], [[3, 8, 8, 3], [3]])
        images, labels = queue.dequeue()
        with tf1.variable_scope("norm"):
            gamma, beta = (tf1.get_variable(name, [3]) for name in ("gamma", "beta"))
            mean = tf1.get_variable("moving_mean", [3], trainable=False)
            variance = tf1.get_variable("moving_variance", initializer=[1.0, 2, 3], trainable=False)
        kernel = tf1.get_variable("dense/kernel", [192, 4])

        def net(*statistics):
            x = tf1.nn.fused_batch_norm(
                images, gamma, beta, *statistics, is_training=not statistics
            )[0]
            return tf.matmul(tf.reshape(x, [3, 192]), kernel)

        loss = tf.nn.sparse_softmax_cross_entropy_with_logits(labels, tf.nn.dropout(net(), 0.2))
        tf1.train.AdamOptimizer().minimize(loss)
        session.run(tf1.global_variables_initializer())
        tf1.train.Saver().save(session, "./model.ckpt")
        tf1.train.export_meta_graph("model.ckpt.meta")
        expected = session.run(net(mean, variance), {images: NHWC})
    model = torchslim.load_graph("model.ckpt")
    assert difference(model(IMAGES[:2]).detach(), expected[:2]) < 1e-5
    assert dict(model.named_buffers()).keys() == {"norm.running_mean", "norm.running_var"}
    assert not torch.equal(model.train()(IMAGES), model(IMAGES))
    assert (
        torchslim.io.read_checkpoint(torchslim.save(model, "out/m.ckpt")).keys()
        >= torchslim.io.read_checkpoint("model.ckpt").keys()
    )


def test_a_decoding_prefix_is_cut_off():
    def build(_):
        pixels = tf.cast(tf.io.decode_jpeg(tf1.placeholder(tf.string, []), 3), tf.float32)
        resized = tf1.image.resize_bilinear(tf.expand_dims(pixels, 0), [8, 8])
        tf.nn.softmax(tf.matmul(tf.reshape(resized / 255, [1, 192]), weights(192, 4)))

    model = torchslim.load(frozen(build))
    assert model.transform.name == "0_to_255" and model(IMAGES).shape == (3, 4)
    assert torchslim.verify("graph.pb").first_failure is None


def test_what_cannot_be_imported_names_the_operation_and_where_to_cut():
    def build(x):
        scores = tf.reshape(conv(x), [-1], name="scores")
        tf.image.non_max_suppression(tf.reshape(conv(x, "other"), [-1, 4], name="boxes"), scores, 5)

    with pytest.raises(
        torchslim.CheckpointError, match=r"NonMaxSuppression.*--outputs are boxes.*scores"
    ):
        torchslim.load_graph(frozen(build))
    assert "NonMaxSuppression" in run("inspect graph.pb")
    assert torchslim.load_graph("graph.pb", outputs="boxes,scores")(IMAGES).keys() == {
        "boxes",
        "scores",
    }
    assert attempt("convert graph.pb m.pt --outputs boxs").err.startswith("error: The graph has no")


def test_no_operation_touches_a_file():
    def build(x):
        with tf.control_dependencies([tf.io.write_file("written", "text")]):
            tf.identity(conv(x))

    assert torchslim.verify(frozen(build)).first_failure is None
    assert not Path("written").exists()


def test_names_stay_text_in_source():
    graph = tf1.GraphDef.FromString(Path(frozen(lambda x: [conv(x), conv(x, "b")])).read_bytes())
    odd = "a'); import os; os.mkdir('made') #\n/class/\"\"\""
    for node in graph.node:
        node.name = node.name.replace("conv", odd)
        node.input[:] = [each.replace("conv", odd) for each in node.input]
    Path("graph.pb").write_bytes(graph.SerializeToString())
    run("convert graph.pb model.py")
    assert runpy.run_path("model.py")["load"]()(IMAGES).keys() == {odd, "b"}
    assert not Path("made").exists()


def test_functions_that_call_themselves_are_refused():
    graph = tf1.GraphDef(node=[{"name": "call", "op": "f"}])
    graph.library.function.add(signature={"name": "f"}, node_def=[{"name": "again", "op": "f"}])
    Path("graph.pb").write_bytes(graph.SerializeToString())
    with pytest.raises(torchslim.CheckpointError, match="nested over"):
        torchslim.load_graph("graph.pb")


def test_too_many_nodes_are_refused(monkeypatch):
    monkeypatch.setattr(limits, "GRAPH_NODES", 2)
    with pytest.raises(torchslim.CheckpointError, match="over 2 nodes"):
        torchslim.load_graph(frozen(conv))


def flagged(x):
    flag = tf1.placeholder_with_default(True, [], "normalize")
    scaled, plain = tf.raw_ops.Switch(data=x, pred=flag)[::-1]
    return conv(tf.raw_ops.Merge(inputs=[plain, scaled / 255])[0])


def planar(x):
    y = tf.nn.bias_add(tf.transpose(conv(x), [0, 3, 1, 2]), weights(3), "NCHW")
    return tf.pad(tf.concat([y, y * y], 1), [[0, 0], [0, 0], [1, 1], [0, 0]])


@pytest.mark.parametrize(
    "build",
    [
        lambda x: tf.cast(tf.argmax(tf.squeeze(conv(x)), 2), tf.float32)[None],
        lambda x: tf.nn.softmax(tf.reshape(tf.reshape(conv(x), [-1, 3]), [1, -1])),
        lambda x: tf.reshape(tf.nn.softmax(tf.reshape(conv(x), [-1, 3])), [1, -1, 3]),
        flagged,
        planar,
    ],
)
def test_a_graph_for_one_image_gives_each_of_a_batch_its_own_answer(build):
    with tf.Graph().as_default() as graph, tf1.Session() as session:
        x = tf1.placeholder(tf.float32, [1, 8, 8, 3])
        y = build(x)
        expected = np.concatenate([session.run(y, {x: image[None]}) for image in NHWC])
    Path("graph.pb").write_bytes(graph.as_graph_def().SerializeToString())
    model = torchslim.load_graph("graph.pb", outputs=y.name)
    is_nhwc = expected.ndim == 4 and build is not planar
    for each in model, torchslim.load(torchslim.save(model, "m.pt")):
        actual = each(IMAGES).detach()
        np.testing.assert_allclose(
            actual.permute(0, 2, 3, 1) if is_nhwc else actual, expected, atol=1e-4
        )


def test_a_product_before_a_mask_is_not_taken_for_a_dropouts_scale():
    def build(x):
        y = conv(x)
        return (y * tf.sigmoid(y)) * tf.floor(0.5 + tf.random.uniform(tf.shape(y))) / 0.5

    with pytest.raises(torchslim.CheckpointError, match="RandomUniform"):
        torchslim.load_graph(frozen(build))


def test_the_optimised_form_keeps_the_modules_type_under_autocast():
    model = torchslim.load_graph(frozen(lambda x: tf.nn.relu(conv(conv(x, "first")))))
    with torch.autocast("cpu", torch.bfloat16):
        ours, theirs = torchslim.optimize(model)(IMAGES), model(IMAGES).detach()
    assert ours.dtype == theirs.dtype == torch.bfloat16
    assert difference(ours.float(), theirs.float()) < torch.finfo(torch.bfloat16).eps


def test_the_optimised_form_agrees_on_sums_of_every_kind():
    def build(x):
        y = tf.nn.relu(conv(x) + conv(x))
        y = tf.nn.relu6(tf.reduce_mean(y, [1, 2], True) + conv(y))
        y = tf.nn.batch_normalization(conv(y) + y + x, *(abs(weights(3)) for _ in range(4)), 1e-3)
        return tf.nn.relu(conv(y)) + y

    model = torchslim.load_graph(frozen(build))
    assert difference(torchslim.optimize(model)(IMAGES), model(IMAGES).detach()) < 1e-5


@pytest.mark.parametrize("prefetched", [True, False])
def test_a_training_graph_of_a_stock_net_loads_as_the_zoos(prefetched):
    import reference

    reference.slim()
    from tf_slim.data.prefetch_queue import prefetch_queue

    with tf.Graph().as_default(), tf1.Session() as session:
        batch = tf1.train.batch([tf.random.uniform([64, 64, 3]), tf.constant(1)], 4)
        images, labels = prefetch_queue(batch).dequeue() if prefetched else batch
        logits, _ = reference.slim_net("mobilenet_v1", images, 7, training=True)
        tf1.losses.softmax_cross_entropy(tf.one_hot(labels, 7), logits)
        session.run(tf1.global_variables_initializer())
        tf1.train.Saver().save(session, "run/model.ckpt-1")
    assert isinstance(torchslim.load("run", image_size=64), torchslim.Net)
    assert torchslim.load("run").transform.size == (224 if prefetched else 64)


def test_ambiguous_outputs_are_listed_with_their_shapes():
    with tf.Graph().as_default() as graph:
        x = tf1.placeholder(tf.float32, [None, 8, 8, 3])
        for number in range(9):
            conv(x, f"head{number}")
    Path("graph.pb").write_bytes(graph.as_graph_def(add_shapes=True).SerializeToString())
    with pytest.raises(torchslim.CheckpointError, match=r"head0 \(Conv2D, \[\?, 8, 8, 3\]\)"):
        torchslim.load_graph("graph.pb")


@pytest.mark.parametrize(
    ("shape", "is_planar"),
    [([None, 2, 8, 6], False), ([None, 6, 8, 2], True), ([None, 3, 8, 8], True), (None, True)],
)
def test_an_inputs_layout_comes_from_the_operations_that_read_it(shape, is_planar):
    given = weights(2, *(shape or [0, 3, 8, 8])[1:])
    with tf.Graph().as_default() as graph, tf1.Session() as session:
        x = tf1.placeholder(tf.float32, shape)
        maps = tf.transpose(x / 2, [0, 2, 3, 1]) if is_planar else x / 2
        y = tf.nn.conv2d(maps, weights(2, 2, given.shape[1 if is_planar else 3], 4), 1, "SAME")
        expected = session.run(y, {x: given}).transpose(0, 3, 1, 2)
    Path("graph.pb").write_bytes(graph.as_graph_def().SerializeToString())
    nchw = torch.from_numpy(given if is_planar else given.transpose(0, 3, 1, 2))
    assert difference(torchslim.load_graph("graph.pb")(nchw).detach(), expected) < 1e-5


@pytest.mark.parametrize("fed", [False, True])
def test_spelt_out_layers_become_layers_and_a_guessed_rate_is_announced(fed, caplog):
    def build(x):
        keep = tf1.placeholder(tf.float32, [], "keep") if fed else tf.constant(0.75)
        y = tf.nn.atrous_conv2d(x, weights(3, 3, 3, 5), 2, "SAME")
        y = tf.nn.batch_normalization(y, *(tf.constant(abs(weights(5))) for _ in range(4)), 1e-3)
        return y / keep * tf.floor(keep + tf.random.uniform(tf.shape(y)))

    model = torchslim.load(frozen(build))
    layers = {type(each).__name__: each for each in model.modules()}
    assert len(model.steps) == 3 and layers["Conv2d"].dilation == (2, 2)
    assert len(list(layers["BatchNorm"].buffers())) == 2
    assert layers["Dropout"].p == (0.5 if fed else 0.25)
    assert ("will drop 0.5" in caplog.text) == fed
    assert model(IMAGES).all() and not model.train()(IMAGES).all()


def test_fake_quant_passes_tensorflows_gradient():
    def quantised(x):
        return tf.quantization.fake_quant_with_min_max_vars(x, 0.0, 0.7, 4)

    model = torchslim.load_graph(frozen(lambda x: tf.identity(quantised(x), "y")), outputs="y")
    (actual,) = torch.autograd.grad(model(images := IMAGES.clone().requires_grad_()).sum(), images)
    with tf.GradientTape() as tape:
        y = quantised(x := tf.Variable(IMAGES.numpy()))
    assert np.array_equal(actual, tape.gradient(y, x)) and 0 < actual.mean() < 1


def test_a_stock_graph_builds_its_net_once_and_speaks_only_of_that(monkeypatch, caplog):
    torchslim.export_model(torchslim.create_model("lenet"), "out/model.pb")
    message = tf1.GraphDef.FromString(Path("out/model.pb").read_bytes())
    for node in message.node:
        node.attr.pop("_torchslim", None)
    Path("graph.pb").write_bytes(message.SerializeToString())
    built, build_net = [], loading.build_net
    monkeypatch.setattr(loading, "build_net", lambda *a: built.append(build_net(*a)) or built[-1])
    with caplog.at_level("INFO", "torchslim"):
        assert [torchslim.load("graph.pb")] == built
    assert caplog.text.count("Loaded lenet") == 1 and "Imported" not in caplog.text


def test_verify_compares_an_output_with_a_row_for_each_pixel():
    frozen(lambda x: tf.reshape(conv(x), [-1, 3]))
    assert torchslim.verify("graph.pb").first_failure is None


def test_an_output_that_a_node_does_not_have_is_refused():
    with pytest.raises(torchslim.CheckpointError, match="conv:1, an output that is not computed"):
        torchslim.load_graph(frozen(conv), outputs="conv:1")
