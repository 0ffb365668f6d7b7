"""One writer for a folder, on file systems where `flock` is off or local to a node."""

import os
import socket
import threading
import time
import uuid
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import msgspec
import psutil

from detector.utils.errors import TrainingError, UserError

HEARTBEAT_SECONDS = 10
EXPIRY_SECONDS = 120
_HANDOVER_SECONDS = 10


@dataclass(frozen=True)
class Holder:
    host: str
    pid: int
    started: float  # tells the process from a later one with its pid
    job: str | None  # the scheduler's name for this attempt

    def __str__(self) -> str:
        return f"job {self.job.partition('.')[0]}" if self.job else f"process {self.pid} on {self.host}"


# Whether a job still runs; None where nobody can tell.
JobIsAlive = Callable[[str], bool | None]


def this_process(job: str | None) -> Holder:
    return Holder(socket.gethostname(), os.getpid(), psutil.Process().create_time(), job)


def is_alive(path: Path, job_is_alive: JobIsAlive | None = None) -> Holder | None:
    """The holder named in a lease file, unless it is known to be dead or has long been silent."""
    try:
        holder = msgspec.json.decode(path.read_bytes(), type=Holder)
        silence = time.time() - path.stat().st_mtime
    except (FileNotFoundError, msgspec.DecodeError):
        return None
    if holder.host == socket.gethostname():
        try:
            process = psutil.Process(holder.pid)
            return holder if abs(process.create_time() - holder.started) < 2 and process.status() != "zombie" else None
        except psutil.NoSuchProcess:
            return None
    if silence > EXPIRY_SECONDS or (holder.job and job_is_alive and job_is_alive(holder.job) is False):
        return None
    return holder


def _newest(folder: Path) -> int:
    return max((int(path.name) for path in folder.glob("[0-9]*")), default=0)


def current_holder(folder: Path, job_is_alive: JobIsAlive | None = None) -> Holder | None:
    return is_alive(folder / str(_newest(folder)), job_is_alive)


class Heartbeat:
    """Keeps a file's date fresh for as long as this process uses something."""

    def __init__(self, path: Path) -> None:
        self.path, self._ended = path, threading.Event()
        threading.Thread(target=self._beat, daemon=True).start()

    def _beat(self) -> None:
        while not self._ended.wait(HEARTBEAT_SECONDS):
            with suppress(OSError):
                os.utime(self.path)

    def end(self) -> None:
        self._ended.set()


class Lease:
    """Leases are numbered files and the highest counts.

    Of two that would replace a dead one, only one can create the next.
    """

    def __init__(self, folder: Path, job: str | None = None, job_is_alive: JobIsAlive | None = None) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        draft = folder / f".{uuid.uuid4().hex}"
        # A job can start before the command that submitted it has let go.
        deadline = time.monotonic() + (_HANDOVER_SECONDS if job else 0)
        try:
            draft.write_bytes(msgspec.json.encode(this_process(job)))
            while True:
                number = _newest(folder)
                if holder := is_alive(folder / str(number), job_is_alive):
                    if time.monotonic() < deadline:
                        time.sleep(0.2)
                        continue
                    raise UserError(
                        f"{folder.parent} is being written by {holder}. Wait, cancel it, or choose another --out."
                    )
                self.path = folder / str(number + 1)
                with suppress(FileExistsError):
                    os.link(draft, self.path)  # exclusive even on NFS, and never seen empty
                    break
        finally:
            draft.unlink(missing_ok=True)
        self._heartbeat = Heartbeat(self.path)

    def confirm(self) -> None:
        """Call before writing: a process that hung for minutes may have been replaced."""
        if str(_newest(self.path.parent)) != self.path.name:
            raise TrainingError(
                f"Another process took over {self.path.parent.parent} while this one was not responding."
            )

    def close(self) -> None:
        self._heartbeat.end()
        with suppress(FileNotFoundError):
            os.truncate(self.path, 0)  # the file stays, so that its number is never given out again
