"""Each operation that is imported, against TensorFlow, over seeded choices of its attributes."""

from pathlib import Path

import numpy as np
import pytest
import torch

import torchslim
from torchslim.graphs.operations import OPERATIONS

tf = pytest.importorskip("tensorflow")
tf1, raw = tf.compat.v1, tf.raw_ops
TRIES = 8


class Draw:
    def __init__(self, seed):
        self.rng = np.random.default_rng(seed)

    def int(self, low, high):
        return int(self.rng.integers(low, high + 1))

    def flag(self):
        return bool(self.int(0, 1))

    def of(self, *choices):
        return choices[self.int(0, len(choices) - 1)]

    def array(self, *shape):
        return self.rng.normal(size=shape).astype(np.float32)

    def window(self, most=3):
        return [1, self.int(1, most), self.int(1, most), 1]

    def padding(self):
        return self.of("SAME", "VALID")

    def margins(self):
        return [[0, 0], *([self.int(0, 2), self.int(0, 2)] for _ in range(3))]

    def operand(self, x):
        return self.of(
            1.5, self.array(4), self.array(1, 1, 1, 4), self.array(x.shape[2], 1), tf.sin(x)
        )

    def grid(self):
        return self.of({}, {"align_corners": True}, {"half_pixel_centers": True})

    def bits(self):
        return {"num_bits": self.int(2, 8), "narrow_range": self.flag()}


def convolution(x, d):
    kernel, dilated = d.array(d.int(1, 3), d.int(1, 3), 4, 5), d.flag()
    strides, rates = ([1] * 4, d.window(2)) if dilated else (d.window(), [1] * 4)
    return tf.nn.conv2d(
        x, kernel, strides, d.of("SAME", "VALID", [*d.margins()[:3], [0, 0]]), dilations=rates
    ) + d.array(5)


def depthwise(x, d):
    stride, kernel = d.int(1, 2), d.array(d.int(1, 3), 3, 4, d.int(1, 2))
    rates = [d.int(1, 2)] * 2 if stride == 1 else None
    return tf.nn.depthwise_conv2d(x, kernel, [1, stride, stride, 1], d.padding(), dilations=rates)


def transposed(x, d):
    side, stride, padding = d.int(1, 4), d.int(1, 3), d.padding()
    grown = [
        n * stride - d.int(0, stride - 1) + (side - 1) * (padding == "VALID") for n in x.shape[1:3]
    ]
    return tf.nn.conv2d_transpose(
        x, d.array(side, side, 3, 4), [tf.shape(x)[0], *grown, 3], stride, padding
    )


def batch_norm(x, d):
    gamma, beta, mean, variance = d.array(4), d.array(4), d.array(4), abs(d.array(4))
    epsilon = d.of(1e-3, 0.1)
    if d.flag():
        return tf.nn.batch_normalization(
            x, mean, variance, d.of(beta, None), d.of(gamma, None), epsilon
        )
    fused = d.of(raw.FusedBatchNorm, raw.FusedBatchNormV2, raw.FusedBatchNormV3)
    if training := d.flag():
        mean = variance = []
    return fused(
        x=x,
        scale=gamma,
        offset=beta,
        mean=mean,
        variance=variance,
        epsilon=epsilon,
        is_training=training,
    )[0]


def strided_slice(x, d):
    spans = slice(None), slice(1, None, 2), slice(None, None, -1), slice(-2, 0, -2), slice(1, 3)
    return x[
        d.of(
            (..., d.of(*spans)),
            (slice(None), d.of(*spans), 1, None, d.of(*spans)),
            (..., None, 0),
            (..., d.of(*spans), -1),
        )
    ]


def dequantized(x, d):
    kind, (low, high) = d.of(tf.quint8, tf.qint8), sorted(d.array(2) + np.float32([-2, 2]))
    codes = tf.constant(d.rng.integers(0, 127, 4), kind)
    return x * raw.Dequantize(
        input=codes, min_range=low, max_range=high, mode=d.of("MIN_COMBINED", "MIN_FIRST", "SCALED")
    )


def even(x):
    return x[:, :6, :6]


def as_float(y):
    return tf.cast(y, tf.float32)


UNARY = (
    "Abs Ceil Cos Erf Erfc Exp Floor Neg Rint Round Sigmoid Sign Sin Square Tanh ZerosLike OnesLike"
)
BINARY = "Add AddV2 Sub Mul RealDiv Div FloorDiv FloorMod Maximum Minimum SquaredDifference"
BINARY += " Less LessEqual Greater GreaterEqual Equal NotEqual"
CASES = {
    **{op: lambda x, d, op=op: getattr(raw, op)(x=x * 3) for op in UNARY.split()},
    **{
        op: lambda x, d, op=op: getattr(raw, op)(x=x * x + 0.1)
        for op in ["Inv", "Log", "Log1p", "Reciprocal", "Rsqrt", "Sqrt"]
    },
    **{
        op: lambda x, d, op=op: getattr(raw, op)(features=x * 4)
        for op in ["Elu", "Relu", "Relu6", "Selu", "Softplus", "Softsign"]
    },
    **{
        op: lambda x, d, op=op: as_float(
            getattr(raw, op)(**dict(zip(d.of("xy", "yx"), (x + 5, d.operand(x)), strict=True)))
        )
        for op in BINARY.split()
    },
    **{
        op: lambda x, d, op=op: getattr(raw, op)(
            input=x, axis=d.of([1, 2], [3], -1, [2, 3], [1]), keep_dims=d.flag()
        )
        for op in ["Max", "Mean", "Min", "Prod", "Sum"]
    },
    **{
        op: lambda x, d, op=op: as_float(
            getattr(raw, op)(input=x > 0, axis=d.of([1, 2], 3), keep_dims=d.flag())
        )
        for op in ("All", "Any")
    },
    **{
        op: lambda x, d, op=op: as_float(getattr(raw, op)(input=x, dimension=d.of(1, 3, -1)))
        for op in ("ArgMax", "ArgMin")
    },
    **{
        op: lambda x, d, op=op: as_float(getattr(raw, op)(x=x > 0, y=x * x > 1))
        for op in ("LogicalAnd", "LogicalOr")
    },
    **{op: lambda x, d, op=op: getattr(raw, op)(logits=x) for op in ("Softmax", "LogSoftmax")},
    **{
        op: lambda x, d, op=op: getattr(raw, op)(value=x, bias=d.array(4))
        for op in ("BiasAdd", "BiasAddV1")
    },
    **{
        op: lambda x, d, op=op: getattr(raw, op)(
            images=x, size=[d.int(1, 20), d.int(1, 20)], **d.grid()
        )
        for op in ("ResizeBilinear", "ResizeNearestNeighbor")
    },
    **{
        op: lambda x, d, op=op: getattr(raw, op)(x=x, y=x, **{d.of("adj_x", "adj_y"): True})
        for op in ("BatchMatMul", "BatchMatMulV2")
    },
    **{
        op: lambda x, d, op=op: x * as_float(getattr(raw, op)(input=x))
        for op in ("Rank", "Shape", "Size")
    },
    "AddN": lambda x, d: tf.add_n([x, x * x, tf.sin(x)]),
    "AvgPool": lambda x, d: tf.nn.avg_pool2d(x, d.window(4), d.window(), d.padding()),
    "MaxPool": lambda x, d: tf.nn.max_pool2d(x, d.window(4), d.window(), d.padding()),
    "BatchToSpaceND": lambda x, d: tf.batch_to_space(
        tf.tile(x, [3, 1, 1, 1]), [2, 3], d.margins()[1:3]
    ),
    "SpaceToBatchND": lambda x, d: tf.space_to_batch(
        even(x), [2, 3], [d.of([0, 0], [1, 1]), d.of([1, 2], [3, 0])]
    ),
    "Cast": lambda x, d: as_float(
        tf.cast(abs(x) * 20, d.of(tf.int32, tf.uint8, tf.bool, tf.float16))
    ),
    "ClipByValue": lambda x, d: raw.ClipByValue(
        t=x, clip_value_min=-0.5, clip_value_max=d.of(0.0, 1.0)
    ),
    "Concat": lambda x, d: raw.Concat(concat_dim=d.int(1, 3), values=[x, x * x]),
    "ConcatV2": lambda x, d: tf.concat(
        [x, d.of(tf.sin(x), tf.reshape(x, tf.shape(x)))], d.of(1, 2, 3, -1)
    ),
    "Conv2D": convolution,
    "Conv2D dilated by blocks": lambda x, d: tf.nn.atrous_conv2d(
        x, d.array(3, d.int(1, 3), 4, 2), d.int(2, 3), d.padding()
    ),
    "Conv2D with a computed kernel": lambda x, d: tf.nn.conv2d(
        x, tf.tanh(d.array(3, 2, 4, 2)), d.window(), d.padding()
    ),
    "Conv2DBackpropInput": transposed,
    "DepthwiseConv2dNative": depthwise,
    "DepthToSpace": lambda x, d: tf.nn.depth_to_space(tf.concat([x, x * x, -x], 3), 2),
    "SpaceToDepth": lambda x, d: tf.nn.space_to_depth(even(x), d.int(2, 3)),
    "Dequantize": dequantized,
    "ExpandDims": lambda x, d: tf.expand_dims(x, d.of(1, 3, -1)),
    "FakeQuantWithMinMaxArgs": lambda x, d: raw.FakeQuantWithMinMaxArgs(
        inputs=x, min=d.of(-1.3, 0, 0.2), max=1.1, **d.bits()
    ),
    "FakeQuantWithMinMaxVars": lambda x, d: raw.FakeQuantWithMinMaxVars(
        inputs=x, min=d.of(-1.3, 0.0), max=0.7, **d.bits()
    ),
    "FakeQuantWithMinMaxVarsPerChannel": lambda x, d: raw.FakeQuantWithMinMaxVarsPerChannel(
        inputs=x, min=-abs(d.array(4)), max=abs(d.array(4)), **d.bits()
    ),
    "Fill": lambda x, d: x + tf.fill(tf.shape(x), d.of(2.0, -1.0)),
    "FusedBatchNorm": batch_norm,
    "Gather": lambda x, d: raw.Gather(params=x, indices=[1, 0, d.int(0, 1)]),
    "GatherV2": lambda x, d: tf.gather(x, d.of([2, 1, 0], 1, [[0], [3]]), axis=d.of(1, 3, -1)),
    "LeakyRelu": lambda x, d: tf.nn.leaky_relu(x, d.of(0.1, 0.3)),
    "LogicalNot": lambda x, d: as_float(~(x > 0)),
    "LRN": lambda x, d: tf.nn.lrn(x, d.int(1, 5), d.of(1.0, 2.0), d.of(1e-4, 1.0), d.of(0.5, 0.75)),
    "MatMul": lambda x, d: (
        tf.matmul(tf.reshape(x, [-1, 4]), d.array(4, 4), transpose_b=d.flag()) + d.array(4)
    ),
    "MirrorPad": lambda x, d: tf.pad(x, d.margins(), d.of("REFLECT", "SYMMETRIC")),
    "Pad": lambda x, d: tf.pad(x, d.margins()),
    "PadV2": lambda x, d: tf.pad(x, d.margins(), constant_values=2.5),
    "Pack": lambda x, d: tf.stack([x, -x], d.of(1, 3, -1)),
    "Unpack": lambda x, d: tf.unstack(x, axis=d.int(1, 3))[d.int(0, 3)],
    "Pow": lambda x, d: abs(x) ** d.of(2.0, 0.5, abs(d.array(4))),
    "Range": lambda x, d: x * as_float(tf.range(tf.shape(x)[0], tf.shape(x)[0] + 8, 2)),
    "Reshape": lambda x, d: tf.reshape(
        x, d.of([-1, x.shape[1] * x.shape[2] * 4], [tf.shape(x)[0], -1, 2, 2])
    ),
    "ReverseV2": lambda x, d: tf.reverse(x, d.of([3], [1, 2], [-2])),
    "Select": lambda x, d: tf1.where(d.of(x > 0, x[:, 0, 0, 0] > 0), x, x * x),
    "SelectV2": lambda x, d: tf.where(x > 0, x, d.operand(x)),
    "Slice": lambda x, d: tf.slice(x, [0, d.int(0, 2), 1, 0], [-1, d.of(-1, 2), 3, d.int(1, 4)]),
    "Split": lambda x, d: tf.split(x, 2, d.of(3, -1))[d.int(0, 1)],
    "SplitV": lambda x, d: tf.split(x, [1, -1, 2], d.int(1, 3))[d.int(0, 2)],
    "Squeeze": lambda x, d: tf.squeeze(tf.reduce_max(x, [1, 2], True), d.of([1, 2], [2], None)),
    "StopGradient": lambda x, d: tf.stop_gradient(x) + 1,
    "StridedSlice": strided_slice,
    "Tile": lambda x, d: tf.tile(x, [1, d.int(1, 2), 1, d.int(1, 3)]),
    "Transpose": lambda x, d: tf.transpose(x, d.of([0, 2, 1, 3], [0, 3, 2, 1])),
}


def test_every_operation_has_a_case():
    assert OPERATIONS.keys() <= CASES.keys()


@pytest.mark.parametrize("name", CASES)
def test_an_operation_computes_what_tensorflow_does(name):
    draws, feeds, results = [Draw(seed) for seed in range(TRIES)], {}, []
    config = tf1.ConfigProto(device_count={"GPU": 0})
    config.graph_options.rewrite_options.disable_meta_optimizer = True
    with tf.Graph().as_default() as graph, tf1.Session(config=config) as session:
        for number, d in enumerate(draws):
            images = d.array(2, d.int(7, 10), d.int(7, 10), 4)
            x = tf1.placeholder(tf.float32, [None, *images.shape[1:]], f"x{number}")
            feeds[x] = images
            results.append(tf.identity(CASES[name](x, d), f"y{number}"))
        expected = session.run(results, feeds)
    Path("graph.pb").write_bytes(graph.as_graph_def().SerializeToString())
    model = torchslim.load_graph("graph.pb", outputs=[f"y{number}" for number in range(TRIES)])
    inputs = {
        x.op.name: torch.from_numpy(images).permute(0, 3, 1, 2) for x, images in feeds.items()
    }
    for actual, wanted in zip(model(**inputs).values(), expected, strict=True):
        actual = actual.permute(0, 2, 3, 1) if actual.ndim == 4 else actual
        np.testing.assert_allclose(actual.detach(), wanted, rtol=1e-5, atol=1e-5)
