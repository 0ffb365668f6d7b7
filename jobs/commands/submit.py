"""`detector submit`."""

from collections.abc import Sequence
from dataclasses import dataclass

from detector.config.settings import Settings, part
from jobs.cluster.job import ClusterFlags
from jobs.cluster.submit import submit
from jobs.flags import TrainFlags, parse


@dataclass(frozen=True, kw_only=True)
class SubmitFlags(ClusterFlags, TrainFlags):
    """Train a model as a Slurm job that requeues itself until it is done."""


def main(arguments: Sequence[str]) -> int:
    flags = parse(SubmitFlags, "submit", arguments)
    return submit(part(Settings, flags), flags)
