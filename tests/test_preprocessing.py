import numpy as np
import pytest
import torch
from goldens import difference, golden, twelve_samples, uniform
from helpers import encoded, picture
from PIL import Image
from reference import tf, tf1

from torchslim import DataError
from torchslim.data import Preprocessing
from torchslim.data.transforms import colour, crops, images, resize
from torchslim.data.transforms.viewing import to_pixels


def planes(array):
    return np.asarray(array).transpose(2, 0, 1)


def distance(ours, theirs):
    """The Kolmogorov-Smirnov statistic, over the value that one chance in 10,000 exceeds."""
    ours, theirs = np.sort(ours), np.sort(theirs)
    grid = np.concatenate([ours, theirs])
    below = [np.searchsorted(each, grid, "right") / len(each) for each in (ours, theirs)]
    return np.abs(below[0] - below[1]).max() / (2.23 * np.sqrt(1 / len(ours) + 1 / len(theirs)))


@pytest.mark.parametrize("pipeline", ["inception", "vgg", "cifarnet", "lenet"])
def test_evaluation_matches_slim_from_the_jpeg_on(real_data, pipeline):
    for name, photo in golden("photos").items():
        expected = photo["preprocessed"][pipeline]
        transform = Preprocessing(pipeline, expected["shape"][0], scale_photos=False)
        tensor = transform(real_data / "flower_photos" / name)
        actual = tensor.permute(1, 2, 0).numpy()
        assert list(actual.shape) == expected["shape"]
        assert np.abs(twelve_samples(actual) - expected["samples"]).max() < 1e-5 * np.ptp(actual)
        assert abs(actual.mean(dtype=float) - expected["mean"]) < 1e-5 * np.ptp(actual)


def translucent():
    image = picture().convert("RGBA")
    image.putalpha(picture(1).convert("L"))
    return image


FILES = {
    "jpeg": encoded(picture(0, 37, 51), "JPEG"),
    "progressive": encoded(picture(0, 37, 51), "JPEG", progressive=True, subsampling=1),
    "stray bytes": encoded(picture(), "JPEG").replace(b"\xff\xda", b"\0\0\0\xff\xda"),
    "grey jpeg": encoded(picture().convert("L"), "JPEG"),
    "cmyk": encoded(Image.merge("CMYK", [*picture().split(), picture(1).split()[0]]), "JPEG"),
    "grey png": encoded(picture().convert("L")),
    "16 bits": encoded(Image.fromarray(np.asarray(picture())[..., 0].astype(np.uint16) * 251)),
    "one bit": encoded(picture().convert("1")),
    "rgba": encoded(translucent()),
    "palette": encoded(picture().convert("P"), transparency=3),
    "bmp": encoded(picture(), "BMP"),
}


@pytest.mark.parametrize("kind", FILES)
def test_decoding_gives_tensorflows_pixels(kind, tmp_path):
    expected = tf.io.decode_image(FILES[kind], channels=3).numpy()
    (tmp_path / "named.jpg").write_bytes(FILES[kind])
    actual = to_pixels(tmp_path / "named.jpg", as_tensorflow=True)
    assert np.array_equal(np.broadcast_to(actual, expected.shape), expected)
    if kind not in ("rgba", "16 bits"):  # A viewer shows the others as TensorFlow does.
        assert np.array_equal(to_pixels(tmp_path / "named.jpg"), actual)
    assert Preprocessing("inception", 16)(FILES[kind]).shape == (3, 16, 16)


def test_exif_rotation_is_ignored_as_in_tensorflow():
    exif = Image.Exif()
    exif[0x0112] = 6
    data = encoded(picture(), "JPEG", exif=exif)
    assert np.array_equal(images.decode(data), tf.io.decode_jpeg(data))


def test_paths_bytes_and_pil_images_agree(tmp_path):
    picture().save(tmp_path / "a.png")
    inputs = [tmp_path / "a.png", "a.png", encoded(picture()), picture(), np.asarray(picture())]
    first, *others = map(Preprocessing("vgg", 224), inputs)
    assert all(torch.equal(first, other) for other in others)


@pytest.mark.parametrize(
    "data", [b"", b"hello", FILES["jpeg"][:-200], FILES["rgba"][:-200]], ids=len
)
def test_bad_images_name_their_file(data, tmp_path):
    (tmp_path / "bad.jpg").write_bytes(data)
    with pytest.raises(DataError, match=r"bad\.jpg"):
        Preprocessing("inception", 16)("bad.jpg")


@pytest.mark.parametrize("size", [(9, 40), (50, 13)])
@pytest.mark.parametrize("method", range(4))
def test_resize_methods_match_tensorflow_1(method, size):
    image = uniform("image", (23, 31, 3))
    expected = tf1.image.resize_images(image, size, method)
    assert (
        difference(resize.resize(planes(image), size, resize.METHODS[method]), planes(expected))
        < 1e-5
    )


@pytest.mark.parametrize(
    ("ours", "theirs", "amount"),
    [
        (colour.saturation, tf.image.adjust_saturation, 0.6),
        (colour.saturation, tf.image.adjust_saturation, 1.5),
        (colour.hue, tf.image.adjust_hue, -0.17),
        (colour.hue, tf.image.adjust_hue, 0.2),
        (colour.contrast, tf.image.adjust_contrast, 1.4),
    ],
)
def test_colour_matches_tensorflow_outside_the_unit_range_too(ours, theirs, amount):
    image = uniform("image", (40, 40, 3)) * 0.65 + 0.5
    image[0] = image[0, :, :1]
    assert difference(ours(planes(image), amount), planes(theirs(image, amount))) < 1e-5


@pytest.mark.parametrize("name", ["inception", "lenet"])
def test_grayscale_matches_tensorflow(name):
    image = tf.image.rgb_to_grayscale(np.asarray(picture(0, 25, 40), np.float32))
    if name == "lenet":
        expected = (tf.image.resize_with_crop_or_pad(image, 28, 28) - 128) / 128
    else:
        expected = (
            tf1.image.resize_images(tf.image.central_crop(image / 255, 0.875), (28, 28)) * 2 - 1
        )
    assert (
        difference(Preprocessing(name, 28, channels=1)(picture(0, 25, 40)), planes(expected)) < 1e-5
    )


@pytest.mark.parametrize("box", [(0, 0, 1, 1), (0.7, 0.1, 0.9, 0.3)])
@pytest.mark.parametrize("size", [(240, 320), (500, 120)])
def test_crops_are_distributed_as_tensorflows(size, box):
    tf.random.set_seed(0)
    arguments = {"aspect_ratio_range": (0.75, 1.33), "area_range": (0.05, 1), "seed": 1}
    box_yx = [[[box[1], box[0], box[3], box[2]]]]
    theirs, ours, rng = [], [], np.random.default_rng(0)
    for _ in range(3000):
        begin, extent, _ = tf.image.sample_distorted_bounding_box([*size, 3], box_yx, **arguments)
        theirs.append([*begin.numpy()[:2], *extent.numpy()[:2]])
        rows, columns = crops.distorted_box(*size, rng, np.array([box]))
        ours.append(
            [rows.start, columns.start, rows.stop - rows.start, columns.stop - columns.start]
        )
    measures = [
        (top, left, h * w, w / h) for top, left, h, w in (np.array(ours).T, np.array(theirs).T)
    ]
    assert max(map(distance, *measures)) < 1


def tensorflow_training(name, fast_mode, image, rng):
    image = tf.cast(image, tf.float32)
    if name == "vgg":
        scale = rng.integers(256, 513) / min(image.shape[:2])
        image = tf1.image.resize_images(image, [round(side * scale) for side in image.shape[:2]])
        image = tf.image.random_flip_left_right(tf.image.random_crop(image, [32, 32, 3]))
        return image - [123.68, 116.78, 103.94]
    if name == "cifarnet":
        image = tf.image.random_crop(tf.pad(image, [[4, 4], [4, 4], [0, 0]]), [32, 32, 3])
        image = tf.image.random_brightness(tf.image.random_flip_left_right(image), 63)
        return tf.image.per_image_standardization(tf.image.random_contrast(image, 0.2, 1.8))
    begin, size, _ = tf.image.sample_distorted_bounding_box(image.shape, [[[0, 0, 1, 1]]], seed=1)
    image = tf1.image.resize_images(
        tf.slice(image / 255, begin, size), (32, 32), 0 if fast_mode else rng.integers(4)
    )
    image = tf.image.random_flip_left_right(image)
    steps = {
        "B": lambda x: tf.image.random_brightness(x, 32 / 255),
        "S": lambda x: tf.image.random_saturation(x, 0.5, 1.5),
        "H": lambda x: tf.image.random_hue(x, 0.2),
        "C": lambda x: tf.image.random_contrast(x, 0.5, 1.5),
    }
    for step in "BS" if fast_mode else rng.choice(["BSHC", "SBCH", "CHBS", "HSCB"]):
        image = steps[step](image)
    return tf.clip_by_value(image, 0, 1) * 2 - 1


@pytest.mark.parametrize(
    ("name", "fast_mode"),
    [("inception", True), ("inception", False), ("vgg", True), ("cifarnet", True)],
)
def test_training_pipelines_are_distributed_as_tensorflows(name, fast_mode):
    def measures(batch):
        sideways = batch[..., :16].mean((1, 2, 3)) - batch[..., 16:].mean((1, 2, 3))
        return [*batch.mean((2, 3)).T, batch[:, 0].std((1, 2)), batch.std(1).mean((1, 2)), sideways]

    tf.random.set_seed(0)
    image, rng = np.asarray(picture(3, 32, 36, (170, 110, 70))), np.random.default_rng(0)
    transform = Preprocessing(name, 32, training=True, fast_mode=fast_mode, scale_photos=False)
    ours = np.stack([transform(image, rng=rng) for _ in range(600)])
    theirs = np.stack(
        [planes(tensorflow_training(name, fast_mode, image, rng)) for _ in range(600)]
    )
    assert max(map(distance, measures(ours), measures(theirs))) < 1


def test_boxes_guide_crops_only_when_asked():
    image, box = np.zeros((100, 100, 3), np.uint8), np.array([[0.8, 0.8, 1.0, 1.0]])
    image[80:, 80:] = 255
    for use_boxes in True, False:
        transform, rng = (
            Preprocessing("inception", 64, training=True, use_boxes=use_boxes),
            np.random.default_rng(0),
        )
        assert all(transform(image, box, rng).max() > 0 for _ in range(40)) == use_boxes
