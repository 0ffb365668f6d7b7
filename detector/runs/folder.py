"""The run folder: where its files are, and what it says about itself. Imports nothing heavy."""

import dataclasses
import json
import os
import secrets
import time
import tomllib
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import msgspec
import tomli_w

from detector.config.code import Code
from detector.config.settings import Compute, Settings
from detector.config.values import restored, stored_values
from detector.runs.code_copies import read_copy, write_copy
from detector.runs.formats import FORMAT_VERSION, check_format, migrated
from detector.utils.errors import UserError
from detector.utils.files import LEASE_FOLDER, MAX_LARGE_FILE_BYTES, OUTPUT_MARKER, as_text, parse_file, write_file
from detector.utils.outputs import OutputFolder

MODEL = "model.safetensors"

State = Literal["pending", "running", "interrupted", "finished", "failed", "cancelled"]


@dataclass(frozen=True)
class Status:
    """What the run's writer last said. It may have died since."""

    state: State = "pending"
    step: int = 0
    total_steps: int = 0
    phase: str = ""
    work_done: int = 0  # grows with anything saved, steps or not
    message: str = ""
    job: str | None = None  # the scheduler's name for the attempt that wrote this


def model_file(run: str | Path) -> Path:
    path = Path(run) / MODEL if Path(run).is_dir() else Path(run)
    if not path.is_file():
        cause = "has no model yet; one is saved after the first epoch" if Path(run).is_dir() else "does not exist"
        raise UserError(f"{run} {cause}. Name a run folder or its {MODEL}.")
    return path


def settings_toml(values: dict[str, Any]) -> str:
    return tomli_w.dumps({name: value for name, value in values.items() if value is not None})


def with_out(settings: Settings) -> Settings:
    """With an absolute run folder: the given one, or a new one under runs/."""
    data = Path(settings.data[0]).name.rpartition(":")[2] if settings.data else "run"
    name = f"{time.strftime('%Y%m%d-%H%M%S')}-{data.encode(errors='ignore').decode()}-{secrets.token_hex(2)}"
    out = str(Path(settings.out or f"runs/{name}").expanduser().absolute())
    if as_text(out) != out:
        raise UserError(f"--out: {as_text(out)} is not UTF-8, which TensorBoard and safetensors need. Choose another.")
    return dataclasses.replace(settings, out=out)


class RunFolder:
    def __init__(self, path: str | Path) -> None:
        self.path = Path(path).expanduser().absolute()
        self.config = self.path / "config.toml"
        self.model = self.path / MODEL
        self.metrics = self.path / "metrics.json"
        self.history = self.path / "history.json"
        self.checkpoints = self.path / "checkpoints"
        self.sweep = self.path / "sweep.json"
        # A sweep keeps its trials' curves together.
        is_trial = self.path.parent.name == "trials" and (self.path.parent.parent / self.sweep.name).exists()
        self.tensorboard = (
            self.path.parent.parent / "tensorboard" / self.path.name if is_trial else self.path / "tensorboard"
        )
        self.pictures = self.path / "report"
        self.report = self.path / "report.html"
        self.slurm = self.path / "slurm"
        self.log = self.path / "log.txt"
        self.leases = self.path / LEASE_FOLDER
        self.code = self.path / "code"
        self.best_recipe = self.path / "best.toml"
        self.trial_table = self.path / "trials.csv"
        self.status_file = self.path / "status.json"

    @classmethod
    def existing(cls, path: str | Path) -> "RunFolder":
        run = cls(path)
        if not run.config.is_file():
            raise UserError(f"{path} is not a run folder: it has no config.toml. `detector status` lists recent runs.")
        return run

    def outputs(self) -> OutputFolder:
        """For what people open and may edit: the report and its pictures, a sweep's table and recipe, model.onnx."""
        is_unrecorded = self.config.is_file() and not (self.path / OUTPUT_MARKER).exists()
        outputs = OutputFolder(self.path)
        if is_unrecorded and self.format_version() == 1:  # which kept no record of them
            patterns = ("report.html", "report/*.png", "trials.csv", "best.toml", "model.onnx")
            outputs.adopt(path.relative_to(self.path).as_posix() for each in patterns for path in self.path.glob(each))
        return outputs

    def trial(self, number: int) -> "RunFolder":
        return RunFolder(self.path / "trials" / f"{number:03}")

    def _read_config(self) -> dict[str, Any]:
        values = parse_file(self.config, tomllib.loads)
        if "format_version" not in values:
            raise UserError(f"{self.config} was not written by a run, and would be overwritten. Choose another --out.")
        check_format(values["format_version"], self.config)
        return values

    def settings(self, trust_code: bool = False) -> Settings:
        """This runs none of the run's own code."""
        values = self._read_config()
        code = self.read_code(values.get("code", {}), trust_code)
        settings = restored(Settings, migrated(values, self.config), code, self.config)
        return dataclasses.replace(settings, out=str(self.path), trust_code=trust_code)

    def format_version(self) -> int:
        return self._read_config()["format_version"]

    def annotations_digest(self) -> str | None:
        return self._read_config().get("annotations_digest")

    def read_code(self, digests: dict[str, str], trust_code: bool) -> dict[str, Code]:
        return {spec: read_copy(self.code, spec, digest, trust_code) for spec, digest in digests.items()}

    def with_its_cache(self, compute: Compute) -> Compute:
        """Unless another is named, the cache that the run was given, if this machine has it."""
        cache = self.settings().cache if self.config.is_file() else None
        usable = cache and (cache == "none" or os.access(cache, os.W_OK))
        return dataclasses.replace(compute, cache=cache) if usable and not compute.cache else compute

    def write_config(self, settings: Settings, annotations_digest: str) -> None:
        for code in settings.code.values():
            write_copy(self.code, code)
        record = {"format_version": FORMAT_VERSION, "annotations_digest": annotations_digest}
        digests = {spec: code.digest for spec, code in settings.code.items()}
        write_file(self.config, settings_toml(record | stored_values(settings) | {"code": digests or None}))

    def came_to_nothing(self) -> bool:
        """It failed, or its job never began, with nothing learned. The corrected command may then have its folder."""
        learned = (
            self.model.exists()
            or any(self.checkpoints.glob("*.pt"))
            or any(self.path.glob("trials/*/checkpoints/*.pt"))
        )
        return self.status().state in ("failed", "pending") and not learned

    def status(self) -> Status:
        with suppress(FileNotFoundError, msgspec.DecodeError):
            return msgspec.json.decode(self.status_file.read_bytes(), type=Status)
        return Status()

    def set_status(self, **changes: Any) -> None:
        write_file(self.status_file, msgspec.json.encode(dataclasses.replace(self.status(), **changes)))

    def read_history(self) -> dict[str, Any]:
        return parse_file(self.history, json.loads, MAX_LARGE_FILE_BYTES)

    def read_metrics(self) -> dict[str, Any]:
        return parse_file(self.metrics, json.loads)
