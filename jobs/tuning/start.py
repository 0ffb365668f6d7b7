"""Beginning or continuing a sweep, here or as a Slurm job."""

import dataclasses
from functools import partial
from importlib.util import find_spec

from detector.runs.folder import RunFolder
from detector.runs.lifecycle import RunSpec, RunWriter
from detector.training.plan import make_plan
from detector.training.start import announce
from detector.utils.errors import Stopped, TrainingError, UserError
from detector.utils.progress import say
from detector.utils.signals import stop_on_signals
from jobs.cluster.job import ClusterFlags, as_job, on_cluster, prepare
from jobs.cluster.submit import enqueue
from jobs.local import nothing_to_do, summary
from jobs.output import shown
from jobs.tuning.results import trial_table
from jobs.tuning.state import SweepState
from slurm.allocation import Allocation, current_attempt
from slurm.commands import attempt_is_alive
from slurm.errors import Failed


def run_sweep(sweep: SweepState, flags: ClusterFlags, as_slurm_job: bool) -> int:
    """Start the sweep that `sweep` describes, or continue it if its folder already holds it."""
    if not find_spec("ray"):
        raise UserError("Sweeps need Ray, which is not installed. It has no build for ppc64le; use an x86 partition.")
    run, submission = RunFolder(str(sweep.base.out)), None
    if as_slurm_job:
        submission = prepare(
            run.slurm,
            run.path.name,
            flags,
            sweep.base.procs,
            "detector sweep` without `--partition",
            one_task_a_node=True,
        )
        if flags.dry_run:
            print(submission.script())
            return 0
        sweep.base = on_cluster(sweep.base, submission)
    plan = make_plan(sweep.base, check_images=not as_slurm_job)
    if run.sweep.exists() and not run.came_to_nothing():
        sweep = SweepState.read(run).continued_by(sweep, run)
    if run.status().state == "failed":  # the cause may have been put right, as with a full disk
        for trial in sweep.trials:
            trial.state = "pending" if trial.state == "failed" else trial.state
    from jobs.tuning.driver import check_models

    check_models(sweep)
    spec = dataclasses.replace(plan.spec, is_sweep=True)
    if not announce(plan, spec, current_attempt()):
        return nothing_to_do(run)
    say(f"Sweep: {len(sweep.trials)} trials over {', '.join(sweep.space)}")
    if submission:
        enqueue(spec, submission, partial(_task, spec), flags.wait, partial(sweep.write, run))
    else:
        _run_here(sweep, spec)
    if flags.wait or not submission:
        print(f"{trial_table(SweepState.read(run))}\n\nBest: trial {run.read_metrics()['best_trial']}. {summary(run)}")
        print(f"  recipe:  {shown(run.path / 'best.toml')}")
    return 0


def _run_here(sweep: SweepState, spec: RunSpec) -> None:
    from jobs.tuning.driver import drive

    try:
        with RunWriter(spec, current_attempt(), attempt_is_alive) as writer, stop_on_signals() as should_stop:
            if writer.has_work:
                sweep.write(spec.run)
                drive(sweep, writer, should_stop)
    except Stopped:
        say(f"Saved. Continue with: detector resume {shown(spec.run.path)}")
        raise
    except Failed as error:
        raise TrainingError(str(error)) from None


def _task(spec: RunSpec, allocation: Allocation) -> None:
    from jobs.tuning.driver import drive, lend_node, work_done
    from slurm.ray_cluster import dismissing

    run = spec.run
    if run.status().state == "finished":
        return
    with as_job(partial(work_done, run)):
        if allocation.rank:
            lend_node(SweepState.read(run, spec.settings.code), run, allocation)
            return
        with dismissing(allocation), RunWriter(spec, allocation.attempt, attempt_is_alive) as writer:
            drive(SweepState.read(run, spec.settings.code), writer, allocation.should_stop, allocation)
