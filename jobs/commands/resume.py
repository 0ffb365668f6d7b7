"""`detector resume`."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass

import tyro

from detector.config.settings import Settings, part
from detector.runs.folder import RunFolder
from detector.runs.lifecycle import refuse_changes
from detector.utils.errors import UserError
from jobs.cluster.job import ClusterFlags
from jobs.cluster.submit import submit
from jobs.flags import parse_over, typed_names
from jobs.local import nothing_to_do, train
from jobs.tuning.start import run_sweep
from jobs.tuning.state import SweepState
from slurm.jobfolder import JobFolder


@dataclass(frozen=True, kw_only=True)
class ResumeFlags(ClusterFlags, Settings):
    """Continue a run: as a job again if it was one. Where and how it runs may change; what it learns may not."""

    run: tyro.conf.Positional[str]
    """The run folder."""
    local: bool = False
    """Continue on this machine, even if the run was a job."""
    out: tyro.conf.Suppress[str | None] = None


def main(arguments: Sequence[str]) -> int:
    run = RunFolder.existing(_named_run(arguments))
    record = JobFolder(run.slurm).record()
    before = vars(run.settings("--trust-code" in arguments)) | (vars(record.request) if record else {})
    flags = parse_over(ResumeFlags(run=str(run.path), **before), "resume", arguments)
    settings, as_job = part(Settings, flags), not flags.local and bool(record or flags.wants_slurm)
    if run.status().state == "finished":
        refuse_changes(run, settings)
        return nothing_to_do(run)
    if not (as_job or record):
        flags.refuse_without_slurm()
    if run.sweep.exists():
        return run_sweep(dataclasses.replace(SweepState.read(run), base=settings), flags, as_job)
    if not as_job:
        return train(settings)
    # --procs from a start on this machine says nothing about a job's GPUs.
    keeps_procs = not flags.gpus or "procs" in typed_names(arguments)
    return submit(settings if keeps_procs else dataclasses.replace(settings, procs=1), flags)


def _named_run(arguments: Sequence[str]) -> str:
    """Which flags there are depends on the run's task, so the run is looked for first."""
    if arguments and not arguments[0].startswith("-"):
        return arguments[0]
    if not (named := parse_over(ResumeFlags(run=""), "resume", arguments).run):
        raise UserError("Name the run folder: detector resume RUN. `detector status` lists recent runs.")
    return named
