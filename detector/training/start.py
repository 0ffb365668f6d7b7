"""Beginning a run. Bad input is refused before torch is even imported."""

from contextlib import suppress
from functools import partial
from typing import Any

from detector.runs.lifecycle import RunSpec, has_work
from detector.runs.register import remember
from detector.runtime.context import RankContext
from detector.runtime.launch import launch
from detector.training.plan import Plan
from detector.utils.errors import TrainingError, UserError
from detector.utils.lease import current_holder
from detector.utils.progress import say


def announce(plan: Plan, spec: RunSpec, job: str | None = None) -> bool:
    """Say what will be trained, and list the run for `detector status`. False if it is finished already."""
    if not has_work(spec, job):
        return False
    remember(spec.run)
    say(plan.description())
    return True


def start(plan: Plan, **context: Any) -> dict[str, Any]:
    """Train, or go on training, with `procs` ranks on this machine. `context` holds fields of each RankContext."""
    run = plan.spec.run
    if not has_work(plan.spec, context.get("job")):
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
