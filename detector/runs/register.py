"""The runs that this account has started, for `detector status`."""

import hashlib
import os
from contextlib import suppress
from pathlib import Path

from detector.runs.folder import RunFolder
from detector.utils.files import write_file
from detector.utils.home import state_folder


def remember(run: RunFolder) -> None:
    with suppress(OSError):  # a full or read-only home folder must not stop a run
        write_file(state_folder() / "runs" / hashlib.sha256(bytes(run.path)).hexdigest()[:32], bytes(run.path))


def recent_runs(most: int = 20) -> list[RunFolder]:
    """Those under runs/ and those started anywhere by this user, newest first."""
    paths = {Path(os.fsdecode(entry.read_bytes())) for entry in (state_folder() / "runs").glob("[!.]*")} | set(
        Path("runs").absolute().glob("*")
    )
    runs = [run for run in map(RunFolder, paths) if os.path.isfile(run.config)]
    return sorted(runs, key=lambda run: -run.config.stat().st_mtime)[:most]
