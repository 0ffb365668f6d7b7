"""One trial, as a Ray worker runs it: an ordinary run that reports each epoch, and pauses at its rung."""

import gc
import os
import socket
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ray import tune

from detector.config.settings import Settings, number
from detector.training.plan import make_plan
from detector.training.start import start
from detector.utils.errors import Stopped, TrainingError, UserError
from detector.utils.garbage import collect_garbage_rarely
from jobs.tuning.halving import rung_epoch
from slurm.commands import attempt_is_alive


@dataclass(frozen=True)
class TrialContext:
    home: str  # Ray's own processes are given another
    stop_file: Path  # appears when every trial should save and stop
    job: str | None
    has_gpu: bool


class _StopFile:
    def __init__(self, path: Path) -> None:
        self.path, self._seen, self._looked_at = path, False, 0.0

    def __call__(self) -> bool:
        if not self._seen and time.monotonic() - self._looked_at > 0.5:
            self._seen, self._looked_at = self.path.name in os.listdir(self.path.parent), time.monotonic()
        return self._seen


def run_trial(config: dict[str, Any], context: TrialContext) -> None:
    collect_garbage_rarely()
    os.environ["HOME"] = context.home
    settings: Settings = config["settings"]
    is_told_to_stop, is_at_rung = _StopFile(context.stop_file), False
    state, message = "finished", ""

    def on_epoch(epochs: list[dict[str, Any]]) -> None:
        nonlocal is_at_rung
        total = number(plan.settings.epochs)
        is_at_rung = rung_epoch(config["pause_at"], total) <= len(epochs) < total
        # The whole curve each time, so that an epoch that ended just before a kill is not lost.
        curve = {"scores": [each["score"] for each in epochs], "epochs": total, "margin": plan.settings.select_margin}
        tune.report(curve | {"seconds": epochs[-1]["seconds"], "node": socket.gethostname()})

    try:
        if is_told_to_stop():
            raise Stopped
        plan = make_plan(settings)
        place = {"job": context.job, "has_gpu": context.has_gpu, "cpus": config["cpus"], "quiet": True}
        start(
            plan,
            should_stop=lambda: is_at_rung or is_told_to_stop(),
            on_epoch=on_epoch,
            job_is_alive=attempt_is_alive,
            shares_gpu=True,
            **place,
        )
    except Stopped:
        state = "paused" if is_at_rung else "pending"
    except (UserError, TrainingError, OSError) as error:
        state, message = "failed", str(error)
    gc.collect()  # this worker is used again, and the model is held by reference cycles
    tune.report({"state": state, "message": message})
