"""What a running task knows of its job."""

import os
import socket
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import psutil

from slurm.errors import Failed
from slurm.jobfolder import JobFolder, publish
from slurm.profiles import Profile

_MEETING_SECONDS = 600


def current_attempt() -> str | None:
    """ "JOB.RESTARTS" inside a Slurm job."""
    job_id = os.environ.get("SLURM_JOB_ID")
    return job_id and f"{job_id}.{os.environ.get('SLURM_RESTART_COUNT', 0)}"


@dataclass(frozen=True)
class Allocation:
    attempt: str
    rank: int
    ranks: int
    local_rank: int
    nodes: int
    cpus: int  # of this task
    gpus: int  # of this node
    memory: int | None  # bytes, of this node
    folder: JobFolder
    profile: Profile
    should_stop: Callable[[], bool]

    @classmethod
    def current(cls, folder: JobFolder, profile: Profile, gpus: int, should_stop: Callable[[], bool]) -> "Allocation":
        names = ("PROCID", "NTASKS", "LOCALID", "JOB_NUM_NODES", "CPUS_PER_TASK")
        rank, ranks, local_rank, nodes, cpus = (int(os.environ[f"SLURM_{name}"]) for name in names)
        megabytes = (
            int(os.environ.get("SLURM_MEM_PER_NODE", 0))
            or int(os.environ.get("SLURM_MEM_PER_CPU", 0)) * cpus * ranks // nodes
        )
        return cls(
            str(current_attempt()),
            rank,
            ranks,
            local_rank,
            nodes,
            cpus,
            gpus,
            megabytes << 20 or None,
            folder,
            profile,
            should_stop,
        )

    @property
    def job_id(self) -> str:
        return self.attempt.partition(".")[0]

    @property
    def local_disk(self) -> Path | None:
        return Path(os.path.expandvars(self.profile.local_disk)).expanduser() if self.profile.local_disk else None

    def address(self) -> str:
        """Where the job's other tasks reach this node."""
        if self.nodes == 1:
            return "127.0.0.1"
        if not self.profile.interface:
            return socket.gethostbyname(socket.gethostname())
        interfaces = psutil.net_if_addrs()
        for entry in interfaces.get(self.profile.interface, []):
            if entry.family == socket.AF_INET:
                return entry.address
        raise Failed(
            f"{socket.gethostname()} has no interface {self.profile.interface!r}, which the profile names. "
            f"It has: {', '.join(interfaces)}."
        )

    def announce(self, port: int) -> None:
        """Rank 0 tells the others where it listens. It chose a free port, so jobs on one node never collide."""
        publish(self.folder.note(self.attempt, "address"), f"{self.address()} {port}".encode())

    def has_note(self, kind: str) -> bool:
        # By listing: NFS would remember for a minute that the file was absent.
        return self.folder.note(self.attempt, kind).name in os.listdir(self.folder.path)

    def find(self) -> tuple[str, int]:
        deadline = time.monotonic() + _MEETING_SECONDS
        while not self.has_note("address"):
            if time.monotonic() > deadline:
                raise Failed(f"Rank 0 did not start within {_MEETING_SECONDS} seconds.")
            time.sleep(0.05)
        address, port = self.folder.note(self.attempt, "address").read_text().split()
        return address, int(port)
