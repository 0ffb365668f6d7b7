"""Settings as plain values by name: from flags, recipes and runs, and back."""

import dataclasses
import os
import re
import typing
from collections.abc import Callable, Mapping
from functools import cache
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from detector.config.capture import object_code, read_code
from detector.config.code import Code, is_code
from detector.config.fields import check_limits, fields_of, traits
from detector.config.settings import TrainConfig, suggestion
from detector.config.tasks import offered_class, own_fields, settings_class, task_settings
from detector.utils.errors import UserError

T = TypeVar("T")

_types: Callable[[Any], dict[str, Any]] = cache(typing.get_type_hints)


def all_fields(settings: Any) -> dict[str, dataclasses.Field]:
    """Its own settings, and those that its task accepts."""
    return fields_of(settings) | (own_fields(offered_class(settings)) if isinstance(settings, TrainConfig) else {})


def all_values(settings: Any) -> dict[str, Any]:
    """A value for each of `all_fields`."""
    typed = vars(task_settings(settings, offered_class(settings))) if isinstance(settings, TrainConfig) else {}
    return {name: (typed | vars(settings))[name] for name in all_fields(settings)}


def stored_values(settings: Any) -> dict[str, Any]:
    """For a run's files. This runs none of the task's code."""
    values = {name: getattr(settings, name) for name, field in fields_of(settings).items() if traits(field).stored}
    return {name: _escaped(value) for name, value in (values | getattr(settings, "task_values", {})).items()}


def _escaped(value: Any) -> Any:
    """TOML and JSON hold only Unicode. A path's other bytes become a NUL, which no path has, and two hex digits."""
    return _replaced(value, "[\udc80-\udcff]", lambda byte: f"\0{ord(byte[0]) & 0xFF:X}")


def _unescaped(value: Any) -> Any:
    return _replaced(value, "\0([89A-F][0-9A-F])", lambda byte: chr(0xDC00 + int(byte[1], 16)))


def _replaced(value: Any, pattern: str, replacement: Callable[[re.Match[str]], str]) -> Any:
    if isinstance(value, list | tuple):
        return type(value)(_replaced(each, pattern, replacement) for each in value)
    return re.sub(pattern, replacement, value) if isinstance(value, str) else value


def with_values(settings: T, values: Mapping[str, Any]) -> T:
    """As `dataclasses.replace`, for the task's settings too. Nothing is checked."""
    own = {name: value for name, value in values.items() if name in vars(settings)}
    if others := {name: value for name, value in values.items() if name not in own}:
        own["task_values"] = settings.task_values | others  # type: ignore[attr-defined]
    return dataclasses.replace(settings, **own)  # type: ignore[type-var]


def for_its_task(settings: T) -> T:
    """With every setting of its task spelled out, and none of another task's."""
    assert isinstance(settings, TrainConfig)
    typed = task_settings(settings)
    values = {name: getattr(typed, name) for name in own_fields(settings_class(settings))}
    return dataclasses.replace(settings, task_values=values)


def updated(settings: T, values: Mapping[str, Any], origin: str, code: Mapping[str, Code] | None = None) -> T:
    """`settings` with `values` laid over it, each checked. `origin` names the values' source in a message.

    Code that the values name is read from its files now, or taken from `code` where they come from a run.
    """
    named = {key.replace("-", "_"): value for key, value in values.items()}
    try:
        if len(named) < len(values):
            twice = next(key for key in values if "-" in key and key.replace("-", "_") in values)
            raise UserError(f"{twice.replace('-', '_')} is set twice.")
        # The task first, as it says which other settings there are.
        for name in sorted(named, key=lambda name: name != "task"):
            settings = _with_checked(settings, name, named[name], code)
    except UserError as error:
        raise UserError(f"{origin}: {error}" if origin else str(error)) from None
    return settings


def _with_checked(settings: Any, name: str, value: Any, code: Mapping[str, Code] | None) -> Any:
    fields = fields_of(settings) if name in fields_of(settings) else all_fields(settings)
    if name not in fields:
        raise UserError(f"there is no setting {name!r}.{suggestion(name, fields)}")
    if traits(fields[name]).code:
        value, named = _with_code(name, value, code)
        settings = dataclasses.replace(settings, code=settings.code | named)
    owner = type(settings) if name in vars(settings) else offered_class(settings)
    settings = with_values(settings, {name: _checked(fields[name], _types(owner)[name], value)})
    if name == "task":
        settings_class(settings)
    return settings


def _with_code(name: str, value: Any, stored: Mapping[str, Code] | None) -> tuple[Any, dict[str, Code]]:
    """The value with the user's code under its lasting name, and that code."""
    if isinstance(value, list | tuple):
        items = [_with_code(name, each, stored) for each in value]
        return [each for each, _ in items], {spec: code for _, named in items for spec, code in named.items()}
    if stored is not None:
        return value, {spec: code for spec, code in stored.items() if spec == value}
    if not (callable(value) or is_code(value)):
        return value, {}
    code = object_code(value, name) if callable(value) else read_code(value)
    return code.spec, {code.spec: code}


def _checked(field: dataclasses.Field, kind: Any, value: Any) -> Any:
    plain = _escaped(os.fspath(value) if isinstance(value, Path) else value)
    try:
        converted = (plain,) if kind == tuple[str, ...] and isinstance(plain, str) else msgspec.convert(plain, kind)
    except msgspec.ValidationError as error:
        raise UserError(f"{field.name} = {value!r} is not valid: {error}.") from None
    check_limits(field, converted)
    return _unescaped(converted)


def restored(kind: type[T], values: Mapping[str, Any], code: dict[str, Code], origin: str | Path) -> T:
    """From `stored_values`. This runs none of the code."""
    fields = fields_of(kind)
    own = {name: value for name, value in values.items() if name in fields and traits(fields[name]).stored}
    try:
        own = {name: _checked(fields[name], _types(kind)[name], value) for name, value in own.items()}
    except UserError as error:
        raise UserError(f"{origin}: {error}") from None
    others = {name: _unescaped(value) for name, value in values.items() if name not in fields}
    return kind(**own, task_values=others, code=code)  # type: ignore[call-arg]


def check(settings: Any) -> None:
    """Refuse values that have the right type and still cannot work."""
    values = all_values(settings)
    for name, field in all_fields(settings).items():
        check_limits(field, values[name])


def with_absolute_paths(settings: T) -> T:
    values = all_values(settings)
    paths = {
        name: str(Path(values[name]).expanduser().absolute())
        for name, field in all_fields(settings).items()
        if (words := traits(field).path_unless) is not None and values[name] and values[name] not in words
    }
    return with_values(settings, paths)
