import io
import subprocess
import sys

import numpy as np
from PIL import Image

from torchslim.io import read_checkpoint

COLOURS = {"blue": (40, 40, 200), "green": (40, 200, 40), "red": (200, 40, 40)}


def picture(seed=0, height=24, width=32, colour=(128, 128, 128)):
    """Smooth, as photos are, and different for every seed."""
    coarse = np.random.default_rng(seed).normal(colour, 30, (4, 4, 3)).clip(0, 255).astype(np.uint8)
    return Image.fromarray(coarse).resize((width, height), Image.Resampling.BICUBIC)


def encoded(image, format="PNG", **options):
    file = io.BytesIO()
    image.save(file, format, **options)
    return file.getvalue()


def write_class_folders(root, per_class=12, seed=0):
    for number, (name, colour) in enumerate(COLOURS.items()):
        (root / name).mkdir(parents=True)
        for n in range(per_class):
            picture([seed, number, n], 40, 48, colour).save(root / name / f"{n}.jpg")
    return root


def flip_byte(path, position, mask=1):
    data = bytearray(path.read_bytes())
    data[position] ^= mask
    path.write_bytes(data)


def assert_identical(actual, expected):
    """Each is a checkpoint's path or a mapping of arrays."""
    actual, expected = (x if hasattr(x, "keys") else read_checkpoint(x) for x in (actual, expected))
    assert sorted(actual) == sorted(expected)
    for name in expected:
        ours, theirs = np.asarray(actual[name]), np.asarray(expected[name])
        assert ours.shape == theirs.shape, name
        if ours.dtype == object:
            assert ours.tolist() == np.array(expected[name], object).tolist(), name
        else:
            assert (ours.dtype, ours.tobytes()) == (theirs.dtype, theirs.tobytes()), name


def python(*arguments, check=True):
    done = subprocess.run(
        [sys.executable, *map(str, arguments)], capture_output=True, text=True, timeout=300
    )
    assert not check or done.returncode == 0, done.stderr
    return done
