"""Training on this machine. Bad input is refused before torch is even imported."""

from contextlib import suppress
from functools import partial
from typing import Any

from detector.errors import TrainingError, UserError
from detector.lease import current_holder
from detector.plan import Plan
from detector.run import RunFolder
from detector.training.launch import Seat, launch


def start(plan: Plan, **seat: Any) -> dict[str, Any]:
    """Train, or go on training, with `procs` ranks. `seat` holds fields of each rank's Seat."""
    assert plan.settings.out
    run = RunFolder(plan.settings.out)
    run.check_usable(plan.settings, plan.annotations_digest)
    if run.status().state == "finished":
        return run.read_metrics()
    try:
        return launch(partial(_rank, plan), plan.settings.procs, **seat)
    except (UserError, TrainingError, OSError) as error:
        # Where another rank failed, rank 0 was ended before it could say so.
        with suppress(OSError):
            if run.status().state == "running" and not current_holder(run.leases):
                run.set_status(state="failed", message=str(error))
        raise


def _rank(plan: Plan, seat: Seat) -> dict[str, Any]:
    from detector.training.train import train_rank

    return train_rank(plan.settings, seat, plan)
