"""Settings as typed dataclass fields, from which the commands make their flags."""

import dataclasses
import math
import os
import types
import typing
from collections.abc import Callable, Sequence
from typing import Any, Self

from torchslim.errors import UsageError, suggestion


@dataclasses.dataclass(frozen=True)
class About:
    """What the help says of a setting, and the values that it may take."""

    help: str
    aliases: Sequence[str] = ()  # slim's name for it, where that differs.
    choices: Sequence[str] = ()
    at_least: float = -math.inf
    at_most: float = math.inf
    rare: bool = False  # Left out of the short help.
    parse: Callable[[Any], Any] | None = None  # Reads and checks a value that has several forms.


def option(default: Any, help: str, **about: Any) -> Any:
    """Declares a setting. `about` holds the fields of `About`."""
    return dataclasses.field(default=default, metadata={"about": About(help, **about)})


def rare(default: Any, help: str, **about: Any) -> Any:
    """Declares a setting that only `--helpfull` lists."""
    return option(default, help, rare=True, **about)


def fraction(default: float | None, help: str) -> Any:
    """Declares a rare setting from 0 to 1."""
    return rare(default, help, at_least=0, at_most=1)


def paths_as_settings(settings: dict[str, Any], **arguments: Any) -> list[Any]:
    """Moves each argument that is a path into the setting of its name, and returns the others."""
    paths = {name: v for name, v in arguments.items() if isinstance(v, str | os.PathLike)}
    settings.update(paths)
    return [None if name in paths else value for name, value in arguments.items()]


def value_type(field: dataclasses.Field) -> type:
    """The first of the field's types, which is what its flag is parsed as."""
    if field.metadata["about"].parse:
        return str
    is_union = isinstance(field.type, types.UnionType)
    return typing.get_args(field.type)[0] if is_union else typing.cast(type, field.type)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Settings:
    """A group of settings. It checks their values, and knows which ones were given."""

    def __new__(cls, **keywords: Any) -> Self:
        settings = super().__new__(cls)
        object.__setattr__(settings, "_given", tuple(keywords))
        return settings

    @classmethod
    def from_keywords(cls, base: "Settings | None" = None, /, **keywords: Any) -> Self:
        """Makes settings from keywords, under our names or slim's, on top of those in `base`."""
        if base is not None and not isinstance(base, cls):
            raise UsageError(f"settings takes a torchslim.{cls.__name__}, not {base!r}.")
        names = {
            name: field.name
            for field in dataclasses.fields(cls)
            for name in (field.name, *field.metadata["about"].aliases)
        }
        if unknown := min(keywords.keys() - names.keys(), default=None):
            raise UsageError(f"There is no setting {unknown!r}. {suggestion(unknown, names)}")
        given = {names[keyword]: value for keyword, value in keywords.items()}
        return cls(**(base.given() if base else {}) | given)

    def given(self) -> dict[str, Any]:
        """The settings that were passed in, as opposed to left at their defaults."""
        return {name: getattr(self, name) for name in vars(self)["_given"]}

    def group[Group: Settings](self, kind: type[Group]) -> Group:
        """The part of these settings that one of their base classes declares."""
        return kind(**{field.name: getattr(self, field.name) for field in dataclasses.fields(kind)})

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            value = getattr(self, field.name)
            if value is not None or field.default is not None:
                object.__setattr__(self, field.name, _checked(field, value))


def _checked(field: dataclasses.Field, value: Any) -> Any:
    about, kind, flag = field.metadata["about"], value_type(field), f"--{field.name}"
    if about.parse:
        return about.parse(value)
    if hasattr(value, "tolist"):  # NumPy's numbers and arrays, and tensors.
        value = value.tolist()
    if kind is str and isinstance(value, os.PathLike):
        value = os.fspath(value)
    elif field.name == "device":  # It may be a `torch.device`.
        value = str(value)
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
