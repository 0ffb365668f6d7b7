"""Which trial runs next: asynchronous successive halving (ASHA), in the form that promotes.

A trial pauses at each rung, and goes on only if it is among the best there. Ray's ASHAScheduler decides on arrival
instead, so it lets the first few trials run to their ends however poor they are. Pausing is cheap: resumes are exact.
"""

import math

from jobs.tuning.space import Search
from jobs.tuning.state import SweepState, Trial


def rung_share(search: Search, rung: int) -> float:
    """The share of its epochs after which a trial pauses: the grace period, then twice as long each time."""
    return min(1.0, search.grace * 2**rung) if search.early_stop else 1.0


def rung_epoch(share: float, epochs: int) -> int:
    return math.ceil(round(share * epochs, 6))


def next_trial(sweep: SweepState) -> Trial | None:
    """None if no trial should start until a running one has come back."""
    waiting = sorted((trial for trial in sweep.trials if trial.state == "pending"), key=lambda trial: not trial.scores)
    # Promoting last wastes least. With a time budget or Optuna, though, late results are wanted early.
    is_eager = bool(sweep.search.budget_minutes) or sweep.search.search == "optuna"
    if waiting and (waiting[0].scores or not is_eager):
        return waiting[0]
    is_last_call = not waiting and not any(trial.state == "running" for trial in sweep.trials)
    while trial := _promotable(sweep, is_last_call):
        trial.rung += 1
        epoch = rung_epoch(rung_share(sweep.search, trial.rung), trial.epochs)
        if epoch > len(trial.scores) or epoch == trial.epochs:  # in a short run, two rungs can fall on one epoch
            return trial
    return waiting[0] if waiting else None


def _promotable(sweep: SweepState, is_last_call: bool) -> Trial | None:
    for rung in sorted({trial.rung for trial in sweep.trials if trial.state == "paused"}):
        share = rung_share(sweep.search, rung)
        arrived = [
            each
            for each in sweep.trials
            if each.score is not None
            and (each.state == "finished" or each.rung > rung or (each.rung, each.state) == (rung, "paused"))
        ]
        arrived.sort(key=lambda each: -each.score_after(rung_epoch(share, each.epochs)))
        places = max(len(arrived) // (2 if rung else 3), is_last_call)
        for trial in arrived[:places]:
            if (trial.rung, trial.state) == (rung, "paused"):
                return trial
    return None
