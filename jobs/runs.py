"""How a run is doing, from its own files and from Slurm. Imports nothing heavy: `status` must be quick."""

import hashlib
import os
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from detector.runs.folder import RunFolder, State
from detector.utils.errors import UserError
from detector.utils.files import write_file
from detector.utils.lease import current_holder
from slurm import commands
from slurm.jobfolder import JobFolder

_ENDINGS: dict[str, State] = {
    "CANCELLED": "cancelled",
    "COMPLETED": "interrupted",  # yet the run is not finished
    "TIMEOUT": "interrupted",
    "PREEMPTED": "interrupted",
}


@dataclass(frozen=True)
class RunState:
    state: State
    job_id: str | None
    step: int
    total_steps: int
    restarts: int
    message: str  # what it is doing, why it waits, or why it failed

    @property
    def is_active(self) -> bool:
        return self.state in ("pending", "running")


def run_state(run: RunFolder) -> RunState:
    folder, status = JobFolder(run.slurm), run.status()
    record = folder.record()
    job_id = record.job_id if record else None
    if record and status.state != "pending" and (status.job or "").partition(".")[0] != job_id:
        job_id = None  # it has been run by hand since
    if job_id and status.state == "finished":
        return RunState("finished", job_id, status.step, status.total_steps, folder.restarts(job_id), "")
    # Asked before the status is read again, so that a run that ends in between is not taken for a dead one.
    job = folder.state(job_id) if job_id else None
    holder = current_holder(run.leases, commands.attempt_is_alive)
    status = run.status()
    state, message = status.state, status.message or status.phase
    if state == "finished":
        message = ""
    elif job is None or job_id is None:
        if state in ("pending", "running") and not holder:
            state, message = "interrupted", "its process is gone"
    elif job.state == "UNKNOWN":
        state, message = "running" if holder else "pending", f"Slurm does not answer: {job.reason}"
    elif job.state in commands.WAITING:
        state, message = "pending", f"waiting in the queue ({job.reason})"
    elif job.state in commands.ON_NODES:
        state, message = "running", status.phase
    elif job.state in _ENDINGS:
        state, message = _ENDINGS[job.state], f"Slurm says {job.state}"
    else:
        advice = "Out of memory. Resume with more --mem or fewer --workers.\n" * (job.state == "OUT_OF_MEMORY")
        state, message = "failed", advice + (folder.failure(job_id) or f"Slurm says {job.state}")
    return RunState(state, job_id, status.step, status.total_steps, job.restarts if job else 0, message)


def refuse_if_queued(run: RunFolder) -> None:
    """A job that waits in the queue holds no lease yet, but the run is its own."""
    if run.config.exists() and (state := run_state(run)).job_id and state.is_active:
        raise UserError(
            f"{run.path} belongs to job {state.job_id}, which is {state.state}. Wait, or `detector cancel` it."
        )


def _register() -> Path:
    return Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local/state") / "detector" / "runs"


def remember(run: RunFolder) -> None:
    with suppress(OSError):  # a full or read-only home folder must not stop a run
        write_file(_register() / hashlib.sha256(bytes(run.path)).hexdigest()[:32], bytes(run.path))


def recent_runs(most: int = 20) -> list[RunFolder]:
    """Those under runs/ and those started anywhere by this user, newest first."""
    paths = {Path(os.fsdecode(entry.read_bytes())) for entry in _register().glob("[!.]*")} | set(
        Path("runs").absolute().glob("*")
    )
    runs = [run for run in map(RunFolder, paths) if os.path.isfile(run.config)]
    return sorted(runs, key=lambda run: -run.config.stat().st_mtime)[:most]
