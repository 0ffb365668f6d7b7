"""`detector report`."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import tyro

from detector.config.settings import Compute, part
from detector.config.source import Source
from detector.inference.subject import Subject, subject_of
from detector.runs.folder import RunFolder, model_file
from detector.runtime.context import RankContext
from detector.runtime.launch import launch
from detector.utils.errors import UserError
from detector.utils.progress import say
from jobs.flags import parse
from jobs.output import notes_text, shown
from jobs.tuning.state import SweepState


@dataclass(frozen=True, kw_only=True)
class ReportFlags(Compute, Source):
    """Write a finished run's report.html again, on test images."""

    run: tyro.conf.Positional[str]
    """The run folder."""
    split: str | None = None
    """By default `test`, or `val` where there is none."""
    images: tuple[str, ...] = ()
    """The images to show, by file name or by the end of the path."""
    keep_copies: bool = False
    """Score images that are copies of the model's training images too."""


def main(arguments: Sequence[str]) -> int:
    flags = parse(ReportFlags, "report", arguments)
    run = RunFolder.existing(flags.run)
    if not run.metrics.exists():
        raise UserError(
            f"{flags.run} has not finished, so there is nothing to report. Meanwhile TensorBoard shows its curves."
        )
    run.outputs().check([run.report.name], "Move it away, or delete it.")
    compute = run.with_its_cache(part(Compute, flags))
    subject = subject_of(model_file(run.path), part(Source, flags), flags.split, compute)
    subject = subject.to_score(flags.keep_copies)
    say(f"Reporting on the {subject.split} split: {len(subject.records)} images")
    launch(partial(_rank, run, subject, compute, flags.images), flags.procs)
    print(f"  report:    {shown(run.report)}\n  pictures:  {shown(run.pictures)}")
    return 0


def _rank(run: RunFolder, subject: Subject, compute: Compute, images: Sequence[str], context: RankContext) -> None:
    from detector.inference.evaluate import evaluate_subject
    from detector.report.page import write_report
    from detector.report.review import Review

    evaluation, metrics = evaluate_subject(run.model, subject, compute, context)
    if context.rank == 0:
        sweep = SweepState.read(run).overview() if run.sweep.exists() else None
        write_report(run, Review(*evaluation), subject.split, metrics, images, sweep)
        if metrics["notes"]:
            say(notes_text(metrics["notes"], "the report"))
