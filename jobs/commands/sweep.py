"""`detector sweep`."""

from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from importlib.util import find_spec

from detector.config.settings import Settings, part
from detector.runs.folder import RunFolder, with_out
from detector.training.plan import make_plan, with_absolute_paths
from detector.utils.errors import Stopped, TrainingError, UserError
from detector.utils.lease import Lease
from detector.utils.progress import say
from detector.utils.signals import stop_on_signals
from jobs.cluster.job import ClusterFlags, as_job, on_cluster, prepare
from jobs.commands.submit import enqueue
from jobs.commands.train import is_ready, summary
from jobs.flags import TrainFlags, defaults_for, parse
from jobs.output import shown
from jobs.tuning.results import trial_table
from jobs.tuning.space import Search, planned_points, read_space
from jobs.tuning.state import SweepState, Trial
from slurm.allocation import Allocation, current_attempt
from slurm.commands import attempt_is_alive
from slurm.errors import Failed


@dataclass(frozen=True, kw_only=True)
class SweepFlags(ClusterFlags, TrainFlags, Search):
    """Find good settings with Ray Tune: here, or with --partition as one Slurm job."""


def main(arguments: Sequence[str]) -> int:
    defaults, in_recipe, recipe = defaults_for(arguments, SweepFlags, "space")
    flags = parse(SweepFlags, "sweep", arguments, defaults)
    search, settings = part(Search, flags), part(Settings, flags)
    search.check()
    typed = [argument[2:].partition("=")[0].replace("-", "_") for argument in arguments if argument.startswith("--")]
    space = read_space(flags.space, in_recipe, recipe, typed)
    points = planned_points(space, search, settings)
    trials = [Trial(number, {} if search.search == "optuna" else point) for number, point in enumerate(points)]
    if not flags.wants_slurm:
        flags.refuse_without_slurm()
    return run_sweep(
        SweepState(with_absolute_paths(with_out(settings)), space, search, trials), flags, flags.wants_slurm
    )


def run_sweep(sweep: SweepState, flags: ClusterFlags, as_slurm_job: bool) -> int:
    """Start the sweep that `ledger` describes, or continue it if its folder already holds it."""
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
    from jobs.tuning.driver import check_models, drive

    check_models(sweep)
    if not is_ready(run, plan, is_sweep=True):
        return 0
    say(f"Sweep: {len(sweep.trials)} trials over {', '.join(sweep.space)}")
    if submission:
        enqueue(run, plan, submission, partial(_task, run), flags.wait, partial(sweep.write, run))
    else:
        with closing(Lease(run.leases, current_attempt(), attempt_is_alive)) as lease, stop_on_signals() as should_stop:
            sweep.write(run)
            run.write_config(plan.settings, plan.annotations_digest)
            try:
                drive(run, lease, current_attempt(), should_stop)
            except Stopped:
                say(f"Saved. Continue with: detector resume {shown(run.path)}")
                raise
            except Failed as error:
                raise TrainingError(str(error)) from None
    if flags.wait or not submission:
        print(f"{trial_table(SweepState.read(run))}\n\nBest: trial {run.read_metrics()['best_trial']}. {summary(run)}")
        print(f"  recipe:  {shown(run.path / 'best.toml')}")
    return 0


def _task(run: RunFolder, allocation: Allocation) -> None:
    from jobs.tuning.driver import drive, lend_node, work_done
    from slurm.ray_cluster import dismissing

    if run.status().state == "finished":
        return
    with as_job(partial(work_done, run)):
        if allocation.rank:
            lend_node(run, allocation)
            return
        with dismissing(allocation), closing(Lease(run.leases, allocation.attempt, attempt_is_alive)) as lease:
            drive(run, lease, allocation.attempt, allocation.should_stop, allocation)
