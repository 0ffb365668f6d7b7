"""One rank's tools for running a model over data, whether it trains or only scores."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from typing import Any

import torch

from detector.config.settings import Compute, cache_folder
from detector.runs.lifecycle import RunWriter
from detector.runtime.communicator import Communicator
from detector.runtime.context import RankContext
from detector.runtime.hardware import set_up
from detector.runtime.loader import Job, Result, loading
from detector.utils.errors import Stopped
from detector.utils.progress import Advance, progress, say


class Runtime(ExitStack):
    """What is opened on it is closed with it."""

    def __init__(self, settings: Compute, context: RankContext) -> None:
        super().__init__()
        self.context, self.streaming = context, settings.cache == "none"
        self.cache = cache_folder(settings.cache)
        self.hardware = set_up(settings, context)
        self.device: torch.device = self.hardware.device
        self.comm = Communicator(context, self.device)
        self.writer: RunWriter | None = None  # rank 0's, while it trains a run
        self.notes: list[str] = []
        self.started, self._published = time.monotonic(), 0.0
        self.push(self._leave)

    def _leave(self, kind: type[BaseException] | None, *_: object) -> None:
        if kind in (None, Stopped):  # after an error the others may never come
            self.comm.leave()

    def say(self, message: str) -> None:
        if self.comm.is_main and not self.context.quiet:
            say(message)
        self.log(message)

    def log(self, message: str) -> None:
        """Add to the run's log.txt."""
        if self.writer:
            with suppress(OSError), self.writer.run.log.open("a", errors="backslashreplace") as file:
                print(message, file=file)

    def note(self, message: str) -> None:
        """Say something that the results should carry too."""
        if message not in self.notes:
            self.notes.append(message)
            self.say(f"Note: {message}")

    def publish(self, **status: Any) -> None:
        if self.writer:
            self.writer.publish(**status)

    def publish_now_and_then(self, **status: Any) -> None:
        if time.monotonic() - self._published > 0.5:
            self._published = time.monotonic()
            self.publish(**status)

    @contextmanager
    def progress(self, title: str, total: int, done: int = 0, show: bool = True) -> Iterator[Advance]:
        with progress(title, total, done, show and self.comm.is_main and not self.context.quiet) as advance:
            yield advance

    def loading(
        self, load: Callable[[Job], Result], jobs: Sequence[Job], in_process: bool = False, augmenting: bool = False
    ) -> AbstractContextManager[Iterator[Result]]:
        """`load` of each job, in order. `in_process` is for data that a worker cannot reach, as on the GPU."""
        workers = 0 if in_process else self.hardware.workers(augmenting)
        return loading(load, jobs, workers, pin=self.device.type == "cuda")

    def stop_if_asked(self) -> None:
        """Every rank calls this at the same point, where nothing is unsaved."""
        if self.comm.any(self.context.should_stop())[0]:
            raise Stopped

    def share(self, title: str, work: Callable[[int], None], items: list[int]) -> None:
        """Do rank 0's items, each on one rank. `work` saves its own result."""
        items = self.comm.from_main(lambda: items)
        with self.progress(title, len(items)) as advance:
            for start in range(0, len(items), self.comm.size):
                if start + self.comm.rank < len(items):
                    work(items[start + self.comm.rank])
                advance(start)
                self.publish_now_and_then(phase=title, advanced=True)
                self.stop_if_asked()
