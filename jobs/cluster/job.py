"""What the commands that run on Slurm share."""

import dataclasses
import os
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from detector.config.settings import Compute, cache_folder
from detector.runtime.context import RankContext
from detector.utils.errors import Stopped, TrainingError, UserError
from detector.utils.garbage import collect_garbage_rarely
from slurm import commands
from slurm.allocation import Allocation
from slurm.errors import Failed, NoSlurm, Paused
from slurm.profiles import load_profile
from slurm.request import Request

if TYPE_CHECKING:
    from slurm.submission import Submission

E = TypeVar("E", bound=Compute)

PACKAGES = ("detector", "slurm", "jobs")
_POLL_SECONDS = (0.5, 10.0)  # at first, and at most: the controller serves a whole campus


@dataclass(frozen=True, kw_only=True)
class ClusterFlags(Request):
    wait: bool = False
    """Follow the job through requeues, and exit non-zero if it fails."""
    dry_run: bool = False
    """Print the batch script and submit nothing."""

    @property
    def wants_slurm(self) -> bool:
        return bool(self.partition or self.profile or self.dry_run)

    def refuse_without_slurm(self) -> None:
        """For a command that runs here: cluster flags would be ignored in silence."""
        for name, default in vars(Request()).items():
            if getattr(self, name) != default:
                raise UserError(f"--{name} is for a Slurm job: add --partition, or leave it out.")


def prepare(folder: Path, name: str, flags: ClusterFlags, procs: int, instead: str, **options: Any) -> "Submission":
    """The job's script, checked by Slurm unless this is a dry run.

    `instead` is the command for a machine with no Slurm.
    """
    from slurm.submission import Submission

    if procs > 1 and flags.gpus and not options.get("one_task_a_node"):
        raise UserError("--procs counts ranks on this machine. A job has one for each GPU: use --gpus and --nodes.")
    request = Request(**{key: getattr(flags, key) for key in vars(Request())})
    if request.profile and os.path.isfile(request.profile):
        request = dataclasses.replace(request, profile=os.path.abspath(request.profile))
    # Compute nodes may be offline: fail at once instead of waiting for a download.
    environment = {"HF_HUB_OFFLINE": "1"}
    ask = not flags.dry_run
    try:
        submission = Submission(
            folder, name, request, load_profile(request.profile), environment, procs, ask_slurm=ask, **options
        )
    except NoSlurm as error:
        raise UserError(f"{error} To run here, use `{instead}`.") from None
    if ask:
        submission.check()
    return submission


def on_cluster(settings: E, submission: "Submission") -> E:
    """With the cache that the login node chose, so that every node and a later `prune` agree on it."""
    if settings.cache == "none":
        return settings
    return dataclasses.replace(settings, cache=str(cache_folder(settings.cache, submission.profile.scratch_folder())))


def rank_context(allocation: Allocation) -> RankContext:
    return RankContext(
        rank=allocation.rank,
        ranks=allocation.ranks,
        local_rank=allocation.local_rank,
        local_ranks=allocation.ranks // allocation.nodes,
        rendezvous=allocation,
        cpus=allocation.cpus,
        has_gpu=allocation.gpus > 0,
        local_disk=allocation.local_disk,
        job=allocation.attempt,
        job_is_alive=commands.attempt_is_alive,
        should_stop=allocation.should_stop,
    )


@contextmanager
def as_job(work_done: Callable[[], int]) -> Iterator[None]:
    """A task's whole work, with the library's endings in the cluster's terms."""
    collect_garbage_rarely()
    try:
        yield
    except Stopped:
        raise Paused(work_done()) from None
    except (UserError, TrainingError) as error:
        raise Failed(str(error)) from None


def follow(log: Path, is_active: Callable[[], bool], to_stderr: bool = True) -> None:
    """Copy a log as it grows, until its job has ended."""
    stream = sys.stderr if to_stderr else sys.stdout
    position, (pause, longest), next_poll = 0, _POLL_SECONDS, 0.0
    while True:
        ended = False
        if time.monotonic() >= next_poll:
            ended = not is_active()
            next_poll, pause = time.monotonic() + pause, min(pause * 1.05, longest)
        with suppress(FileNotFoundError), log.open("rb") as file:
            file.seek(position)
            position += stream.buffer.write(file.read())
            stream.flush()
        if ended:
            return
        time.sleep(0.25)
