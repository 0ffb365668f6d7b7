"""The two newest checkpoints of a run."""

import io
import pickle
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from detector.runs.folder import FORMAT_VERSION, check_format
from detector.utils.errors import UserError
from detector.utils.files import write_file

_KEPT = 2


def save_checkpoint(folder: Path, state: dict[str, Any], step: int, epochs_done: int) -> None:
    content = io.BytesIO()  # in memory first: torch reports a full disk only as a corrupt stream
    torch.save({"format_version": FORMAT_VERSION, **state}, content)
    write_file(folder / f"step-{step:09}-epoch-{epochs_done:04}.pt", content.getvalue())
    for old in sorted(folder.glob("step-*.pt"))[:-_KEPT]:
        old.unlink()


def load_newest(folder: Path, say: Callable[[str], None]) -> dict[str, Any] | None:
    """The newest checkpoint that is whole. Damaged ones are set aside, not deleted."""
    paths = sorted(folder.glob("step-*.pt"), reverse=True)
    for index, path in enumerate(paths):
        if (state := _read(path)) is None:
            continue
        check_format(state.get("format_version"), path)
        for damaged in paths[:index]:
            say(f"{damaged} is damaged; falling back to {path.name}")
            damaged.rename(damaged.with_suffix(".damaged"))
        return state
    if paths:
        raise UserError(
            f"Every checkpoint in {folder} is damaged. Delete that folder to train again, or choose another --out."
        )
    return None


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
