"""One rank's tools for running a model over data, whether it trains or only scores."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

import torch

from detector.data.loader import Job, Result, loading
from detector.data.store import ResidentStore, Store
from detector.errors import Stopped
from detector.progress import Advance, progress, say
from detector.settings import Compute, cache_folder
from detector.training.hardware import set_up
from detector.training.launch import Seat
from detector.training.world import World


class Session(ExitStack):
    """What is opened on it is closed with it."""

    def __init__(self, settings: Compute, seat: Seat) -> None:
        super().__init__()
        self.seat, self.streaming = seat, settings.cache == "none"
        self.cache = cache_folder(settings.cache)
        self.hardware = set_up(settings, seat)
        self.device: torch.device = self.hardware.device
        self.world = World(seat, self.device)
        self.publish: Callable[..., None] = lambda **_: None  # takes fields of the run's status
        self.log: Path | None = None  # gets a copy of what is said
        self._published = 0.0
        self.push(self._leave)

    def _leave(self, kind: type[BaseException] | None, *_: object) -> None:
        if kind in (None, Stopped):  # after an error the others may never come
            self.world.leave()

    def say(self, message: str) -> None:
        if self.world.is_main and not self.seat.quiet:
            say(message)
        if self.log:
            with suppress(OSError), self.log.open("a") as file:
                print(message, file=file)

    def publish_now_and_then(self, **status: Any) -> None:
        if time.monotonic() - self._published > 0.5:
            self._published = time.monotonic()
            self.publish(**status)

    @contextmanager
    def progress(self, title: str, total: int, done: int = 0, show: bool = True) -> Iterator[Advance]:
        with progress(title, total, done, show and self.world.is_main and not self.seat.quiet) as advance:
            yield advance

    def loading(
        self, load: Callable[[Job], Result], jobs: Sequence[Job], store: Store | None = None, augmenting: bool = False
    ) -> AbstractContextManager[Iterator[Result]]:
        """`load` of each job, in order. `store` is where it reads features."""
        # A worker cannot reach what this process holds on the GPU.
        workers = 0 if isinstance(store, ResidentStore) else self.hardware.workers(augmenting)
        return loading(load, jobs, workers, pin=self.device.type == "cuda")

    def stop_if_asked(self) -> None:
        """Every rank calls this at the same point, where nothing is unsaved."""
        if self.world.any(self.seat.should_stop())[0]:
            raise Stopped

    def share(self, title: str, work: Callable[[int], None], items: list[int]) -> None:
        """Do rank 0's items, each on one rank. `work` saves its own result."""
        items = self.world.from_main(lambda: items)
        with self.progress(title, len(items)) as advance:
            for start in range(0, len(items), self.world.size):
                for item in items[start + self.world.rank : start + self.world.size][:1]:
                    work(item)
                advance(start)
                self.publish_now_and_then(phase=title, advanced=True)
                self.stop_if_asked()
