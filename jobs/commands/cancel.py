"""`detector cancel`."""

import os
import signal
import socket
import time
from collections.abc import Sequence
from dataclasses import dataclass

import tyro

from detector.runs.folder import RunFolder
from detector.utils.errors import UserError
from detector.utils.lease import current_holder
from jobs.flags import parse
from jobs.output import shown
from jobs.runs import run_state
from slurm import commands

_PATIENCE_SECONDS = 60


@dataclass(frozen=True)
class CancelFlags:
    """Save a run and stop it. It stays stopped until you resume it."""

    run: tyro.conf.Positional[str]
    """The run folder."""


def main(arguments: Sequence[str]) -> int:
    run = RunFolder.existing(parse(CancelFlags, "cancel", arguments).run)
    state, holder = run_state(run), current_holder(run.leases)
    if not state.is_active:
        print(f"Nothing to cancel: the run is {state.state}.")
        return 0
    if state.job_id:
        commands.cancel(state.job_id)
    elif holder and holder.host != socket.gethostname():
        raise UserError(f"{run.path} is being written by {holder}. Cancel it on {holder.host}.")
    elif holder:
        os.kill(holder.pid, signal.SIGTERM)
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while (state := run_state(run)).is_active and time.monotonic() < deadline:
        time.sleep(0.5)
    if state.is_active:
        print("Asked it to stop; it is still saving.")
    elif state.state == "finished":
        print("It finished first.")
    else:
        run.set_status(state="cancelled", job=state.job_id, phase="")
        print(f"Cancelled at step {state.step}. Continue with: detector resume {shown(run.path)}")
    return 0
