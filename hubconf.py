"""Entry points for `torch.hub`: `load`, and each net of the zoo under its name."""

import typing

import torchslim
from torchslim import load

dependencies = ["torch", "crc32c", "cramjam", "ml_dtypes", "platformdirs", "simplejpeg", "tqdm"]


def _entry_point(name: str) -> object:
    def create(pretrained: bool = False, **options: typing.Any) -> object:
        return torchslim.create_model(name, pretrained, **options)

    create.__doc__ = f"slim's {name}. The arguments are those of `torchslim.create_model`."
    return create


globals().update({name: _entry_point(name) for name in torchslim.list_models()})
__all__ = ["load"]
