"""Ray Tune, driven from the ledger. Tune's own saved state is never read: it forgets trials that had not started."""

import logging
import os
import shutil
import time
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from ray import tune
from ray.tune.schedulers import ASHAScheduler, FIFOScheduler

from detector.run import RunFolder
from jobs.tuning.ledger import Ledger, Trial
from jobs.tuning.space import Axis, Values
from jobs.tuning.trial import Surroundings, run_trial
from slurm.ray_cluster import Node

_REDUCTION = 4  # ASHA keeps one trial in this many at each rung


@dataclass(frozen=True)
class Capacity:
    """How trials share the nodes."""

    node: Node
    nodes: int
    uses_gpus: bool

    def slots(self, ledger: Ledger) -> int:
        """Trials at once on a node."""
        procs = ledger.base.procs
        if self.uses_gpus:
            return self.node.gpus // procs if procs > 1 else self.node.gpus * ledger.search.trials_per_gpu
        return ledger.search.concurrent or max(1, min(self.node.cpus // procs, 4))

    def resources(self, ledger: Ledger, trial: Trial) -> dict[str, float]:
        procs, slots = ledger.base.procs, self.slots(ledger)
        is_heavy = trial.values.get("unfreeze", ledger.base.unfreeze) == "all" or ledger.base.cache == "none"
        share = ledger.search.trials_per_gpu if self.uses_gpus and is_heavy and procs == 1 else 1
        cpus, gpus = self.node.cpus * share / slots, procs if procs > 1 else share / ledger.search.trials_per_gpu
        # Ray takes fractions only below 1, and to four places.
        return {
            name: int(amount) or int(amount * 1e4) / 1e4
            for name, amount in (("cpu", cpus), ("gpu", gpus * self.uses_gpus))
        }


class _Searcher(tune.search.Searcher):
    """Hands out the trials that have not ended, those that were running first."""

    def __init__(self, ledger: Ledger, run: RunFolder, capacity: Capacity, is_stopping: Callable[[], bool]) -> None:
        super().__init__()
        self._ledger, self._run, self._capacity, self._is_stopping = ledger, run, capacity, is_stopping
        self._waiting = sorted((each for each in ledger.trials if not each.has_ended), key=lambda each: not each.scores)

    def suggest(self, trial_id: str) -> Any:
        if not self._waiting or self._is_stopping():
            return self.FINISHED
        trial = self._waiting.pop(0)
        trial.values = trial.values or _ask_optuna(self._ledger, trial.number)
        self._ledger.write(self._run)
        resources, settings = self._capacity.resources(self._ledger, trial), self._ledger.settings_of(trial, self._run)
        return {"trial": trial.number, "settings": settings, "cpus": max(1, int(resources["cpu"]) // settings.procs)}

    def on_trial_complete(self, trial_id: str, result: dict | None = None, error: bool = False) -> None:
        pass


def _ask_optuna(ledger: Ledger, number: int) -> Values:
    import optuna
    from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution, IntDistribution

    def distribution(axis: Axis) -> BaseDistribution:
        if axis.kind != "loguniform":
            return CategoricalDistribution(axis.values)
        return (IntDistribution if axis.is_whole else FloatDistribution)(axis.values[0], axis.values[1], log=True)

    optuna.logging.set_verbosity(logging.ERROR)
    sampler = optuna.samplers.TPESampler(seed=(ledger.base.seed + number) % 2**32, n_startup_trials=4)
    study = optuna.create_study(direction="maximize", sampler=sampler)
    space = {name: distribution(axis) for name, axis in ledger.space.items()}
    for each in ledger.trials:
        if each.has_ended and each.values:
            study.add_trial(optuna.trial.create_trial(params=each.values, distributions=space, value=each.score or 0.0))
    for _ in range(50):  # a run repeats exactly, so a point that was tried has nothing to add
        values = {name: ledger.space[name].tidy(value) for name, value in study.ask(space).params.items()}
        if all(values != each.values for each in ledger.trials):
            break
    return values


class _Referee(FIFOScheduler):
    """Keeps the ledger, and asks ASHA under each trial's lasting number, so that its rungs survive a restart."""

    def __init__(self, ledger: Ledger, changed: Callable[[Trial], None]) -> None:
        super().__init__()
        self._ledger, self._changed = ledger, changed
        grace = round(100 * ledger.search.grace) if ledger.search.early_stop else 100
        asha: Any = ASHAScheduler("percent", "best", "max", 100, grace, _REDUCTION, stop_last_trials=False)
        self._asha = asha
        for trial in ledger.trials:
            self._asha.on_trial_add(None, SimpleNamespace(trial_id=trial.number))
            self._is_poor(trial, 0)

    def _is_poor(self, trial: Trial, known_epochs: int) -> bool:
        """Tell ASHA of the epochs after those that it knows. A trial that has run them all is never stopped."""
        verdicts = [
            self._asha.on_trial_result(
                None,
                SimpleNamespace(trial_id=trial.number),
                {"percent": 100 * epoch / trial.epochs, "best": max(trial.scores[:epoch])},
            )
            for epoch in range(known_epochs + 1, len(trial.scores) + 1)
        ]
        return self.STOP in verdicts and len(trial.scores) < trial.epochs

    def on_trial_result(self, tune_controller: Any, trial: Any, result: dict) -> str:
        ours = self._ledger.trials[trial.config["trial"]]
        if ours.has_ended:
            return self.STOP
        if "ending" in result:
            ours.state = "pending" if result["ending"] == "interrupted" else result["ending"]
            ours.message = result.get("message", "")
        else:
            known, ours.scores, ours.epochs, ours.seconds = (
                len(ours.scores),
                result["scores"],
                result["epochs"],
                result["seconds"],
            )
            ours.nodes += [result["node"]] * (result["node"] not in ours.nodes)
            ours.state = "stopped" if self._is_poor(ours, known) else "running"
        self._changed(ours)
        return self.CONTINUE if ours.state == "running" else self.STOP

    def on_trial_error(self, tune_controller: Any, trial: Any) -> None:
        ours = self._ledger.trials[trial.config["trial"]]
        if not ours.has_ended:
            ours.state, ours.message = "failed", "It crashed."
            self._changed(ours)


class _Watch(tune.Callback):
    def __init__(self, ledger: Ledger, tick: Callable[[], None], changed: Callable[[Trial], None]) -> None:
        self._ledger, self._tick, self._changed = ledger, tick, changed

    def on_step_begin(self, iteration: int, trials: Any, **info: Any) -> None:
        self._tick()

    def on_trial_start(self, iteration: int, trials: Any, trial: Any, **info: Any) -> None:
        ours = self._ledger.trials[trial.config["trial"]]
        ours.state = "running"
        self._changed(ours)

    def on_trial_error(self, iteration: int, trials: Any, trial: Any, **info: Any) -> None:
        ours, lines = self._ledger.trials[trial.config["trial"]], str(trial.get_error() or "").strip().splitlines()
        if ours.state == "failed" and lines:
            ours.message = f"It crashed: {lines[-1]}"
            self._changed(ours)


def tune_trials(
    ledger: Ledger,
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
    logging.getLogger("ray").setLevel(logging.CRITICAL)  # the ledger says what became of each trial
    scratch = run.path / ".tune"
    shutil.rmtree(scratch, ignore_errors=True)
    scratch.mkdir()
    surroundings = Surroundings(str(Path.home()), scratch / "stop", job, capacity.uses_gpus)
    clock = time.monotonic()

    def tick() -> None:
        nonlocal clock
        ledger.seconds, clock = ledger.seconds + time.monotonic() - clock, time.monotonic()
        if should_stop():
            surroundings.stop_file.touch()

    def resources(config: dict[str, Any]) -> Any:
        return capacity.resources(ledger, ledger.trials[config["trial"]])

    with warnings.catch_warnings(action="ignore"):
        tune.run(
            tune.with_resources(partial(run_trial, surroundings=surroundings), resources),
            name="trials",
            search_alg=_Searcher(ledger, run, capacity, should_stop),
            scheduler=_Referee(ledger, changed),
            callbacks=[_Watch(ledger, tick, changed)],
            num_samples=len(ledger.trials),
            max_concurrent_trials=capacity.slots(ledger) * capacity.nodes,
            reuse_actors=True,  # a new worker would import torch again
            storage_path=str(scratch),
            trial_dirname_creator=lambda trial: trial.trial_id,
            raise_on_failed_trial=False,
            verbose=0,
        )
    shutil.rmtree(scratch, ignore_errors=True)
