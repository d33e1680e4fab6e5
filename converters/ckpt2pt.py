"""A TF-Slim checkpoint to a PyTorch state dict: python converters/ckpt2pt.py SRC [DST]"""

import sys

from torchslim.cli import main

if __name__ == "__main__":
    sys.exit(main(["convert", "--suffix=.pt", *sys.argv[1:]]))
