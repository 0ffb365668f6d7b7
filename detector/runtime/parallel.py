"""Several batches at once on one CPU, a thread each. That is faster than sharing each small operation out."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from typing import TypeVar

import torch

_MAX_THREADS = 16  # each holds a batch in memory

Item = TypeVar("Item")
Result = TypeVar("Result")


@contextmanager
def parallel_map(
    work: Callable[[Item], Result], items: Iterable[Item], device: torch.device
) -> Iterator[Iterator[Result]]:
    """`work` of each item, in order and without gradients. On a CPU the results do not depend on the thread count."""
    threads, work = torch.get_num_threads(), torch.no_grad()(work)
    if device.type != "cpu" or threads == 1:
        yield map(work, items)
        return

    def results() -> Iterator[Result]:
        pending: deque[Future[Result]] = deque()
        for item in items:
            pending.append(pool.submit(work, item))
            if len(pending) > 2 * workers:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()

    torch.set_num_threads(1)
    workers = min(threads, _MAX_THREADS)
    pool = ThreadPoolExecutor(workers, initializer=torch.set_num_threads, initargs=(1,))
    try:
        yield results()
    finally:
        pool.shutdown(cancel_futures=True)
        torch.set_num_threads(threads)
