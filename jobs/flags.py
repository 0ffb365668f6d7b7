"""Reading a command's flags: defaults, then the recipe, then the flags."""

import argparse
import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import tyro

from detector.config.fields import fields_of, flag, traits
from detector.config.settings import Settings, TrainConfig
from detector.config.tasks import offered_class, refuse_taken_names
from detector.config.values import all_fields, all_values, check, updated
from detector.runs.defaults import Layer, layered, recipe_layer

T = TypeVar("T")
C = TypeVar("C", bound=TrainConfig)

_LISTS = (
    "--images",
    "--sbatch",
    "--space",
    *(flag(name) for name, each in fields_of(Settings).items() if each.default == ()),
)


@dataclass(frozen=True, kw_only=True)
class TrainFlags(Settings):
    recipe: str | None = None
    """A TOML file of settings, or the name of a built-in one. Flags win over it."""


def parse(kind: type[T], command: str, arguments: Sequence[str]) -> T:
    """For a command with a `--recipe`, that recipe and any --init model give the defaults."""
    if issubclass(kind, TrainConfig):
        return parse_over(defaults_for(kind, arguments, recipe_for(arguments)), command, arguments)
    flags = _cli(kind, (kind,), command, arguments)
    flags = kind(**vars(flags))
    check(flags)
    return updated(flags, {name: getattr(flags, name) for name in _code_flags(kind)}, "")


def recipe_for(arguments: Sequence[str]) -> Layer:
    return recipe_layer(peek(arguments, "recipe").get("recipe"), "--trust-code" in arguments)


def defaults_for(kind: type[C], arguments: Sequence[str], recipe: Layer) -> C:
    """What the flags are laid over. The flags that decide which other flags and defaults there are come first."""
    return layered(kind(), recipe, peek(arguments, "task", "init") | {"trust_code": "--trust-code" in arguments})


def parse_over(defaults: C, command: str, arguments: Sequence[str]) -> C:
    """With the flags of the task too."""
    kind, offered, before = type(defaults), offered_class(defaults), all_values(defaults)
    refuse_taken_names(defaults, offered, kind)
    bases = (kind,) if offered is TrainConfig else (kind, offered)
    flags = _cli(kind, bases, command, arguments, before)
    # Named code is read again even under the same name, as the file may have changed.
    given = {name for name in _code_flags(kind) if name in typed_names(arguments)}
    given |= {name for name in all_fields(defaults) if getattr(flags, name) != before[name]}
    return updated(defaults, {name: getattr(flags, name) for name in before if name in given}, "")


def typed_names(arguments: Sequence[str]) -> list[str]:
    """The settings that are given as flags."""
    names = [argument[2:].partition("=")[0].replace("-", "_") for argument in arguments if argument.startswith("--")]
    return [name.removeprefix("no_") for name in names]


def peek(arguments: Sequence[str], *names: str) -> dict[str, Any]:
    """These flags' values, before it is known which other flags there are."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    for name in names:
        parser.add_argument(flag(name), nargs="?")
    return {name: value for name, value in vars(parser.parse_known_args(arguments)[0]).items() if value}


def _code_flags(kind: type) -> list[str]:
    return [name for name, field in fields_of(kind).items() if traits(field).code]


def _cli(kind: type, bases: tuple[type, ...], command: str, arguments: Sequence[str], defaults: Any = None) -> Any:
    hidden: list[tuple[str, Any, Any]] = [
        (field.name, tyro.conf.Suppress[dict], dataclasses.field(default_factory=dict))
        for field in dataclasses.fields(kind)
        if traits(field).hidden
    ]
    shown = dataclasses.make_dataclass(
        kind.__name__, hidden, bases=bases, namespace={"__doc__": kind.__doc__}, frozen=True, kw_only=True
    )
    return tyro.cli(
        shown,
        prog=f"detector {command}",
        args=_merged(arguments),
        default=shown(**defaults) if defaults else tyro.MISSING_NONPROP,
        config=(tyro.conf.DisallowNone, tyro.conf.HelptextFromCommentsOff),
    )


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
