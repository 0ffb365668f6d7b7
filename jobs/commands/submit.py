"""`detector submit`."""

import dataclasses
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING

from detector.config.settings import Settings, part
from detector.runs.folder import RunFolder, with_out
from detector.training.plan import Plan, make_plan
from detector.utils.errors import TrainingError
from detector.utils.lease import Lease
from detector.utils.progress import say
from jobs.cluster.job import PACKAGES, ClusterFlags, as_job, follow, on_cluster, prepare, rank_context
from jobs.commands.cache import reserve
from jobs.commands.train import is_ready, summary
from jobs.flags import TrainFlags, parse, recipe_settings
from jobs.output import shown
from jobs.runs import refuse_if_queued, run_state
from slurm.allocation import Allocation
from slurm.commands import attempt_is_alive

if TYPE_CHECKING:
    from slurm.submission import Submission

_TRIAL_MINUTES = 15


@dataclass(frozen=True, kw_only=True)
class SubmitFlags(ClusterFlags, TrainFlags):
    """Train a model as a Slurm job that requeues itself until it is done."""


def main(arguments: Sequence[str]) -> int:
    flags = parse(SubmitFlags, "submit", arguments, recipe_settings(arguments))
    return submit(part(Settings, flags), flags)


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
    plan = make_plan(on_cluster(settings, submission))
    if not is_ready(run, plan):
        return 0
    enqueue(run, plan, submission, partial(train_task, plan.settings), flags.wait)
    if flags.wait:
        print(summary(run))
    return 0


def enqueue(
    run: RunFolder,
    plan: Plan,
    submission: "Submission",
    task: Callable[[Allocation], None],
    wait: bool,
    also_write: Callable[[], None] = lambda: None,
) -> None:
    """Hand a run over to a job. With `wait`, return only when the run is finished."""
    with closing(Lease(run.leases, job_is_alive=attempt_is_alive)):
        refuse_if_queued(run)
        also_write()
        run.write_config(plan.settings, plan.annotations_digest)
        run.set_status(state="pending", message="", phase="")
        job_id = submission.submit(task, PACKAGES)
    reserve(plan.settings, job_id)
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
