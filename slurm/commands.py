"""Asking and telling Slurm, through its command-line clients."""

import shutil
import subprocess
from dataclasses import dataclass

from slurm.errors import SlurmError

_PATIENCE_SECONDS = 60
WAITING = {"PENDING", "CONFIGURING", "REQUEUED", "REQUEUE_HOLD", "REQUEUE_FED", "RESV_DEL_HOLD", "SPECIAL_EXIT"}
ON_NODES = {"RUNNING", "SIGNALING", "COMPLETING", "SUSPENDED", "STOPPED", "RESIZING", "STAGE_OUT"}


@dataclass(frozen=True)
class JobState:
    state: str
    restarts: int = 0
    reason: str = ""

    @property
    def is_active(self) -> bool:
        return self.state in WAITING | ON_NODES


def is_installed() -> bool:
    return bool(shutil.which("sbatch") and shutil.which("squeue"))


def call(*command: str, stdin: str = "") -> str:
    try:
        result = subprocess.run(command, input=stdin, capture_output=True, text=True, timeout=_PATIENCE_SECONDS)
    except FileNotFoundError:
        raise SlurmError(f"{command[0]} is not on this machine's PATH") from None
    except subprocess.TimeoutExpired:
        raise SlurmError(f"{command[0]} did not answer within {_PATIENCE_SECONDS} seconds") from None
    if result.returncode:
        raise SlurmError(result.stderr.strip() or f"{command[0]} exited with {result.returncode}")
    return result.stdout


def queued_state(job_id: str) -> JobState | None:
    """None once the controller has forgotten the job. Raises SlurmError if it cannot be asked."""
    try:
        line = call(
            "squeue", "--noheader", "--states=all", f"--jobs={job_id}", "--Format=State:30,RestartCnt:12,Reason:200"
        )
    except SlurmError as error:
        if "Invalid job id" in str(error):
            return None
        raise
    if not line.strip():
        return None
    state, restarts, reason = line.partition("\n")[0].split(maxsplit=2)
    return JobState(state, int(restarts), reason.strip())


def accounted_state(job_id: str) -> JobState | None:
    """How a job ended. None where the cluster keeps no accounts."""
    try:
        states = call(
            "sacct", "--noheader", "--allocations", "--duplicates", "--parsable2", f"--jobs={job_id}", "--format=State"
        )
    except SlurmError:
        return None
    lines = states.splitlines()
    return JobState(lines[-1].split()[0], len(lines) - 1) if lines else None


def attempt_is_alive(attempt: str) -> bool | None:
    """Whether "JOB.RESTARTS" is on a node now. None if Slurm cannot be asked."""
    job_id, _, restarts = attempt.partition(".")
    try:
        job = queued_state(job_id)
    except SlurmError:
        return None
    return bool(job and job.state in ON_NODES and str(job.restarts) == restarts)


def partitions() -> dict[str, str]:
    """Each partition's time limit."""
    return dict(line.split() for line in call("sinfo", "--noheader", "--all", "--format=%R %l").splitlines())


def cancel(job_id: str) -> None:
    call("scancel", job_id)


def requeue(job_id: str) -> None:
    call("scontrol", "requeue", job_id)
