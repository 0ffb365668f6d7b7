"""How a run is doing, from its own files and from Slurm. Imports nothing heavy: `status` must be quick."""

from dataclasses import dataclass

from detector.runs.folder import RunFolder, State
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
        advice = "Out of memory. Resume with more --mem or fewer --workers.\n" if job.state == "OUT_OF_MEMORY" else ""
        state, message = "failed", advice + (folder.failure(job_id) or f"Slurm says {job.state}")
    return RunState(state, job_id, status.step, status.total_steps, job.restarts if job else 0, message)
