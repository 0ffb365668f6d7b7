"""Laying settings over each other: the defaults, an --init model's layers, the recipe, then what was given."""

from collections.abc import Mapping
from typing import Any, NamedTuple, TypeVar

from detector.config.code import Code
from detector.config.fields import fields_of, traits
from detector.config.recipes import read_recipe
from detector.config.settings import TrainConfig
from detector.config.tasks import settings_class
from detector.config.values import all_fields, updated
from detector.runs.folder import RunFolder, model_file
from detector.runs.formats import migrated
from detector.runs.model_config import ModelConfig

C = TypeVar("C", bound=TrainConfig)


class Layer(NamedTuple):
    values: dict[str, Any]
    origin: str
    code: Mapping[str, Code] | None = None  # set where the values come from a run or model


def recipe_layer(name: str | None, trust_code: bool) -> Layer:
    """A run's config.toml and a sweep's best.toml are recipes too. They bring the run's copy of any own code."""
    if not name:
        return Layer({}, "")
    values, path = read_recipe(name)
    run = RunFolder(path.parent)
    if "format_version" in values:
        return Layer(migrated(values, path), str(path), run.read_code(values.get("code", {}), trust_code))
    if path.name == run.best_recipe.name and run.sweep.exists():
        return Layer(values, str(path), run.settings(trust_code).code)
    return Layer(values, str(path))


def layered(settings: C, recipe: Layer, given: Mapping[str, Any], origin: str = "") -> C:
    layers = [recipe, Layer(dict(given), origin)]
    if init := given.get("init") or recipe.values.get("init"):
        earlier = ModelConfig.read(model_file(str(init)), bool(given.get("trust_code")))
        layers.insert(0, Layer(earlier.architecture(), str(init), earlier.settings.code))
    # The task first: it says which other settings there are, and may have defaults of its own for the common ones.
    if chosen := [layer for layer in layers if "task" in layer.values]:
        settings = updated(settings, {"task": chosen[-1].values["task"]}, chosen[-1].origin, chosen[-1].code)
    common, declared = fields_of(TrainConfig), fields_of(settings_class(settings))
    changed = {name: declared[name].default for name in common if declared[name].default != common[name].default}
    settings = updated(settings, changed, settings.task)
    # A run's task may not be this one.
    known = {name for name, field in all_fields(settings).items() if traits(field).stored}
    for values, source, code in layers:
        values = {name: value for name, value in values.items() if name != "task" and (code is None or name in known)}
        settings = updated(settings, values, source, code)
    return settings
