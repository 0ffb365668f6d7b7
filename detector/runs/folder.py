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

from detector.config.settings import Compute, Settings, TrainConfig, field_names, flag, updated
from detector.utils.errors import UserError
from detector.utils.files import LEASE_FOLDER, MAX_LARGE_FILE_BYTES, OUTPUT_MARKER, parse_file, write_file
from detector.utils.outputs import OutputFolder

FORMAT_VERSION = 2
MODEL = "model.safetensors"
# Keys of config.toml that describe the run instead of setting anything.
RECORD_KEYS = ("format_version", "annotations_digest")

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


def check_format(version: object, path: Path) -> None:
    if version not in range(1, FORMAT_VERSION + 1):
        raise UserError(
            f"{path} has format version {version}, and this release reads 1 to {FORMAT_VERSION}. Upgrade detector."
        )


def model_file(run: str | Path) -> Path:
    path = Path(run) / MODEL if Path(run).is_dir() else Path(run)
    if not path.is_file():
        cause = "has no model yet; one is saved after the first epoch" if Path(run).is_dir() else "does not exist"
        raise UserError(f"{run} {cause}. Name a run folder or its {MODEL}.")
    return path


def settings_toml(settings: Any, **record: Any) -> str:
    values = {
        name: value for name, value in dataclasses.asdict(settings).items() if value is not None and name != "out"
    }
    return tomli_w.dumps(record | values)


def with_out(settings: Settings) -> Settings:
    """With an absolute run folder: the given one, or a new one under runs/."""
    data = Path(settings.data[0]).name if settings.data else "run"
    out = settings.out or f"runs/{time.strftime('%Y%m%d-%H%M%S')}-{data}-{secrets.token_hex(2)}"
    return dataclasses.replace(settings, out=str(Path(out).expanduser().absolute()))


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
        self._status = self.path / "status.json"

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
        if is_unrecorded and self._read_config()["format_version"] == 1:  # which kept no record of them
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

    def settings(self) -> Settings:
        values = {key: value for key, value in self._read_config().items() if key not in RECORD_KEYS}
        return updated(Settings(out=str(self.path)), values, str(self.config))

    def with_its_cache(self, compute: Compute) -> Compute:
        """Unless another is named, the cache that the run was given, if this machine has it."""
        cache = self.settings().cache if self.config.is_file() else None
        usable = cache and (cache == "none" or os.access(cache, os.W_OK))
        return dataclasses.replace(compute, cache=cache) if usable and not compute.cache else compute

    def write_config(self, settings: Settings, annotations_digest: str) -> None:
        write_file(
            self.config, settings_toml(settings, format_version=FORMAT_VERSION, annotations_digest=annotations_digest)
        )

    def check_usable(self, settings: Settings, annotations_digest: str) -> None:
        """Refuse a folder that cannot be written, holds someone's files, or holds a run that learns something else."""
        nearest = next(path for path in (self.path, *self.path.parents) if path.exists())
        if not nearest.is_dir() or not os.access(nearest, os.W_OK | os.X_OK):
            raise UserError(f"--out: {nearest} is not a folder that you can write to. Choose another.")
        if not self.config.exists():
            ours = (
                self.model,
                self.metrics,
                self.history,
                self.checkpoints,
                self.tensorboard,
                self.report,
                self.pictures,
                self.log,
                self._status,
            )
            if taken := [path.name for path in ours if path.exists()]:
                raise UserError(
                    f"--out: {self.path} is not a run, and its {taken[0]} would be overwritten. Choose another."
                )
            return
        before = self.settings()
        if self.came_to_nothing():
            return
        differences = [
            f"{flag(name)} was {_shown(getattr(before, name))}, now {_shown(getattr(settings, name))}"
            for name in field_names(TrainConfig)
            if getattr(before, name) != getattr(settings, name)
        ]
        if self._read_config().get("annotations_digest") != annotations_digest and before.classes == settings.classes:
            was = f" (--data was {_shown(before.data)})" if before.data != settings.data else ""
            differences.append(f"the data's images or annotations have changed{was}")
        if differences:
            raise UserError(
                f"{self.path} holds a run that learns something else: {'; '.join(differences)}. "
                "Choose another --out; add --init RUN to start from this run's model."
            )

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
            return msgspec.json.decode(self._status.read_bytes(), type=Status)
        return Status()

    def set_status(self, **changes: Any) -> None:
        write_file(self._status, msgspec.json.encode(dataclasses.replace(self.status(), **changes)))

    def read_history(self) -> dict[str, Any]:
        return parse_file(self.history, json.loads, MAX_LARGE_FILE_BYTES)

    def read_metrics(self) -> dict[str, Any]:
        return parse_file(self.metrics, json.loads)


def _shown(value: object) -> str:
    return " ".join(value) or "not given" if isinstance(value, tuple) else str(value)
