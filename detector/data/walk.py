"""Listing the files of a data folder."""

import os
from collections.abc import Callable, Iterator
from pathlib import Path

from detector.utils.files import LEASE_FOLDER, OUTPUT_MARKER, beginning
from detector.utils.outputs import OutputFolder

_RUN_ENTRIES = (
    *("config.toml", "status.json", "metrics.json", "history.json", "log.txt", "report.html", "model.safetensors"),
    *("model.onnx", "report", "checkpoints", "tensorboard", "slurm", "code"),
)
_SWEEP_ENTRIES = ("sweep.json", "trials", "trials.csv", "best.toml")


def walk_files(root: Path, passed_over: Callable[[str, str], None] = lambda path, reason: None) -> Iterator[str]:
    """Every visible file under `root` in a fixed order. Links are followed, but not round in circles.

    What detector wrote is no data, and is passed over; a data set that it wrote is data when it is the root.
    `passed_over` gets each file or folder that is left out, and the reason.
    """
    top = str(root)

    def is_output(path: str, records: dict[str, OutputFolder]) -> bool:
        for folder, outputs in records.items():
            role = outputs.role_of(path[len(folder) :].lstrip(os.sep).replace(os.sep, "/"))
            if role == "result" or (role in ("dataset", "predictions") and folder != top):
                return True
        return False

    def visit(folder: str, above: frozenset[str], records: dict[str, OutputFolder]) -> Iterator[str]:
        if (real := os.path.realpath(folder)) in above:
            return
        with os.scandir(folder) as listing:
            entries = {entry.name: entry for entry in listing}
        if OUTPUT_MARKER in entries:
            records = records | {folder: OutputFolder(Path(folder))}
        of_a_run = _run_entries(entries)
        for name, entry in sorted(entries.items()):
            if name in of_a_run or name in (OUTPUT_MARKER, LEASE_FOLDER):
                passed_over(entry.path, "written by detector")
            elif name.startswith(".") or name == "__MACOSX":
                passed_over(entry.path, "hidden")
            elif entry.is_dir():
                yield from visit(entry.path, above | {real}, records)
            elif records and is_output(entry.path, records):
                passed_over(entry.path, "written by detector")
            else:
                yield entry.path

    return visit(top, frozenset(), {})


def _run_entries(entries: dict[str, os.DirEntry[str]]) -> tuple[str, ...]:
    """The names that belong to a run, if this is a run folder."""
    config = entries.get("config.toml")
    if LEASE_FOLDER not in entries and not (config and beginning(config.path).startswith(b"format_version")):
        return ()
    return _RUN_ENTRIES + _SWEEP_ENTRIES if "sweep.json" in entries else _RUN_ENTRIES
