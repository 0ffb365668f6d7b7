"""What the feature cache holds, who is using it, and removing the rest. Imports nothing heavy."""

import json
import shutil
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec

from detector.utils.files import write_file
from detector.utils.lease import Heartbeat, JobIsAlive, is_alive, this_process


@dataclass(frozen=True)
class Entry:
    """The stored features of one backbone, cut and preprocessing."""

    folder: Path
    about: dict[str, Any]
    size: int
    last_used: float
    users: list[str]


@contextmanager
def claim(store: Path, job: str | None) -> Iterator[None]:
    """Mark a store as in use by this process."""
    path = store / "users" / uuid.uuid4().hex
    write_file(path, msgspec.json.encode(this_process(job)))
    heartbeat = Heartbeat(path)
    try:
        yield
    finally:
        heartbeat.end()
        path.unlink(missing_ok=True)


def entries(cache: Path, job_is_alive: JobIsAlive | None = None) -> list[Entry]:
    """Most recently used first."""
    found = []
    for about in cache.glob("features/*/about.json"):
        with suppress(FileNotFoundError):  # pruned or renamed while we looked
            folder = about.parent
            users = [str(holder) for path in folder.glob("users/[!.]*") if (holder := is_alive(path, job_is_alive))]
            size = sum(path.stat().st_size for path in folder.glob("*.safetensors"))
            found.append(Entry(folder, json.loads(about.read_bytes()), size, about.stat().st_mtime, users))
    return sorted(found, key=lambda entry: -entry.last_used)


def remove(entry: Entry) -> None:
    # Renamed first, so that a run that starts now finds the store whole or not at all.
    doomed = entry.folder.parent.parent / f".pruned-{entry.folder.name}-{time.time_ns()}"
    entry.folder.rename(doomed)
    shutil.rmtree(doomed)
