"""Listing the files of a data folder."""

import os
from collections.abc import Callable, Iterator
from pathlib import Path

from detector.utils.files import LEASE_FOLDER, OUTPUT_MARKER


def walk_files(root: Path, passed_over: Callable[[str, str], None] = lambda path, reason: None) -> Iterator[str]:
    """Every visible file under `root` in a fixed order. Links are followed, but not round in circles.

    Runs, predictions and pictures that we wrote inside a data folder are no data, and are passed over.
    `passed_over` gets each file or folder that is left out, and the reason.
    """

    def visit(folder: str, above: frozenset[str]) -> Iterator[str]:
        if (real := os.path.realpath(folder)) in above:
            return
        with os.scandir(folder) as listing:
            entries = sorted(listing, key=lambda entry: entry.name)
        if above and any(entry.name in (OUTPUT_MARKER, LEASE_FOLDER) for entry in entries):
            passed_over(folder, "written by detector")
            return
        for entry in entries:
            if entry.name.startswith(".") or entry.name == "__MACOSX":
                passed_over(entry.path, "hidden")
                continue
            if entry.is_dir():
                yield from visit(entry.path, above | {real})
            else:
                yield entry.path

    return visit(str(root), frozenset())
