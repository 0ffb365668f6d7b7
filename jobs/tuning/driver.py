"""A sweep from start to end: store the features, start Ray, run the trials, keep the best."""

import itertools
import math
import time
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from functools import partial

from detector.config.fields import traits
from detector.config.settings import Settings, TrainConfig, cache_folder, number, part
from detector.config.values import all_fields, with_values
from detector.runs.folder import RunFolder
from detector.runs.lifecycle import RunWriter
from detector.runs.model_config import ModelConfig
from detector.runtime.hardware import usable_cpus, usable_gpus
from detector.runtime.launch import launch
from detector.tasks.model import Model
from detector.training.plan import make_plan
from detector.training.train import store_features
from detector.utils.errors import Stopped, TrainingError, UserError
from jobs.tuning.results import adopt_best, live_table, write_results
from jobs.tuning.state import SweepState, Trial
from slurm import ray_cluster
from slurm.allocation import Allocation
from slurm.ray_cluster import Node


def distinct_cuts(sweep: SweepState) -> list[Settings]:
    """One set of settings for each store that the remaining trials are known to need."""
    head_only = [name for name, field in all_fields(sweep.base).items() if traits(field).head_only]
    points = [trial.values for trial in sweep.trials if trial.values and not trial.has_ended]
    if sweep.search.search == "optuna":
        discrete = {name: axis.values for name, axis in sweep.space.items() if name not in head_only}
        is_small = all(sweep.space[name].kind != "loguniform" for name in discrete) and math.prod(
            map(len, discrete.values())
        ) <= len(sweep.trials)
        points += (
            [dict(zip(discrete, each, strict=True)) for each in itertools.product(*discrete.values())]
            if is_small
            else []
        )
    cuts = [{name: value for name, value in point.items() if name not in head_only} for point in points]
    return [with_values(sweep.base, cut) for cut in {repr(cut): cut for cut in cuts}.values()]


def check_models(sweep: SweepState) -> None:
    """Refuse values that no model can be built from, before anything starts."""
    primary_metrics = set()
    for settings in distinct_cuts(sweep):
        plan = make_plan(settings)
        primary_metrics.add(
            Model(ModelConfig(part(TrainConfig, plan.settings), plan.train.classes)).task.primary_metric
        )
    if len(primary_metrics) > 1:
        raise UserError(
            f"--space: these tasks are scored by {' and '.join(sorted(primary_metrics))}, which cannot be compared."
        )


def node_of(settings: Settings, allocation: Allocation | None) -> tuple[Node, bool]:
    """What this node has for the sweep, and whether trials use its GPUs."""
    if allocation is None:
        gpus = usable_gpus() if settings.device in ("auto", "cuda") else 0
        return Node(usable_cpus(), gpus), bool(gpus)
    node = Node(min(allocation.cpus, usable_cpus()), allocation.gpus, allocation.memory, allocation.address())
    return node, bool(allocation.gpus) and settings.device != "cpu"


def store_all_features(
    sweep: SweepState, node: Node, uses_gpus: bool, should_stop: Callable[[], bool], **context: object
) -> None:
    """Every node calls this; they share the work through the store."""
    procs = node.gpus if uses_gpus else 1
    for settings in distinct_cuts(sweep):
        launch(
            partial(store_features, make_plan(settings)),
            procs,
            should_stop=should_stop,
            has_gpu=uses_gpus,
            cpus=max(1, node.cpus // procs),
            **context,
        )


def lend_node(sweep: SweepState, run: RunFolder, allocation: Allocation) -> None:
    """What every node but the first does."""
    node, uses_gpus = node_of(sweep.base, allocation)
    with suppress(Stopped):  # the first node may be past the store, and waiting for this one
        store_all_features(sweep, node, uses_gpus, allocation.should_stop, job=allocation.attempt, quiet=True)
    ray_cluster.serve(node, run.path, allocation)


def drive(
    sweep: SweepState, writer: RunWriter, should_stop: Callable[[], bool], allocation: Allocation | None = None
) -> None:
    """Run the sweep to its end, or raise Stopped once every trial has saved."""
    run, job = writer.run, writer.job
    writer.begin("running", "storing features")
    started, (node, uses_gpus) = time.monotonic(), node_of(sweep.base, allocation)
    if uses_gpus and sweep.base.procs > node.gpus:
        raise UserError(f"--procs gives each trial {sweep.base.procs} GPUs, and a node has {node.gpus}.")
    usual_epochs, budget = number(run.settings().epochs), 60 * (sweep.search.budget_minutes or math.inf)
    store_all_features(sweep, node, uses_gpus, should_stop, job=job)
    sweep.seconds += time.monotonic() - started

    def should_end() -> bool:
        return should_stop() or (sweep.seconds > budget and any(trial.score is not None for trial in sweep.trials))

    def record(trial: Trial | None = None) -> None:
        writer.confirm()
        sweep.write(run)
        if trial and trial is sweep.best():
            adopt_best(sweep, run)
        steps = [(each.epochs or usual_epochs, each) for each in sweep.trials]
        writer.publish(
            step=sum(epochs if each.has_ended else len(each.scores) for epochs, each in steps),
            total_steps=sum(epochs for epochs, _ in steps),
            phase="trials: "
            + ", ".join(f"{count} {state}" for state, count in Counter(each.state for each in sweep.trials).items()),
        )

    if not all(trial.has_ended for trial in sweep.trials) and not should_end():
        with ray_cluster.head(node, run.path, allocation), live_table(sweep) as show:
            from jobs.tuning.tuner import Capacity, tune_trials  # only now: Ray reads its settings as it is imported

            def changed(trial: Trial) -> None:
                record(trial)
                show(trial)

            record()
            tune_trials(
                sweep, run, Capacity(node, allocation.nodes if allocation else 1, uses_gpus), job, should_end, changed
            )
    if should_stop():
        record()
        raise Stopped
    for trial in sweep.trials:
        if not trial.has_ended:
            trial.message = "" if trial.state == "paused" else "The time budget ran out."
            trial.state = "stopped" if trial.scores else "skipped"
    record()
    _finish(writer, sweep, should_stop, has_gpu=uses_gpus, cpus=node.cpus, job=job)


def _finish(writer: RunWriter, sweep: SweepState, should_stop: Callable[[], bool], **context: object) -> None:
    if not sweep.best():
        raise TrainingError(f"Every trial failed. The first said: {sweep.trials[0].message}")
    adopt_best(sweep, writer.run)
    writer.publish(phase="reporting")
    launch(partial(write_results, sweep, writer.run), 1, should_stop=should_stop, quiet=True, **context)
    writer.publish(state="finished", phase="")


def work_done(run: RunFolder) -> int:
    """Grows as long as the sweep gets on: with each trial's checkpoints, and with the store."""
    sweep = SweepState.read(run)
    shards = sum(1 for _ in cache_folder(sweep.base.cache).glob("features/*/*.safetensors"))
    return shards + sum(run.trial(trial.number).status().work_done + trial.has_ended for trial in sweep.trials)
