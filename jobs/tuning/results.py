"""What a sweep shows while it runs and leaves when it ends."""

import shutil
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from detector.files import replacing, write_file
from detector.plan import make_plan
from detector.progress import say
from detector.run import RunFolder, settings_toml
from detector.settings import Learning, Source, part
from detector.training.launch import Seat
from jobs.output import cell, table
from jobs.tuning.ledger import Ledger, Trial


def trial_table(ledger: Ledger) -> str:
    rows = [
        {
            name: f"{value:g}" if name in ledger.space and isinstance(value, float) else value
            for name, value in row.items()
        }
        for row in ledger.rows()
    ]
    names = ["trial", *ledger.space, "state", "score", "epochs_run", "seconds"]
    return table([names, *([f"{row[name]:.0f}" if name == "seconds" else row[name] for name in names] for row in rows)])


@contextmanager
def live_table(ledger: Ledger) -> Iterator[Callable[[Trial], None]]:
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

    with Live(Text(trial_table(ledger)), console=Console(stderr=True), transient=True, auto_refresh=False) as live:
        yield lambda _: live.update(Text(trial_table(ledger)), refresh=True)


def adopt_best(ledger: Ledger, run: RunFolder) -> None:
    """Make the best trial's model the sweep folder's own, and its settings a recipe."""
    if not (best := ledger.best()):
        return
    source = run.trial(best.number)
    _copy(source.model, run.model)
    _copy(source.history, run.history)
    settings = source.settings()
    write_file(run.path / "best.toml", settings_toml(part(Source, settings)) + settings_toml(part(Learning, settings)))


def write_results(ledger: Ledger, run: RunFolder, seat: Seat) -> None:
    from torch.utils.tensorboard import SummaryWriter

    from detector.evaluation.evaluate import evaluate_saved
    from detector.report.page import write_report
    from detector.training.train import conclude

    # HParams wants one type for each column, and `unfreeze` mixes words with numbers.
    mixed = {name for name, axis in ledger.space.items() if len(set(map(type, axis.values))) > 1}
    for trial in ledger.trials:
        if trial.score is not None:
            with SummaryWriter(str(run.trial(trial.number).tensorboard), filename_suffix=".hparams") as writer:
                values = {name: str(value) if name in mixed else value for name, value in trial.values.items()}
                writer.add_hparams(values, {"sweep/score": trial.score}, run_name=".")
    overview = ledger.overview()
    review, metrics = evaluate_saved(run.model, make_plan(ledger.base).val, ledger.base, seat)
    metrics = conclude(
        run, review, {"best_trial": overview["best"], "trials": len(ledger.trials), **metrics}, ledger.seconds
    )
    write_report(run, review, "val", metrics, sweep=overview)


def _copy(source: Path, target: Path) -> None:
    with replacing(target) as partial:
        shutil.copyfile(source, partial)
