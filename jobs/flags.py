"""Reading a command's flags: defaults, then the recipe, then the flags."""

import argparse
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import tyro

from detector.recipes import read_recipe
from detector.settings import Settings, check, field_names, updated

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


def recipe_values(arguments: Sequence[str]) -> tuple[dict[str, Any], str]:
    """What the recipe named among the arguments sets, and its file."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("--recipe", nargs="?")
    name = parser.parse_known_args(arguments)[0].recipe
    return read_recipe(name) if name else ({}, "")


def recipe_settings(arguments: Sequence[str]) -> Settings:
    return updated(Settings(), *recipe_values(arguments))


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
