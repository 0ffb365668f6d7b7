"""One-off jobs: a short command, such as `evaluate`, on Slurm. Its standard output is kept in a file."""

import secrets
import sys
import time
from collections.abc import Callable
from contextlib import redirect_stdout
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from detector.runs.folder import model_file
from detector.runtime.context import RankContext
from detector.utils.errors import TrainingError
from detector.utils.files import replacing
from detector.utils.progress import say
from jobs.cluster.job import PACKAGES, ClusterFlags, as_job, follow, prepare, rank_context
from jobs.output import shown
from slurm.allocation import Allocation

if TYPE_CHECKING:
    from slurm.submission import Submission


def prepare_one_off(command: str, run: str, flags: ClusterFlags, procs: int) -> "Submission":
    folder = (
        model_file(run).absolute().parent
        / "slurm"
        / f"{command}-{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(2)}"
    )
    return prepare(folder, command, flags, procs, f"detector {command}` without `--partition", usual_minutes=60)


def send(submission: "Submission", work: Callable[[RankContext], object], flags: ClusterFlags) -> int:
    if flags.dry_run:
        print(submission.script())
        return 0
    folder = submission.folder
    output = folder.path / "output.txt"
    job_id = submission.submit(partial(_task, work, output), PACKAGES)
    say(f"Submitted job {job_id}.\n  log:     {shown(folder.log(job_id))}\n  result:  {shown(output)}")
    if flags.wait:
        follow(folder.log(job_id), lambda: (job := folder.state(job_id)).is_active or job.state == "UNKNOWN")
        if not output.exists():
            raise TrainingError(f"Job {job_id} gave no result: {folder.failure(job_id)}")
        sys.stdout.write(output.read_text())
    return 0


def _task(work: Callable[[RankContext], object], output: Path, allocation: Allocation) -> None:
    with as_job(lambda: 0):
        if allocation.rank:
            work(rank_context(allocation))
            return
        with replacing(output) as partial_file, partial_file.open("w") as file, redirect_stdout(file):
            work(rank_context(allocation))
