"""A PyTorch state dict to a TensorFlow checkpoint: python converters/pt2ckpt.py SRC [DST]"""

import sys

from torchslim.cli import main

if __name__ == "__main__":
    sys.exit(main(["convert", "--suffix=.ckpt", *sys.argv[1:]]))
