"""The folder of a job's script, logs and code, and what it tells of the job when Slurm no longer does."""

import itertools
import os
import re
import uuid
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import msgspec

from slurm import commands
from slurm.commands import JobState
from slurm.errors import SlurmError
from slurm.request import Request

_TAIL_BYTES = 4096


@dataclass(frozen=True)
class JobRecord:
    job_id: str
    request: Request


def publish(path: Path, content: bytes, replace: bool = True) -> None:
    """Make a file appear whole. Without `replace`, the first writer wins."""
    draft = path.with_name(f".{uuid.uuid4().hex}")
    try:
        with draft.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        with suppress(FileExistsError):
            (os.replace if replace else os.link)(draft, path)
    finally:
        draft.unlink(missing_ok=True)


@dataclass(frozen=True)
class JobFolder:
    path: Path

    def unused_code_folder(self) -> Path:
        """Each job gets its own copy of the code, so that nothing is ever deleted here."""
        names = (f"code-{number}" if number > 1 else "code" for number in itertools.count(1))
        return next(path for path in map(self.path.joinpath, names) if not os.path.lexists(path))

    def log(self, job_id: str, rank: int = 0) -> Path:
        return self.path / f"{job_id}_{rank}_log.out"

    def note(self, attempt: str, kind: str) -> Path:
        """A small file about one attempt, "JOB.RESTARTS"."""
        return self.path / f".{attempt}.{kind}"

    def write_record(self, record: JobRecord) -> None:
        publish(self.path / "job.json", msgspec.json.encode(record))

    def record(self) -> JobRecord | None:
        """The latest job submitted from this folder."""
        path = self.path / "job.json"
        try:
            return msgspec.json.decode(path.read_bytes(), type=JobRecord)
        except (FileNotFoundError, NotADirectoryError):
            return None
        except msgspec.DecodeError:
            raise SlurmError(f"{path} is not the record of a job, and would be overwritten. Move it away.") from None

    def restarts(self, job_id: str) -> int:
        return max((int(path.name.split(".")[2]) for path in self.path.glob(f".{job_id}.*.started")), default=0)

    def state(self, job_id: str) -> JobState:
        """From the queue, else from the accounts, else from the log.

        UNKNOWN only while the controller does not answer.
        """
        try:
            if commands.is_installed() and (queued := commands.queued_state(job_id)):
                return queued
        except SlurmError as error:
            return JobState("UNKNOWN", self.restarts(job_id), str(error))
        accounted = commands.accounted_state(job_id)
        state = accounted.state if accounted and not accounted.is_active else self._state_in_log(job_id)
        return JobState(state, max(self.restarts(job_id), accounted.restarts if accounted else 0))

    def _state_in_log(self, job_id: str) -> str:
        attempt = f"{job_id}.{self.restarts(job_id)}"
        if self.note(attempt, "done").exists():
            return "COMPLETED"
        if self.note(attempt, "failure").exists():
            return "FAILED"
        endings = re.findall(r"CANCELLED AT \S+(?: DUE TO ([A-Z ]+?))?[ ,]*\*\*\*", self._tail(job_id))
        if not self.log(job_id).exists() or endings[-1:] == [""]:
            return "CANCELLED"
        return {"TIME LIMIT": "TIMEOUT", "PREEMPTION": "PREEMPTED"}.get(endings[-1], "FAILED") if endings else "FAILED"

    def failure(self, job_id: str) -> str:
        """What the first rank to fail said; or, if none could, how the log ends."""
        with suppress(FileNotFoundError):
            return self.note(f"{job_id}.{self.restarts(job_id)}", "failure").read_text()
        return "\n".join(self._tail(job_id).splitlines()[-8:])

    def _tail(self, job_id: str) -> str:
        with suppress(FileNotFoundError), self.log(job_id).open("rb") as file:
            file.seek(max(0, os.fstat(file.fileno()).st_size - _TAIL_BYTES))
            return file.read().decode(errors="replace")
        return ""
