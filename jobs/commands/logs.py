"""`detector logs`."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated

import tyro

from detector.runs.folder import RunFolder
from detector.utils.errors import UserError
from detector.utils.progress import say
from jobs.cluster.job import follow
from jobs.flags import parse
from jobs.runs import run_state
from slurm.jobfolder import JobFolder


@dataclass(frozen=True)
class LogsFlags:
    """Print the log of a run's latest job, over all its requeues."""

    run: tyro.conf.Positional[str]
    """The run folder."""
    follow: Annotated[bool, tyro.conf.arg(aliases=["-f"])] = False
    """Keep printing until the job ends."""
    rank: int = 0
    """Whose log."""


def main(arguments: Sequence[str]) -> int:
    flags = parse(LogsFlags, "logs", arguments)
    run = RunFolder.existing(flags.run)
    folder = JobFolder(run.slurm)
    if not (record := folder.record()):
        log = run.log
    elif not 0 <= flags.rank < record.request.nodes * (record.request.gpus or run.settings().procs):
        raise UserError(f"--rank: job {record.job_id} has no rank {flags.rank}.")
    else:
        log = folder.log(record.job_id, flags.rank)
    if not log.exists():
        say(f"No log yet: the run is {run_state(run).state}.")
    follow(log, lambda: flags.follow and run_state(run).is_active, to_stderr=False)
    return 0
