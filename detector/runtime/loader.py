"""Loading ahead in worker processes that outlive the signals meant for their rank."""

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from typing import Any, Generic, TypeVar

import torch
from torch.utils.data import DataLoader, Dataset

from detector.utils.signals import shielded_children

Job = TypeVar("Job")
Result = TypeVar("Result")


class _Jobs(Dataset, Generic[Job, Result]):
    def __init__(self, load: Callable[[Job], Result], jobs: Sequence[Job]) -> None:
        self.load, self.jobs = load, jobs

    def __len__(self) -> int:
        return len(self.jobs)

    def __getitem__(self, index: int) -> Result:
        return self.load(self.jobs[index])


def _unchanged(item: Any) -> Any:
    return item


@contextmanager
def loading(
    load: Callable[[Job], Result], jobs: Sequence[Job], workers: int, pin: bool = False
) -> Iterator[Iterator[Result]]:
    """`load` of each job, in order."""
    if not workers or len(jobs) < 2:
        yield map(load, jobs)
        return
    loader = DataLoader(
        _Jobs(load, jobs),
        batch_size=None,
        collate_fn=_unchanged,
        num_workers=min(workers, len(jobs)),
        pin_memory=pin,
        generator=torch.Generator(),
        multiprocessing_context="fork" if sys.platform == "linux" else None,  # no longer Python's default
    )
    with shielded_children():
        results = (result for result in loader)  # this starts the workers
    with closing(results):  # and this drops the loader's iterator, which ends them
        yield results
