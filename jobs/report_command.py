"""`detector report`."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import tyro

from detector.data.records import Records
from detector.errors import UserError
from detector.evaluation.subject import run_records
from detector.progress import say
from detector.run import RunFolder
from detector.settings import Compute, Source, cache_folder, part
from detector.training.launch import Seat, launch
from jobs.flags import parse
from jobs.output import shown
from jobs.tuning.ledger import Ledger


@dataclass(frozen=True, kw_only=True)
class ReportFlags(Compute, Source):
    """Write a finished run's report.html again, on test images."""

    run: tyro.conf.Positional[str]
    """The run folder."""
    split: str | None = None
    """By default `test`, or `val` where there is none."""
    images: tuple[str, ...] = ()
    """The images to show, by file name without the extension."""


def main(arguments: Sequence[str]) -> int:
    flags = parse(ReportFlags, "report", arguments)
    run = RunFolder.existing(flags.run)
    if not run.metrics.exists():
        raise UserError(
            f"{flags.run} has not finished, so there is nothing to report. Meanwhile TensorBoard shows its curves."
        )
    compute = run.with_its_cache(part(Compute, flags))
    split, records = run_records(run, part(Source, flags), flags.split, cache_folder(compute.cache))
    say(f"Reporting on the {split} split: {len(records)} images")
    launch(partial(_rank, run, split, records, compute, flags.images), flags.procs)
    print(f"  report:    {shown(run.report)}\n  pictures:  {shown(run.pictures)}")
    return 0


def _rank(run: RunFolder, split: str, records: Records, compute: Compute, images: Sequence[str], seat: Seat) -> None:
    from detector.evaluation.evaluate import evaluate_saved
    from detector.report.page import write_report

    review, metrics = evaluate_saved(run.model, records, compute, seat)
    if seat.rank == 0:
        write_report(run, review, split, metrics, images, Ledger.read(run).overview() if run.sweep.exists() else None)
