"""Training on this machine. Bad input is refused before torch is even imported."""

from contextlib import suppress
from functools import partial
from typing import Any

from detector.runs.folder import RunFolder
from detector.runtime.launch import RankContext, launch
from detector.training.plan import Plan
from detector.utils.errors import TrainingError, UserError
from detector.utils.lease import current_holder


def start(plan: Plan, **context: Any) -> dict[str, Any]:
    """Train, or go on training, with `procs` ranks. `seat` holds fields of each rank's Seat."""
    assert plan.settings.out
    run = RunFolder(plan.settings.out)
    run.check_usable(plan.settings, plan.annotations_digest)
    if run.status().state == "finished":
        return run.read_metrics()
    try:
        return launch(partial(_rank, plan), plan.settings.procs, **context)
    except (UserError, TrainingError, OSError) as error:
        # Where another rank failed, rank 0 was ended before it could say so.
        with suppress(OSError):
            if run.status().state == "running" and not current_holder(run.leases):
                run.set_status(state="failed", message=str(error))
        raise


def _rank(plan: Plan, context: RankContext) -> dict[str, Any]:
    from detector.training.train import train_rank

    return train_rank(plan.settings, context, plan)
