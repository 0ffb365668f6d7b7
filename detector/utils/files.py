"""Writing files so that a crash or a full disk never leaves half of one, and reading users' files."""

import json
import os
import re
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, TypeVar

from detector.utils.errors import UserError

MAX_SMALL_FILE_BYTES = 16 << 20
MAX_LARGE_FILE_BYTES = 2 << 30  # for a file that describes a whole split
PARTIAL_SUFFIX = ".partial"
OUTPUT_MARKER = ".detector-output"  # the record of what our commands wrote in a folder
LEASE_FOLDER = ".lease"  # in every run folder

T = TypeVar("T")


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a temporary path that is synced and renamed to `path` if the block ends well."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{uuid.uuid4().hex}{PARTIAL_SUFFIX}")
    try:
        yield partial
        with partial.open("rb") as file:
            os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        raise OSError(error.errno, error.strerror or str(error), str(path)) from error
    finally:
        partial.unlink(missing_ok=True)


def remove_partials(folder: Path, older_than_seconds: float = 0) -> None:
    """Clear away what killed writers left."""
    for path in folder.glob(f".*{PARTIAL_SUFFIX}"):
        with suppress(FileNotFoundError):
            if time.time() - path.stat().st_mtime >= older_than_seconds:
                path.unlink()


def write_file(path: Path, content: bytes | str) -> None:
    with replacing(path) as partial:
        partial.write_bytes(content.encode() if isinstance(content, str) else content)


def write_json(path: Path, value: Any) -> None:
    write_file(path, json.dumps(value, indent=1, allow_nan=False) + "\n")


def read_limited(path: str | Path, limit: int = MAX_SMALL_FILE_BYTES) -> bytes:
    with open(path, "rb") as file:
        if os.fstat(file.fileno()).st_size > limit:
            raise ValueError(f"it is larger than the limit of {limit >> 20} MiB")
        return file.read()


def read_text(path: str | Path, limit: int = MAX_SMALL_FILE_BYTES) -> str:
    return read_limited(path, limit).decode("utf-8-sig")


def as_text(name: str) -> str:
    """A file name that can be printed: each byte that is not UTF-8 is spelled as in a URL."""
    return re.sub("[\udc80-\udcff]", lambda byte: f"%{ord(byte[0]) & 0xFF:X}", name)


def beginning(path: str | Path) -> bytes:
    """Enough of a file to tell its kind."""
    with suppress(OSError), open(path, "rb") as file:
        return file.read(1 << 16)
    return b""


def describe(error: Exception) -> str:
    """The cause of a failure to read a file, for a message that already names the file."""
    if isinstance(error, RecursionError):
        return "it is nested too deeply"
    if isinstance(error, UnicodeDecodeError):
        return "it is not UTF-8 text; save it as UTF-8"
    if isinstance(error, OSError) and error.strerror:
        return error.strerror.lower()
    return str(error)


def parse_file(path: str | Path, parse: Callable[[str], T], limit: int = MAX_SMALL_FILE_BYTES) -> T:
    """Parse a user's text file; any failure is theirs to fix, so it names the file."""
    try:
        return parse(read_text(path, limit))
    except (OSError, ValueError, RecursionError) as error:
        raise UserError(f"{path}: {describe(error)}") from None
