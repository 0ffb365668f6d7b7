"""`detector report`."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import tyro

from detector.config.settings import Compute, cache_folder, part
from detector.config.source import Source
from detector.data.records import Records
from detector.inference.subject import run_records
from detector.runs.folder import RunFolder
from detector.runtime.launch import RankContext, launch
from detector.utils.errors import UserError
from detector.utils.progress import say
from jobs.flags import parse
from jobs.output import shown
from jobs.tuning.state import SweepState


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


def _rank(
    run: RunFolder, split: str, records: Records, compute: Compute, images: Sequence[str], context: RankContext
) -> None:
    from detector.inference.evaluate import evaluate_saved
    from detector.report.page import write_report
    from detector.report.review import Review

    evaluation, metrics = evaluate_saved(run.model, records, compute, context)
    if context.rank == 0:
        write_report(
            run,
            Review(*evaluation),
            split,
            metrics,
            images,
            SweepState.read(run).overview() if run.sweep.exists() else None,
        )
