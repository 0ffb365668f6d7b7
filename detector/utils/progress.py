"""Messages and progress on standard error: a bar in a terminal, plain lines in a log file."""

import os
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta

from detector.utils.files import as_text

_LINE_SECONDS = 30

Advance = Callable[[int], None]


def say(message: str) -> None:
    try:
        print(as_text(message), file=sys.stderr, flush=True)
    except BrokenPipeError:  # as in `detector train 2>&1 | head`: the work goes on unheard
        streams = [stream for stream in (1, 2) if os.path.sameopenfile(stream, 2)]
        with open(os.devnull, "w") as nowhere:
            for stream in streams:
                os.dup2(nowhere.fileno(), stream)


def duration(seconds: float) -> str:
    return str(timedelta(seconds=round(seconds)))


def byte_size(count: float) -> str:
    return f"{count / 1e9:.1f} GB" if count >= 1e9 else f"{count / 1e6:.1f} MB"


@contextmanager
def progress(title: str, total: int, done: int = 0, show: bool = True) -> Iterator[Advance]:
    """Yield a function to call with the amount done so far."""
    if not show:
        yield lambda _: None
    elif sys.stderr.isatty():
        from rich.console import Console
        from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

        columns = (
            TextColumn(title, markup=False),
            BarColumn(),
            MofNCompleteColumn(),
            TimeRemainingColumn(),
            TextColumn("left"),
        )
        with Progress(
            *columns, console=Console(stderr=True), transient=True, redirect_stdout=False, speed_estimate_period=300
        ) as bar:
            task = bar.add_task(title, total=total, completed=done)
            yield lambda now: bar.update(task, completed=now)
    else:
        started = last_line = time.monotonic()

        def advance(now: int) -> None:
            nonlocal last_line
            if time.monotonic() - last_line >= _LINE_SECONDS and now > done:
                last_line = time.monotonic()
                say(f"{title}: {now}/{total}, {duration((last_line - started) * (total - now) / (now - done))} left")

        yield advance
