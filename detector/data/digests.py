"""Content hashes of images, remembered so that an unchanged file is never read for them again."""

import hashlib
import os
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import msgspec

from detector.data.formats.annotations import Problem
from detector.data.images import UNREADABLE, read_image, why_unreadable
from detector.utils.files import write_file

# A file changed this recently could change again within the same tick of its file system's clock.
_SETTLED_NANOSECONDS = 2_000_000_000

Memory = dict[str, tuple[str, str]]  # file name -> (size, times and inode; digest)


def image_digests(
    paths: Sequence[str], cache: Path | None, threads: int, should_stop: Callable[[], bool] = lambda: False
) -> tuple[list[str], list[Problem]]:
    """Each image's digest, and the images that do not decode. After a stop, the digests not reached are empty."""
    folders = {folder: _recall(cache, folder) for folder in set(map(os.path.dirname, paths))}
    changed, problems = set(), []

    def digest(path: str) -> str:
        folder, name = os.path.split(path)
        try:
            stat = os.stat(path)
            signature = f"{stat.st_size} {stat.st_mtime_ns} {stat.st_ctime_ns} {stat.st_ino}"
            known_signature, known = folders[folder].get(name, ("", ""))
            if known_signature == signature:
                return known
            if should_stop():
                return ""
            settled = time.time_ns() - stat.st_ctime_ns > _SETTLED_NANOSECONDS
            with open(path, "rb") as file:
                known = hashlib.file_digest(file, "sha256").hexdigest()[:32]
            read_image(path, shrink=16)
        except UNREADABLE as error:
            problems.append(Problem(path, why_unreadable(error), fatal=True))
            return ""
        if settled:
            folders[folder][name] = (signature, known)
            changed.add(folder)
        return known

    with ThreadPoolExecutor(threads) as pool:
        chunks = pool.map(lambda at: [digest(path) for path in paths[at : at + 64]], range(0, len(paths), 64))
        digests = [each for chunk in chunks for each in chunk]
    if cache:
        for folder in changed:
            with suppress(OSError):  # only a saving of time
                write_file(_memory_file(cache, folder), msgspec.msgpack.encode(folders[folder]))
    return digests, sorted(problems, key=lambda problem: problem.file)


def _memory_file(cache: Path, folder: str) -> Path:
    return cache / "digests" / hashlib.sha256(os.fsencode(folder)).hexdigest()[:32]


def _recall(cache: Path | None, folder: str) -> Memory:
    with suppress(FileNotFoundError, msgspec.DecodeError):
        if cache:
            return msgspec.msgpack.decode(_memory_file(cache, folder).read_bytes(), type=Memory)
    return {}
