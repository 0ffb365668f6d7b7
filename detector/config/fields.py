"""Declaring a setting. All that the toolkit knows about one is said here, on its field."""

import dataclasses
from dataclasses import dataclass
from typing import Any, TypeVar

from detector.utils.errors import UserError

T = TypeVar("T")


@dataclass(frozen=True)
class Traits:
    limits: tuple[float, float] | None = None  # inclusive
    architecture: bool = False  # it decides which layers a model has, so --init takes it over
    sweepable: bool = True
    head_only: bool = False  # it changes no stored feature
    path_unless: tuple[str, ...] | None = None  # it is a path, unless it is one of these words
    code: bool = False  # it may name the user's own code
    stored: bool = True  # in a run's config.toml
    hidden: bool = False  # it is no flag, and no key of a recipe


def setting(default: T, **traits: Any) -> T:
    """A dataclass field with `Traits`. The docstring under it is its flag's help."""
    return dataclasses.field(default=default, metadata={"traits": Traits(**traits)})


def hidden_table() -> Any:
    return dataclasses.field(default_factory=dict, metadata={"traits": Traits(stored=False, hidden=True)})


def traits(field: dataclasses.Field) -> Traits:
    return field.metadata.get("traits", Traits())


def fields_of(kind: Any) -> dict[str, dataclasses.Field]:
    """The settings of a class or an instance."""
    return {field.name: field for field in dataclasses.fields(kind) if not traits(field).hidden}


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def check_limits(field: dataclasses.Field, value: Any) -> None:
    limits = traits(field).limits
    if limits and isinstance(value, int | float) and not limits[0] <= value <= limits[1]:
        raise UserError(f"{flag(field.name)} is {value}; it must be from {limits[0]:g} to {limits[1]:g}.")
