"""`detector resume`."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from types import SimpleNamespace

import tyro

from detector.config.settings import Settings, part
from detector.runs.folder import RunFolder
from jobs.cluster.job import ClusterFlags
from jobs.commands.submit import submit
from jobs.commands.sweep import run_sweep
from jobs.commands.train import summary, train
from jobs.flags import parse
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
    path = parse(ResumeFlags, "resume", arguments).run
    run = RunFolder.existing(path)
    if run.status().state == "finished":
        print(f"Nothing to do: this run is finished.\n{summary(run)}")
        return 0
    record = JobFolder(run.slurm).record()
    sweep = SweepState.read(run) if run.sweep.exists() else None
    before = vars(run.settings()) | (vars(record.request) if record else {})
    flags = parse(ResumeFlags, "resume", arguments, SimpleNamespace(run=path, **before))
    settings, as_job = part(Settings, flags), not flags.local and bool(record or flags.wants_slurm)
    if not (as_job or record):
        flags.refuse_without_slurm()
    if sweep:
        return run_sweep(dataclasses.replace(sweep, base=settings), flags, as_job)
    if not as_job:
        return train(settings)
    # --procs from a start on this machine says nothing about a job's GPUs.
    keeps_procs = not flags.gpus or any(argument.startswith("--procs") for argument in arguments)
    return submit(settings if keeps_procs else dataclasses.replace(settings, procs=1), flags)
