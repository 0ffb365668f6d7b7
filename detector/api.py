"""`train` and `evaluate` for Python programs and notebooks."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from detector.config.settings import Compute, Settings, cache_folder, part, updated
from detector.config.source import Source
from detector.inference.subject import Subject, subject_of
from detector.runs.defaults import laid_over_defaults, read_recipe
from detector.runs.folder import RunFolder, model_file, with_out
from detector.runtime.launch import RankContext, launch
from detector.training.plan import make_plan
from detector.training.start import start
from detector.utils.errors import Stopped
from detector.utils.progress import say

PathLike = str | os.PathLike[str]
Data = PathLike | Sequence[PathLike]


@dataclass(frozen=True, kw_only=True)
class _Scoring(Compute, Source):
    """The settings that `evaluate` takes."""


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


def evaluate(
    run: PathLike, data: Data = (), split: str | None = None, keep_copies: bool = False, **settings: Any
) -> dict[str, Any]:
    """What `detector evaluate --json` prints. `settings` are its other flags: `device`, `cache`, `skip_broken`..."""
    model = model_file(os.fspath(run)).absolute()
    given = updated(_Scoring(data=tuple(_names(data))), settings, "evaluate()")
    compute = RunFolder(os.fspath(run)).with_its_cache(part(Compute, given))
    subject = subject_of(model, part(Source, given), split, cache_folder(compute.cache)).to_score(keep_copies)
    try:
        return launch(partial(score_rank, model, subject, compute), compute.procs)
    except Stopped:
        raise KeyboardInterrupt from None


def score_rank(model: Path, subject: Subject, settings: Compute, context: RankContext) -> dict[str, Any]:
    from detector.inference.evaluate import evaluate_subject

    return evaluate_subject(model, subject, settings, context)[1]
