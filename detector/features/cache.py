"""What the feature cache holds, who is using it, and removing the rest. Imports nothing heavy."""

import hashlib
import json
import re
import time
import uuid
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec

from detector.config.settings import TrainConfig
from detector.utils.files import PARTIAL_SUFFIX, read_limited, write_file, write_json
from detector.utils.lease import Heartbeat, JobIsAlive, is_alive, this_process

LAYOUT_VERSION = 1
SHARD_SUFFIX = ".safetensors"
_ABOUT = "about.json"
_ABANDONED_SECONDS = 3600  # a newer partial file may be another job's


@dataclass(frozen=True)
class Entry:
    """The stored features of one backbone, cut and preprocessing."""

    folder: Path
    about: dict[str, Any]
    size: int
    last_used: float
    users: list[str]


def backbone_name(settings: TrainConfig) -> str:
    """In a store's key. An own backbone goes by its code, wherever that lies."""
    own = settings.code.get(settings.backbone)
    return f"{own.name} {own.digest}" if own else settings.backbone


def store_folder(cache: Path, cache_key: Mapping[str, Any]) -> Path:
    text = json.dumps({"layout": LAYOUT_VERSION, **cache_key}, sort_keys=True)
    return cache / "features" / hashlib.sha256(text.encode()).hexdigest()[:20]


def _own_files(folder: Path, prefix: str = "", suffix: str = "") -> list[Path]:
    """Those named as we name ours, with 32 hexadecimal digits. All else in a store is someone else's."""
    name = re.compile(f"{re.escape(prefix)}[0-9a-f]{{32}}{re.escape(suffix)}")
    with suppress(FileNotFoundError, NotADirectoryError):
        return sorted(path for path in folder.iterdir() if name.fullmatch(path.name) and not path.is_dir())
    return []


def shard_files(store: Path) -> list[Path]:
    return _own_files(store, suffix=SHARD_SUFFIX)


def _partial_files(store: Path) -> list[Path]:
    return _own_files(store, ".", PARTIAL_SUFFIX)


def label(store: Path, cache_key: Mapping[str, Any]) -> None:
    """Say what is in a store, and by the file's date when it was last wanted. Clears away what killed writers left."""
    write_json(store / _ABOUT, cache_key)
    for path in _partial_files(store):
        with suppress(OSError):
            if time.time() - path.stat().st_mtime >= _ABANDONED_SECONDS:
                path.unlink()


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
        with suppress(OSError):  # one that is left behind lapses with its process
            path.unlink()


def entries(cache: Path, job_is_alive: JobIsAlive | None = None) -> list[Entry]:
    """Most recently used first. A folder is ours if its name is the hash of what its about.json says."""
    found = []
    for path in cache.glob(f"features/*/{_ABOUT}"):
        with suppress(OSError, ValueError, RecursionError):  # not ours, or pruned while we looked
            folder, about = path.parent, json.loads(read_limited(path))
            if isinstance(about, dict) and store_folder(cache, about) == folder:
                holders = (is_alive(each, job_is_alive) for each in _own_files(folder / "users"))
                size = sum(shard.stat().st_size for shard in shard_files(folder))
                found.append(Entry(folder, about, size, path.stat().st_mtime, [str(each) for each in holders if each]))
    return sorted(found, key=lambda entry: -entry.last_used)


def remove(entry: Entry) -> None:
    """Delete the store's own files, and its folder if that leaves it empty."""
    store, users = entry.folder, entry.folder / "users"
    # The label goes last, so that a store whose removal was cut short is still listed.
    for path in (*shard_files(store), *_partial_files(store), *_own_files(users), store / _ABOUT):
        path.unlink(missing_ok=True)
    for folder in (users, store):
        with suppress(OSError):
            folder.rmdir()
