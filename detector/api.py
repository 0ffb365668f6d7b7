"""`train` and `evaluate` for Python programs and notebooks."""

import os
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from detector.config.settings import Compute, Settings, cache_folder, part
from detector.config.source import Source
from detector.config.values import updated
from detector.data.own import write_listing
from detector.inference.subject import Subject, subject_of
from detector.runs.defaults import layered, recipe_layer
from detector.runs.folder import RunFolder, model_file, with_out
from detector.runtime.context import RankContext
from detector.runtime.launch import launch
from detector.training.plan import make_plan
from detector.training.start import announce, start
from detector.utils.errors import Stopped

PathLike = str | os.PathLike[str]


@dataclass(frozen=True, kw_only=True)
class _Scoring(Compute, Source):
    """The settings that `evaluate` takes."""


def _with_data(settings: dict[str, Any], data: Any, cache: str | None) -> dict[str, Any]:
    """Paths and functions are passed on; samples are written to the cache."""
    items = data if isinstance(data, list | tuple) else [data]
    if not all(
        isinstance(each, str | os.PathLike) or (callable(each) and not hasattr(each, "__len__")) for each in items
    ):
        items = [write_listing(data, cache_folder(cache))]
    return settings | ({"data": [each if callable(each) else os.fspath(each) for each in items]} if items else {})


def train(data: Any = (), out: PathLike | None = None, recipe: PathLike | None = None, **settings: Any) -> Path:
    """Train a model, or continue the run in `out`, and return the run folder.

    `data` is one or more paths, a function, a torch Dataset, or a dict of Datasets by split. `settings` are the flags
    of `detector train`, with underscores: `epochs=5, hidden_layers=2`. `task`, `backbone` and `augment` may be objects.
    """
    layer = recipe_layer(os.fspath(recipe) if recipe else None, bool(settings.get("trust_code")))
    given = _with_data(settings, data, settings.get("cache") or layer.values.get("cache"))
    given |= {"out": out} if out else {}
    plan = make_plan(with_out(layered(Settings(), layer, given, "train()")), check_images=True)
    try:
        if announce(plan, plan.spec):
            start(plan)
    except Stopped:
        raise KeyboardInterrupt(f"Saved. The same call with out={plan.settings.out!r} continues.") from None
    return plan.spec.run.path


def evaluate(
    run: PathLike, data: Any = (), split: str | None = None, keep_copies: bool = False, **settings: Any
) -> dict[str, Any]:
    """What `detector evaluate --json` prints. `settings` are its other flags: `device`, `cache`, `skip_broken`..."""
    model = model_file(os.fspath(run)).absolute()
    compute = RunFolder(os.fspath(run)).with_its_cache(part(Compute, updated(_Scoring(), settings, "evaluate()")))
    source = part(Source, updated(_Scoring(), _with_data(settings, data, compute.cache), "evaluate()"))
    subject = subject_of(model, source, split, compute).to_score(keep_copies)
    try:
        return launch(partial(score_rank, model, subject, compute), compute.procs)
    except Stopped:
        raise KeyboardInterrupt from None


def score_rank(model: Path, subject: Subject, settings: Compute, context: RankContext) -> dict[str, Any]:
    from detector.inference.evaluate import evaluate_subject

    return evaluate_subject(model, subject, settings, context)[1]
