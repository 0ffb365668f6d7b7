"""Keeping Python's search for reference cycles from slowing the work."""

import atexit
import gc
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache


@contextmanager
def no_garbage_collection() -> Iterator[None]:
    """For code that makes an object or two for each box: searching those takes longer than the work itself."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@cache  # once: a sweep's worker comes here for each trial
def collect_garbage_rarely() -> None:
    """For a process of our own. Importing torch makes half a million lasting objects, searched over and over."""
    gc.set_threshold(100_000)
    atexit.register(gc.freeze)  # or they are searched again as it ends
