"""What every task of a job runs: the user's function, then the decision to end, fail or requeue."""

import os
import signal
import socket
import sys
import traceback
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import NoReturn

from slurm import commands
from slurm.allocation import Allocation
from slurm.errors import Failed, Paused, SlurmError
from slurm.jobfolder import JobFolder, publish
from slurm.profiles import Profile

_SIGNALS = (signal.SIGUSR2, signal.SIGTERM)
MOST_IDLE_ATTEMPTS = 4


@dataclass(frozen=True)
class Task:
    work: Callable[[Allocation], None]
    folder: JobFolder
    profile: Profile
    gpus: int

    def __call__(self) -> NoReturn:
        received: list[int] = []
        for number in _SIGNALS:  # in place of submitit's, which requeue in the middle of a step and ignore TERM
            signal.signal(number, lambda number, _: received.append(number))
        signal.pthread_sigmask(signal.SIG_UNBLOCK, _SIGNALS)
        allocation = Allocation.current(self.folder, self.profile, self.gpus, lambda: bool(received))
        if interface := self.profile.interface:
            os.environ.update(GLOO_SOCKET_IFNAME=interface, NCCL_SOCKET_IFNAME=interface)
        code = 0
        try:
            self._run(allocation)
        except BaseException as error:
            code = 1
            cause = (
                str(error)
                if isinstance(error, Failed)
                else f"Rank {allocation.rank} on {socket.gethostname()}:\n{traceback.format_exc()}"
            )
            with suppress(OSError):
                publish(self.folder.note(allocation.attempt, "failure"), cause.encode(), replace=False)
                print(cause, file=sys.stderr)
        finally:
            with suppress(OSError):
                sys.stdout.flush()
            # No interpreter shutdown: a communication library's threads can abort it after the work is done.
            os._exit(code)

    def _run(self, allocation: Allocation) -> None:
        is_main = allocation.rank == 0
        if is_main:
            publish(self.folder.note(allocation.attempt, "started"), b"")
        try:
            self.work(allocation)
        except Paused as paused:
            if is_main:
                self._requeue(allocation, paused.work_done)
        else:
            if is_main:
                publish(self.folder.note(allocation.attempt, "done"), b"")

    def _requeue(self, allocation: Allocation, work_done: int) -> None:
        try:
            job = commands.queued_state(allocation.job_id)
            # Any other state means that Slurm has decided already. Requeueing then would revive a cancelled job.
            if not job or job.state not in ("RUNNING", "SIGNALING"):
                print("Saved and stopped.", file=sys.stderr)
                return
            publish(self.folder.note(allocation.attempt, "paused"), str(work_done).encode())
            pauses = [int(path.read_text()) for path in self.folder.path.glob(f".{allocation.job_id}.*.paused")]
            if pauses.count(work_done) > MOST_IDLE_ATTEMPTS:
                raise Failed(
                    f"Not requeued: {MOST_IDLE_ATTEMPTS} attempts in a row made no progress. "
                    "Resume with a longer --time."
                )
            print("Saved. Requeueing.", file=sys.stderr)
            commands.requeue(allocation.job_id)
        except SlurmError as error:
            raise Failed(f"Saved, but Slurm did not requeue the job ({error}). Resume it by hand.") from None
