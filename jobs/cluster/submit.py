"""A run as a Slurm job."""

import dataclasses
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING

from detector.config.settings import Settings
from detector.runs.folder import RunFolder, with_out
from detector.runs.lifecycle import RunSpec, RunWriter
from detector.training.plan import make_plan
from detector.training.start import announce
from detector.utils.errors import TrainingError
from detector.utils.progress import say
from jobs.cluster.job import PACKAGES, ClusterFlags, as_job, follow, on_cluster, prepare, rank_context
from jobs.cluster.reservations import reserve
from jobs.local import nothing_to_do, summary
from jobs.output import shown
from jobs.runs import run_state
from slurm.allocation import Allocation
from slurm.commands import attempt_is_alive

if TYPE_CHECKING:
    from slurm.submission import Submission

_TRIAL_MINUTES = 15


def submit(settings: Settings, flags: ClusterFlags) -> int:
    is_trial = not settings.data
    settings = with_out(dataclasses.replace(settings, data=settings.data or ("demo",)))
    run = RunFolder(str(settings.out))
    minutes = _TRIAL_MINUTES if is_trial else None
    submission = prepare(run.slurm, run.path.name, flags, settings.procs, "detector train", usual_minutes=minutes)
    if flags.dry_run:
        print(submission.script())
        return 0
    if is_trial:
        print("No --data given: this is a trial job of a few minutes on generated demo data.", flush=True)
    plan = make_plan(on_cluster(settings, submission), has_gpus=flags.gpus > 0)
    if not announce(plan, plan.spec):
        return nothing_to_do(run)
    enqueue(plan.spec, submission, partial(train_task, plan.settings), flags.wait)
    if flags.wait:
        print(summary(run))
    return 0


def enqueue(
    spec: RunSpec,
    submission: "Submission",
    task: Callable[[Allocation], None],
    wait: bool,
    also_write: Callable[[], None] = lambda: None,
) -> None:
    """Hand a run over to a job. With `wait`, return only when the run is finished."""
    run = spec.run
    with RunWriter(spec, job_is_alive=attempt_is_alive) as writer:
        if not writer.has_work:
            return
        also_write()
        writer.begin("pending")
        job_id = submission.submit(task, PACKAGES)
    reserve(spec.settings, job_id)
    folder = shown(run.path)
    print(f"Submitted job {job_id}.")
    print(f"  status:  detector status {folder}\n  log:     detector logs {folder} --follow")
    print(f"  curves:  tensorboard --logdir {folder}\n  cancel:  detector cancel {folder}", flush=True)
    if not wait:
        return
    try:
        follow(submission.folder.log(job_id), lambda: run_state(run).is_active)
    except KeyboardInterrupt:
        say(f"No longer waiting. Job {job_id} goes on.")
        raise
    if (state := run_state(run)).state != "finished":
        raise TrainingError(
            f"Job {job_id} {'failed' if state.state == 'failed' else f'was {state.state}'}: {state.message}"
        )


def train_task(settings: Settings, allocation: Allocation) -> None:
    from detector.training.train import train_rank

    with as_job(lambda: RunFolder(str(settings.out)).status().work_done):
        train_rank(settings, rank_context(allocation))
