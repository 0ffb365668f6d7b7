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
from detector.data.images import UNREADABLE, check_image, why_unreadable
from detector.utils.files import write_file

# A file changed this recently could change again within the same tick of its file system's clock.
_SETTLED_NANOSECONDS = 2_000_000_000

_ENDS_EARLY = "the file lacks its last bytes; the picture is used, as nearly all of it is there"

# File name -> (size, times and inode; digest; whether it ends early). A memory of another shape is ignored, so
# change the shape with the checks that an image must pass.
Memory = dict[bytes, tuple[str, str, bool]]


def image_digests(
    paths: Sequence[str], cache: Path | None, threads: int, should_stop: Callable[[], bool] = lambda: False
) -> tuple[list[str], list[Problem]]:
    """Each image's digest, and the problems that decoding shows.

    The digest is empty where the problem is fatal, and for the images not reached before a stop.
    """
    folders = {folder: _recall(cache, folder) for folder in set(map(os.path.dirname, paths))}
    changed, problems = set(), []

    def digest(path: str) -> str:
        folder, name = os.path.dirname(path), os.fsencode(os.path.basename(path))
        try:
            stat = os.stat(path)
            signature = f"{stat.st_size} {stat.st_mtime_ns} {stat.st_ctime_ns} {stat.st_ino}"
            known_signature, known, ends_early = folders[folder].get(name, ("", "", False))
            if known_signature != signature:
                if should_stop():
                    return ""
                settled = time.time_ns() - stat.st_ctime_ns > _SETTLED_NANOSECONDS
                known, ends_early = _examine(path)
                if settled:
                    folders[folder][name] = (signature, known, ends_early)
                    changed.add(folder)
        except UNREADABLE as error:
            problems.append(Problem(path, why_unreadable(error), fatal=True))
            return ""
        if ends_early:
            problems.append(Problem(path, _ENDS_EARLY))
        return known

    with ThreadPoolExecutor(threads) as pool:
        chunks = pool.map(lambda at: [digest(path) for path in paths[at : at + 64]], range(0, len(paths), 64))
        digests = [each for chunk in chunks for each in chunk]
    if cache:
        for folder in changed:
            with suppress(OSError):  # only a saving of time
                write_file(_memory_file(cache, folder), msgspec.msgpack.encode(folders[folder]))
    return digests, sorted(problems, key=lambda problem: problem.file)


def _examine(path: str) -> tuple[str, bool]:
    """An image's digest, and whether the file ends early."""
    with open(path, "rb") as file:
        content = hashlib.file_digest(file, "sha256")
    ends_early, is_deep_colour = check_image(path)
    if is_deep_colour:  # under its plain digest, a store may hold the features of its high bytes alone
        content.update(b"all 16 bits")
    return content.hexdigest()[:32], ends_early


def _memory_file(cache: Path, folder: str) -> Path:
    return cache / "digests" / hashlib.sha256(os.fsencode(folder)).hexdigest()[:32]


def _recall(cache: Path | None, folder: str) -> Memory:
    with suppress(OSError, msgspec.DecodeError):
        if cache:
            return msgspec.msgpack.decode(_memory_file(cache, folder).read_bytes(), type=Memory)
    return {}
