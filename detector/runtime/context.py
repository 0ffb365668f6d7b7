"""What a launcher tells a rank."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol

from detector.utils.lease import JobIsAlive


def _never() -> bool:
    return False


class Rendezvous(Protocol):
    """How rank 0 tells the others the port that it found free."""

    def announce(self, port: int) -> None: ...

    def find(self) -> tuple[str, int]: ...


@dataclass(frozen=True)
class RankContext:
    """One rank's place in a run, and the plain callables through which a laptop, Slurm or Ray steers it."""

    rank: int = 0
    ranks: int = 1
    local_rank: int = 0
    local_ranks: int = 1
    rendezvous: str | Rendezvous = "env://"
    cpus: int | None = None  # granted by a scheduler
    has_gpu: bool = False  # likewise: then not using it is an error
    shares_gpu: bool = False  # with other runs, so its free memory may not stay free
    local_disk: Path | None = None  # where to copy stored features for the length of a job
    job: str | None = None
    job_is_alive: JobIsAlive | None = None
    should_stop: Callable[[], bool] = field(default=_never)
    on_epoch: Callable[[list[dict[str, Any]]], None] | None = None  # gets every epoch so far
    quiet: bool = False  # says nothing, and writes no report
