"""What a sweep shows while it runs and leaves when it ends."""

import shutil
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from detector.config.settings import TrainConfig, part
from detector.config.source import Source
from detector.config.values import stored_values
from detector.runs.folder import RunFolder, settings_toml
from detector.runtime.context import RankContext
from detector.training.plan import make_plan
from detector.utils.files import replacing
from detector.utils.progress import say
from jobs.output import cell, table
from jobs.tuning.state import SweepState, Trial, write_unless_edited


def trial_table(sweep: SweepState) -> str:
    rows = [
        {
            name: f"{value:g}" if name in sweep.space and isinstance(value, float) else value
            for name, value in row.items()
        }
        for row in sweep.rows()
    ]
    names = ["trial", *sweep.space, "state", "score", "epochs_run", "seconds"]
    return table([names, *([f"{row[name]:.0f}" if name == "seconds" else row[name] for name in names] for row in rows)])


@contextmanager
def live_table(sweep: SweepState) -> Iterator[Callable[[Trial], None]]:
    """Yield a function to call with each trial that changes. A log file gets a line for each, in place of the table."""
    if not sys.stderr.isatty():

        def line(trial: Trial) -> None:
            values = " ".join(f"{name}={value}" for name, value in trial.values.items())
            score = f", score {cell(trial.score)} after {len(trial.scores)} epochs" if trial.scores else ""
            say(f"Trial {trial.number} ({values}): {trial.state}{score}. {trial.message}".strip())

        yield line
        return
    from rich.console import Console
    from rich.live import Live
    from rich.text import Text

    with Live(Text(trial_table(sweep)), console=Console(stderr=True), transient=True, auto_refresh=False) as live:
        yield lambda _: live.update(Text(trial_table(sweep)), refresh=True)


def adopt_best(sweep: SweepState, run: RunFolder) -> None:
    """Make the best trial's model the sweep folder's own, and its settings a recipe."""
    if not (best := sweep.best()):
        return
    source = run.trial(best.number)
    _copy(source.model, run.model)
    _copy(source.history, run.history)
    settings = source.settings()
    recipe = stored_values(part(Source, settings)) | stored_values(part(TrainConfig, settings))
    write_unless_edited(run, run.best_recipe, settings_toml(recipe))


def write_results(sweep: SweepState, run: RunFolder, context: RankContext) -> None:
    from torch.utils.tensorboard import SummaryWriter

    from detector.inference.evaluate import evaluate_saved
    from detector.report.page import write_report
    from detector.report.review import Review
    from detector.training.train import conclude

    # HParams wants one type for each column, and `unfreeze` mixes words with numbers.
    mixed = {name for name, axis in sweep.space.items() if len(set(map(type, axis.values))) > 1}
    for trial in sweep.trials:
        if trial.score is not None:
            with SummaryWriter(str(run.trial(trial.number).tensorboard), filename_suffix=".hparams") as writer:
                values = {name: str(value) if name in mixed else value for name, value in trial.values.items()}
                writer.add_hparams(values, {"sweep/score": trial.score}, run_name=".")
    overview = sweep.overview()
    evaluation, metrics = evaluate_saved(run.model, make_plan(sweep.base).val, sweep.base, context)
    review = Review(*evaluation)
    metrics = conclude(
        run, review, {"best_trial": overview["best"], "trials": len(sweep.trials), **metrics}, sweep.seconds
    )
    write_report(run, review, "val", metrics, sweep=overview)


def _copy(source: Path, target: Path) -> None:
    with replacing(target) as partial:
        shutil.copyfile(source, partial)
