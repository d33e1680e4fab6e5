"""Settings as typed dataclass fields, from which the commands make their flags."""

import dataclasses
import math
import os
import types
import typing
from collections.abc import Sequence
from typing import Any, Self

from torchslim.errors import UsageError, suggestion


@dataclasses.dataclass(frozen=True)
class About:
    help: str
    aliases: Sequence[str] = ()  # slim's name for it, where that differs.
    choices: Sequence[str] = ()
    at_least: float = -math.inf
    at_most: float = math.inf
    rare: bool = False  # Left out of the short help.


def option(default: Any, help: str, **about: Any) -> Any:
    return dataclasses.field(default=default, metadata={"about": About(help, **about)})


def value_type(field: dataclasses.Field) -> type:
    """The first of the field's types, which is what its flag is parsed as."""
    is_union = isinstance(field.type, types.UnionType)
    return typing.get_args(field.type)[0] if is_union else typing.cast(type, field.type)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Options:
    @classmethod
    def from_keywords(cls, **keywords: Any) -> Self:
        """Takes slim's names as well as ours."""
        names = {
            name: field.name
            for field in dataclasses.fields(cls)
            for name in (field.name, *field.metadata["about"].aliases)
        }
        for keyword in keywords.keys() - names.keys():
            raise UsageError(f"There is no setting {keyword!r}. {suggestion(keyword, names)}")
        return cls(**{names[keyword]: value for keyword, value in keywords.items()})

    def only(self, kind: type["Options"]) -> dict[str, Any]:
        return {field.name: getattr(self, field.name) for field in dataclasses.fields(kind)}

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            value = getattr(self, field.name)
            if value is not None or field.default is not None:
                object.__setattr__(self, field.name, _checked(field, value))


def _checked(field: dataclasses.Field, value: Any) -> Any:
    about, kind, flag = field.metadata["about"], value_type(field), f"--{field.name}"
    if kind is str and isinstance(value, os.PathLike):
        value = os.fspath(value)
    elif kind is str and isinstance(value, list | tuple):
        value = ",".join(map(str, value))
    accepted: Any = int | float if kind is float else kind
    if not isinstance(value, accepted):
        raise UsageError(f"{flag} takes a {kind.__name__}, not {value!r}.")
    if about.choices:
        if value.lower() not in about.choices:
            raise UsageError(f"{flag} cannot be {value!r}. {suggestion(value, about.choices)}")
        return value.lower()
    if kind in (int, float) and not about.at_least <= value <= about.at_most:
        upper = f" and at most {about.at_most:g}" if about.at_most < math.inf else ""
        raise UsageError(f"{flag} must be at least {about.at_least:g}{upper}, not {value}.")
    return value


@dataclasses.dataclass(frozen=True, kw_only=True)
class DataOptions(Options):
    """Reading the data"""

    dataset_name: str | None = option(None, "which dataset, if a folder holds several", rare=True)
    image_key: str | None = option(None, "the feature that holds the image", rare=True)
    label_key: str | None = option(None, "the feature or column that holds the label", rare=True)
    image_shape: str | None = option(None, "of raw pixels: HEIGHT,WIDTH[,CHANNELS]", rare=True)
    image_dtype: str | None = option(
        None,
        "of raw pixels",
        choices=("uint8", "uint16", "int16", "int32", "int64", "float16", "float32", "float64"),
        rare=True,
    )
    pixel_range: str | None = option(None, "black and white in raw pixels: LOW,HIGH", rare=True)
    crop_boxes: bool = option(False, "take each box of a detection set as an image", rare=True)
    skip_bad_records: bool = option(False, "leave out damaged records and images, and count them")


@dataclasses.dataclass(frozen=True, kw_only=True)
class BuildOptions(Options):
    """Building records"""

    dataset_name: str | None = option(None, "starts each file's name (default: the source's)")
    validation_fraction: float | None = option(
        None,
        "share to hold out (default: 0.1 if the source has no splits)",
        at_least=0,
        at_most=0.9,
    )
    seed: int = option(0, "decides the split and the order")
    labels: str | None = option(None, "a labels.txt or label_map.pbtxt that pins the class ids")
    label_key: str | None = option(None, "the column of a CSV that holds the label")
    max_side: int | None = option(None, "shrink images whose longer side exceeds this", at_least=1)
    num_shards: int | None = option(None, "per split (default: one per 100 MB)", at_least=1)
    overwrite: bool = option(False, "replace records of the same name")
