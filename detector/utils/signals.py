"""Signals that ask a run to save and stop."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR2)


@contextmanager
def stop_on_signals() -> Iterator[Callable[[], bool]]:
    """Yield "was a stop asked for?". Handlers only set that flag; a second Ctrl-C ends the process at once."""
    received: list[int] = []

    def note(number: int, _: object) -> None:
        if number == signal.SIGINT and number in received:
            raise KeyboardInterrupt
        received.append(number)

    on_main_thread = threading.current_thread() is threading.main_thread()
    before = {number: signal.signal(number, note) for number in STOP_SIGNALS if on_main_thread}
    signal.pthread_sigmask(signal.SIG_UNBLOCK, before)  # this process may have begun shielded
    try:
        yield lambda: bool(received)
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


@contextmanager
def shielded_children() -> Iterator[None]:
    """Processes started in this block do not see the stop signals, until they ask for them.

    Slurm and Ctrl-C signal every process, and a rank needs its helpers until it has saved.
    """
    before = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)
