"""What a sweep varies, and the settings of each trial."""

import dataclasses
import itertools
import math
import random
import tomllib
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from detector.config.fields import fields_of, flag, setting, traits
from detector.config.settings import Settings, TrainConfig, part, suggestion
from detector.config.values import all_fields, all_values, updated
from detector.utils.errors import UserError
from detector.utils.files import parse_file

Values = dict[str, Any]

DEFAULT_SPACE = {"lr": [7e-4, 2e-3, 5e-3], "unfreeze": ["none", 1], "hidden_layers": [1, 2]}
_KINDS = ("grid", "choice", "loguniform")
_USUAL_TRIALS, _MOST_TRIALS = 12, 10_000


@dataclass(frozen=True)
class Axis:
    kind: Literal["grid", "choice", "loguniform"]
    values: list[Any]  # for loguniform, the two ends

    @property
    def is_whole(self) -> bool:
        return all(isinstance(value, int) for value in self.values)

    def draw(self, generator: random.Random) -> Any:
        if self.kind != "loguniform":
            return generator.choice(self.values)
        return self.tidy(math.exp(generator.uniform(*map(math.log, self.values))))

    def tidy(self, value: Any) -> Any:
        """A drawn number, short enough to type."""
        if self.kind != "loguniform":
            return value
        return round(value) if self.is_whole else min(max(float(f"{value:.3g}"), self.values[0]), self.values[1])


@dataclass(frozen=True, kw_only=True)
class Search:
    space: tuple[str, ...] = ()
    """TOML files, or KEY=A,B (a grid), KEY=choice:A,B or KEY=LOW..HIGH (log-uniform).

    By default lr, unfreeze and hidden_layers.
    """
    search: Literal["grid", "random", "optuna"] = "grid"
    """`grid` tries every combination of the grids and draws the rest; the others draw everything."""
    trials: int | None = setting(None, limits=(1, _MOST_TRIALS))
    """How many. By default the whole grid, or 12."""
    budget_minutes: float | None = setting(None, limits=(0.01, 1e6))
    """End the sweep after this long, with the best so far."""
    early_stop: bool = True
    """Let ASHA stop poor trials."""
    grace: float = setting(0.15, limits=(0.01, 1))
    """The share of its epochs that every trial gets before it may be stopped."""
    trials_per_gpu: int = setting(3, limits=(1, 64))
    """How many trials with stored features share a GPU. --procs gives each trial several GPUs instead."""
    concurrent: int | None = setting(None, limits=(1, 1024))
    """Trials at once on a node without GPUs. By default one a CPU, up to 4."""


def read_space(
    base: Settings, items: Sequence[str], in_recipe: Any, recipe: str, fixed: Sequence[str]
) -> tuple[dict[str, Axis], Settings]:
    """From the recipe's [space] and then --space; and `base` with any own code that the space names.

    Settings given as flags, `fixed`, are left out of the default space.
    """
    tables: list[tuple[Any, str]] = [(in_recipe, recipe)] if in_recipe is not None else []
    for item in items:
        if "=" in item and not Path(item).is_file():
            name, _, text = item.partition("=")
            tables.append(({name.strip(): _entry(text.strip())}, "--space"))
        else:
            content = parse_file(item, tomllib.loads)
            tables.append((content["space"] if content.keys() == {"space"} else content, item))
    default = {name: values for name, values in DEFAULT_SPACE.items() if name not in fixed}
    space = {}
    for table, origin in tables or [(default, "the default space")]:
        if not isinstance(table, Mapping):
            raise UserError(f"{origin}: a space is a table of settings, as in lr = [0.001, 0.003].")
        for key, entry in table.items():
            name = key.replace("-", "_")
            space[name], base = _axis(base, name, entry, origin)
    if not space:
        raise UserError("There is nothing to sweep. Name a setting, as in --space lr=0.0005..0.005.")
    if both := sorted(space.keys() & set(fixed)):
        raise UserError(f"{both[0]} is both swept and fixed by {flag(both[0])}. Leave one out.")
    return space, base


def _entry(text: str) -> dict[str, list[Any]]:
    def value(word: str) -> Any:
        for kind in (int, float):
            with suppress(ValueError):
                return kind(word)
        return {"true": True, "false": False}.get(word.lower(), word)

    kind, colon, rest = text.partition(":")
    kind, text = (
        (kind, rest)
        if colon and kind in _KINDS
        else ("loguniform" if ".." in text and "/" not in text else "grid", text)
    )
    words = text.replace("..", ",") if kind == "loguniform" else text
    return {kind: [value(word.strip()) for word in words.split(",") if word.strip()]}


def _axis(base: Settings, name: str, entry: Any, origin: str) -> tuple[Axis, Settings]:
    learned = all_fields(part(TrainConfig, base))
    if name not in learned and name not in fields_of(base):
        raise UserError(f"{origin}: there is no setting {name!r}.{suggestion(name, learned)}")
    if name not in learned or not traits(learned[name]).sweepable:
        raise UserError(f"{origin}: {name} cannot be swept. A sweep compares ways of learning from the same images.")
    entry = {"grid": entry} if isinstance(entry, list) else entry
    kind, values = next(iter(entry.items())) if isinstance(entry, dict) and len(entry) == 1 else (None, None)
    if kind not in _KINDS or not isinstance(values, list):
        raise UserError(f"{origin}: write {name} as [A, B], {{choice = [A, B]}} or {{loguniform = [LOW, HIGH]}}.")
    if not values:
        raise UserError(f"{origin}: {name} has no values to try.")
    points = [updated(base, {name: value}, origin) for value in values]
    values = [all_values(point)[name] for point in points]
    is_range = len(values) == 2 and all(type(value) in (int, float) for value in values) and 0 < values[0] < values[1]
    if kind == "loguniform" and not is_range:
        raise UserError(f"{origin}: the range of {name} is {values}; it must be two numbers with 0 < LOW < HIGH.")
    code = {spec: each for point in points for spec, each in point.code.items()}
    return Axis(kind, list(dict.fromkeys(values))), dataclasses.replace(base, code=code)


def planned_points(space: Mapping[str, Axis], search: Search, base: Settings) -> list[Values]:
    """Every trial's values, in order. Optuna takes only their number."""
    generator = random.Random(base.seed)
    grids = {name: axis.values for name, axis in space.items() if axis.kind == "grid" and search.search == "grid"}
    if (size := math.prod(map(len, grids.values()))) > 100 * _MOST_TRIALS or (
        size > _MOST_TRIALS and not search.trials
    ):
        raise UserError(f"The grid has {size:,} points; the limit is {_MOST_TRIALS:,} trials. Use --search random.")
    cells = [dict(zip(grids, values, strict=True)) for values in itertools.product(*grids.values())]
    generator.shuffle(cells)
    # Those nearest the defaults go first, in case a budget ends the sweep.
    defaults = all_values(base)
    cells.sort(key=lambda cell: sum(value != defaults[name] for name, value in cell.items()))
    usual = size if len(grids) == len(space) else size * math.ceil(_USUAL_TRIALS / size)
    draws = (
        {name: cell[name] if name in cell else axis.draw(generator) for name, axis in space.items()}
        for cell in itertools.islice(itertools.cycle(cells), 100 * (search.trials or usual))
    )
    points: dict[str, Values] = {}
    for point in draws:  # a small space has fewer different points than were asked for
        if len(points) < (search.trials or usual):
            points.setdefault(repr(point), point)
    return list(points.values())
