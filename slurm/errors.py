"""The ways in which cluster work ends early."""


class SlurmError(Exception):
    """A request that cannot be submitted. The message names the cause and the fix."""


class NoSlurm(SlurmError):
    """There is no cluster to submit to."""


class Paused(Exception):
    """Raised by a job's function on every rank, once it has saved after a stop was asked for."""

    def __init__(self, work_done: int) -> None:
        super().__init__(work_done)
        self.work_done = work_done  # any number that grows as the job gets on


class Failed(Exception):
    """Raised by a job's function when the message says it all, and a traceback would not help."""
