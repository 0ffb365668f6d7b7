"""`train` and `evaluate` for Python programs and notebooks."""

import os
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

from detector.config.settings import Compute, Settings, cache_folder, updated
from detector.config.source import Source
from detector.data.records import Records
from detector.inference.subject import run_records
from detector.runs.defaults import laid_over_defaults, read_recipe
from detector.runs.folder import RunFolder, model_file, with_out
from detector.runtime.launch import RankContext, launch
from detector.training.plan import make_plan
from detector.training.start import start
from detector.utils.errors import Stopped
from detector.utils.progress import say

PathLike = str | os.PathLike[str]
Data = PathLike | Sequence[PathLike]


def _names(data: Data) -> list[str]:
    return [os.fspath(each) for each in ([data] if isinstance(data, str | os.PathLike) else data)]


def train(data: Data = (), out: PathLike | None = None, recipe: PathLike | None = None, **settings: Any) -> Path:
    """Train a model, or continue the run in `out`, and return the run folder.

    `settings` are the flags of `detector train`, with underscores: `epochs=5, hidden_layers=2`.
    """
    values, origin = read_recipe(os.fspath(recipe)) if recipe else ({}, "")
    base = laid_over_defaults(Settings(), values, origin, settings.get("init"))
    given = {name: value for name, value in (("data", _names(data)), ("out", out)) if value}
    plan = make_plan(with_out(updated(base, settings | given, "train()")), check_images=True)
    say(plan.description())
    try:
        start(plan)
    except Stopped:
        raise KeyboardInterrupt(f"Saved. The same call with out={plan.settings.out!r} continues.") from None
    return Path(str(plan.settings.out))


def evaluate(run: PathLike, data: Data = (), split: str | None = None, **compute: Any) -> dict[str, Any]:
    """What `detector evaluate --json` prints. `compute` takes `device`, `procs`, `cache` and the like."""
    path, folder = model_file(os.fspath(run)), RunFolder(os.fspath(run))
    settings = folder.with_its_cache(updated(Compute(), compute, "evaluate()"))
    name, records = run_records(folder, Source(data=tuple(_names(data))), split, cache_folder(settings.cache))
    try:
        return launch(partial(score_rank, path, name, records, settings), settings.procs)
    except Stopped:
        raise KeyboardInterrupt from None


def score_rank(model: Path, split: str, records: Records, settings: Compute, context: RankContext) -> dict[str, Any]:
    from detector.inference.evaluate import evaluate_saved

    return {"split": split, **evaluate_saved(model, records, settings, context)[1]}
