"""Ray Tune, driven from the sweep's state. Tune's own is never read: it forgets trials that had not started."""

import logging
import os
import shutil
import time
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from ray import tune

from detector.runs.folder import RunFolder
from jobs.tuning.halving import next_trial, rung_share
from jobs.tuning.space import Axis, Values
from jobs.tuning.state import SweepState, Trial, TrialState
from jobs.tuning.trial import TrialContext, run_trial
from slurm.ray_cluster import Node


@dataclass(frozen=True)
class Capacity:
    """How trials share the nodes."""

    node: Node
    nodes: int
    uses_gpus: bool

    def slots(self, sweep: SweepState) -> int:
        """Trials at once on a node."""
        procs = sweep.base.procs
        if self.uses_gpus:
            return self.node.gpus // procs if procs > 1 else self.node.gpus * sweep.search.trials_per_gpu
        return sweep.search.concurrent or max(1, min(self.node.cpus // procs, 4))

    def resources(self, sweep: SweepState, trial: Trial) -> dict[str, float]:
        procs, slots = sweep.base.procs, self.slots(sweep)
        is_heavy = trial.values.get("unfreeze", sweep.base.unfreeze) == "all" or sweep.base.cache == "none"
        share = sweep.search.trials_per_gpu if self.uses_gpus and is_heavy and procs == 1 else 1
        cpus, gpus = self.node.cpus * share / slots, procs if procs > 1 else share / sweep.search.trials_per_gpu
        # Ray takes fractions only below 1, and to four places.
        return {
            name: int(amount) or int(amount * 1e4) / 1e4
            for name, amount in (("cpu", cpus), ("gpu", gpus * self.uses_gpus))
        }


class _Searcher(tune.search.Searcher):
    """Each stretch of a trial, from one rung to the next, is one trial of Tune's."""

    def __init__(self, sweep: SweepState, run: RunFolder, capacity: Capacity, is_stopping: Callable[[], bool]) -> None:
        super().__init__()
        self._ledger, self._run, self._capacity, self._is_stopping = sweep, run, capacity, is_stopping

    def suggest(self, trial_id: str) -> Any:
        sweep = self._ledger
        if self._is_stopping():
            return self.FINISHED
        if not (trial := next_trial(sweep)):
            return None if any(each.state == "running" for each in sweep.trials) else self.FINISHED
        trial.state, trial.values = "running", trial.values or _ask_optuna(sweep, trial.number)
        sweep.write(self._run)
        settings = sweep.settings_of(trial, self._run)
        cpus = max(1, int(self._capacity.resources(sweep, trial)["cpu"]) // settings.procs)
        return {
            "trial": trial.number,
            "settings": settings,
            "cpus": cpus,
            "pause_at": rung_share(sweep.search, trial.rung),
        }

    def on_trial_complete(self, trial_id: str, result: dict | None = None, error: bool = False) -> None:
        pass


def _ask_optuna(sweep: SweepState, number: int) -> Values:
    import optuna
    from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution, IntDistribution

    def distribution(axis: Axis) -> BaseDistribution:
        if axis.kind != "loguniform":
            return CategoricalDistribution(axis.values)
        return (IntDistribution if axis.is_whole else FloatDistribution)(axis.values[0], axis.values[1], log=True)

    optuna.logging.set_verbosity(logging.ERROR)
    sampler = optuna.samplers.TPESampler(seed=(sweep.base.seed + number) % 2**32, n_startup_trials=4)
    study = optuna.create_study(direction="maximize", sampler=sampler)
    space = {name: distribution(axis) for name, axis in sweep.space.items()}
    for each in sweep.trials:
        if each.scores or each.state == "failed":
            study.add_trial(optuna.trial.create_trial(params=each.values, distributions=space, value=each.score or 0.0))
    for _ in range(50):  # a run repeats exactly, so a point that was tried has nothing to add
        values = {name: sweep.space[name].tidy(value) for name, value in study.ask(space).params.items()}
        if all(values != each.values for each in sweep.trials):
            break
    return values


class _Bookkeeper(tune.Callback):
    def __init__(self, sweep: SweepState, tick: Callable[[], None], changed: Callable[[Trial], None]) -> None:
        self._ledger, self._tick, self._changed = sweep, tick, changed
        self._closed: set[str] = set()

    def on_step_begin(self, iteration: int, trials: Any, **info: Any) -> None:
        self._tick()

    def on_trial_result(self, iteration: int, trials: Any, trial: Any, result: dict, **info: Any) -> None:
        ours = self._ledger.trials[trial.config["trial"]]
        if "state" in result:
            self._close(trial, result["state"], result["message"])
            return
        ours.scores, ours.epochs, ours.seconds = result["scores"], result["epochs"], result["seconds"]
        ours.margin = result["margin"]
        ours.nodes = list(dict.fromkeys([*ours.nodes, result["node"]]))
        self._changed(ours)

    def on_trial_error(self, iteration: int, trials: Any, trial: Any, **info: Any) -> None:
        # Not get_error(), which reads a copy that Tune makes only now and then.
        cause = Path(trial.error_file).read_text().strip().splitlines()[-1]
        self._close(trial, "failed", f"It crashed: {cause}")

    def _close(self, trial: Any, state: TrialState, message: str) -> None:
        if trial.trial_id not in self._closed:  # by now the trial's next stretch may be under way
            self._closed.add(trial.trial_id)
            ours = self._ledger.trials[trial.config["trial"]]
            ours.state, ours.message = state, message
            self._changed(ours)


def tune_trials(
    sweep: SweepState,
    run: RunFolder,
    capacity: Capacity,
    job: str | None,
    should_stop: Callable[[], bool],
    changed: Callable[[Trial], None],
) -> None:
    """Run the trials that have not ended, until they all have or `should_stop` says so. Ray is already connected."""
    os.environ.update(
        TUNE_DISABLE_SIGINT_HANDLER="1", TUNE_DISABLE_AUTO_CALLBACK_LOGGERS="1", RAY_CHDIR_TO_TRIAL_DIR="0"
    )
    os.environ.update(
        TUNE_GLOBAL_CHECKPOINT_S="1000000000", TUNE_DISABLE_STRICT_METRIC_CHECKING="1", RAY_AIR_NEW_OUTPUT="0"
    )
    logging.getLogger("ray").setLevel(logging.CRITICAL)  # the sweep's state says what became of each trial
    scratch = run.path / ".tune"
    shutil.rmtree(scratch, ignore_errors=True)
    scratch.mkdir()
    context = TrialContext(str(Path.home()), scratch / "stop", job, capacity.uses_gpus)
    clock = time.monotonic()
    for trial in sweep.trials:
        trial.state = "pending" if trial.state == "running" else trial.state  # when the sweep was killed

    def tick() -> None:
        nonlocal clock
        sweep.seconds, clock = sweep.seconds + time.monotonic() - clock, time.monotonic()
        if should_stop():
            context.stop_file.touch()

    def resources(config: dict[str, Any]) -> Any:
        return capacity.resources(sweep, sweep.trials[config["trial"]])

    with warnings.catch_warnings(action="ignore"):
        tune.run(
            tune.with_resources(partial(run_trial, context=context), resources),
            name="trials",
            search_alg=_Searcher(sweep, run, capacity, should_stop),
            callbacks=[_Bookkeeper(sweep, tick, changed)],
            num_samples=-1,
            max_concurrent_trials=capacity.slots(sweep) * capacity.nodes,
            reuse_actors=True,  # a new worker would import torch again
            storage_path=str(scratch),
            trial_dirname_creator=lambda trial: trial.trial_id,
            raise_on_failed_trial=False,
            verbose=0,
        )
    shutil.rmtree(scratch, ignore_errors=True)
