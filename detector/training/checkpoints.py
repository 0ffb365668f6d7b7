"""The two newest checkpoints of a run."""

import io
import pickle
import re
import time
import zipfile
from pathlib import Path
from typing import Any

import torch

from detector.runs.folder import RunFolder
from detector.runs.formats import FORMAT_VERSION, check_format
from detector.runtime.runtime import Runtime
from detector.utils.errors import UserError
from detector.utils.files import write_file

_KEPT = 2


class Checkpointer:
    """Every rank calls it at the same points; only the one with the run's writer saves."""

    def __init__(self, run: RunFolder, runtime: Runtime, seconds: float, inputs: str) -> None:
        """`inputs` is a digest of the images and frozen weights, which a resume must find unchanged."""
        self._run, self._runtime, self._seconds, self._inputs = run, runtime, seconds, inputs
        self._saved_at, self._saved_name = time.monotonic(), _name(0, 0)

    def is_due(self) -> bool:
        return bool(self._runtime.writer) and time.monotonic() - self._saved_at >= self._seconds

    def save(self, state: dict[str, Any], step: int, epochs_done: int) -> None:
        if not (writer := self._runtime.writer):
            return
        content = io.BytesIO()  # in memory first: torch reports a full disk only as a corrupt stream
        torch.save({"format_version": FORMAT_VERSION, "inputs": self._inputs, **state}, content)
        name = _name(step, epochs_done)
        writer.confirm()
        write_file(self._run.checkpoints / name, content.getvalue())
        for old in self._newest_first()[_KEPT:]:
            old.unlink()
        writer.publish(step=step, advanced=name != self._saved_name)
        self._saved_at, self._saved_name = time.monotonic(), name

    def load(self) -> dict[str, Any] | None:
        """The newest checkpoint that is whole, if there is any."""
        state = self._runtime.comm.from_main(self._load_newest)
        if state and state["inputs"] != self._inputs:
            raise UserError(
                f"An image or the backbone's weights changed since {self._run.path} began. "
                "Restore it, or choose another --out."
            )
        return state

    def _newest_first(self) -> list[Path]:
        paths = self._run.checkpoints.glob("step-*.pt")
        return sorted((path for path in paths if re.fullmatch(r"step-\d+-epoch-\d+", path.stem)), reverse=True)

    def _load_newest(self) -> dict[str, Any] | None:
        """Damaged ones are set aside, not deleted."""
        paths = self._newest_first()
        for index, path in enumerate(paths):
            if (state := _read(path)) is None:
                continue
            check_format(state.get("format_version"), path)
            for damaged in paths[:index]:
                self._runtime.say(f"{damaged} is damaged; falling back to {path.name}")
                damaged.rename(damaged.with_suffix(".damaged"))
            self._saved_name = path.name
            return state
        if paths:
            raise UserError(
                f"Every checkpoint in {self._run.checkpoints} is damaged. "
                "Delete that folder to train again, or choose another --out."
            )
        return None


def _name(step: int, epochs_done: int) -> str:
    return f"step-{step:09}-epoch-{epochs_done:04}.pt"


def _read(path: Path) -> dict[str, Any] | None:
    content = io.BytesIO(path.read_bytes())
    try:
        # torch.load does not look at the checksums.
        if zipfile.ZipFile(content).testzip() is not None:
            return None
        content.seek(0)
        return torch.load(content, map_location="cpu", weights_only=True)
    except (zipfile.BadZipFile, RuntimeError, ValueError, EOFError, pickle.UnpicklingError):
        return None
