"""Reading a command's flags: defaults, then the recipe, then the flags."""

import argparse
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import tyro

from detector.config.settings import Settings, check, field_names
from detector.runs.defaults import laid_over_defaults, read_recipe

T = TypeVar("T")

_LISTS = ("--data", "--classes", "--sbatch", "--space", "--images")


@dataclass(frozen=True, kw_only=True)
class TrainFlags(Settings):
    recipe: str | None = None
    """A TOML file of settings, or the name of a built-in one. Flags win over it."""


def parse(kind: type[T], command: str, arguments: Sequence[str], defaults: Any = None) -> T:
    """`defaults` is any object with some of the fields of `kind`."""
    default = (
        kind(**{name: value for name, value in vars(defaults).items() if name in field_names(kind)})
        if defaults
        else tyro.MISSING_NONPROP
    )
    config = (tyro.conf.DisallowNone, tyro.conf.HelptextFromCommentsOff)
    flags = tyro.cli(kind, prog=f"detector {command}", args=_merged(arguments), default=default, config=config)
    check(flags)
    return flags


def defaults_for(arguments: Sequence[str], kind: Any = Settings, extra_key: str = "") -> tuple[Any, Any, str]:
    """What the flags are laid over: the defaults, the layers of an --init model, then the recipe.

    Also returns what the recipe holds under `extra_key`, and the recipe's file.
    """
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    for name in ("--recipe", "--init"):
        parser.add_argument(name, nargs="?")
    named = parser.parse_known_args(arguments)[0]
    values, origin = read_recipe(named.recipe) if named.recipe else ({}, "")
    extra = values.pop(extra_key, None)
    return laid_over_defaults(kind(), values, origin, named.init), extra, origin


def recipe_settings(arguments: Sequence[str]) -> Settings:
    return defaults_for(arguments)[0]


def _merged(arguments: Sequence[str]) -> list[str]:
    """A list flag given twice adds to its list, where the parser would keep only the last."""
    groups: list[list[str]] = [[]]
    lists: dict[str, list[str]] = {}
    current = groups[0]
    for argument in arguments:
        if argument in lists:
            current = lists[argument]
        elif argument.startswith("--"):
            groups.append(current := [argument])
            if argument in _LISTS:
                lists[argument] = current
        else:
            current.append(argument)
    return [argument for group in groups for argument in group]
