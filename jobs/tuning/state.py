"""The record of a sweep's trials: all that a resume needs besides the trials' own run folders."""

import csv
import dataclasses
import io
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

import msgspec

from detector.config.code import Code
from detector.config.settings import Settings, TrainConfig, part
from detector.config.values import restored, stored_values, with_values
from detector.runs.folder import RunFolder
from detector.runs.formats import FORMAT_VERSION, migrated
from detector.training.selection import chosen_epoch
from detector.utils.errors import UserError
from detector.utils.files import parse_file, write_file
from jobs.tuning.space import Axis, Search, Values

TrialState = Literal["pending", "running", "paused", "finished", "stopped", "failed", "skipped"]
_ALWAYS_SHOWN = ("lr", "unfreeze", "hidden_layers")


@dataclass
class Trial:
    number: int
    values: Values  # empty until Optuna has chosen
    state: TrialState = "pending"
    scores: list[float] = field(default_factory=list)  # on validation data, after each epoch
    margin: float = 0.0  # its --select-margin
    epochs: int = 0  # of a full run
    rung: int = 0  # at which it pauses next, or has paused
    seconds: float = 0.0
    nodes: list[str] = field(default_factory=list)
    message: str = ""

    @property
    def has_ended(self) -> bool:
        return self.state not in ("pending", "running", "paused")

    @property
    def score(self) -> float | None:
        """Of the model that it keeps."""
        return self.score_after(len(self.scores)) if self.scores and self.state != "failed" else None

    def score_after(self, epochs: int) -> float:
        return self.scores[chosen_epoch(self.scores[:epochs], self.margin) - 1]


@dataclass
class SweepState:
    base: Settings  # as given, `auto` and all: what it comes to may depend on a trial's values
    space: dict[str, Axis]
    search: Search
    trials: list[Trial]
    seconds: float = 0.0

    @classmethod
    def read(cls, run: RunFolder, code: dict[str, Code] | None = None) -> "SweepState":
        """`code` is the sweep's own code, for a caller that will run it."""
        content = parse_file(run.sweep, lambda text: msgspec.json.decode(text, type=dict), 1 << 30)
        values = migrated(content["base"] | {"format_version": content.get("format_version")}, run.sweep)
        base = dataclasses.replace(restored(Settings, values, code or {}, run.sweep), out=str(run.path))
        return dataclasses.replace(msgspec.convert(content | {"base": {}}, cls), base=base)

    def continued_by(self, other: "SweepState", run: RunFolder) -> "SweepState":
        """This sweep's trials, run where and how `other` says."""
        compared = (
            ("the space", self.space, other.space),
            *(
                (f"--{key.replace('_', '-')}", getattr(self.search, key), getattr(other.search, key))
                for key in ("search", "trials", "early_stop", "grace")
            ),
        )
        for name, before, now in compared:
            if before != now:
                raise UserError(
                    f"{run.path} holds another sweep: {name} was {before}, now {now}. Choose another --out."
                )
        learned = {name: value for name, value in vars(part(TrainConfig, self.base)).items() if name != "code"}
        return dataclasses.replace(self, base=dataclasses.replace(other.base, **learned), search=other.search)

    def write(self, run: RunFolder) -> None:
        write_file(
            run.sweep,
            msgspec.json.encode(vars(self) | {"base": stored_values(self.base), "format_version": FORMAT_VERSION}),
        )
        text, rows = io.StringIO(), self.rows()
        writer = csv.DictWriter(text, rows[0], lineterminator="\n")
        writer.writeheader()
        writer.writerows({key: _as_text(value) for key, value in row.items()} for row in rows)
        write_unless_edited(run, run.trial_table, text.getvalue())

    def settings_of(self, trial: Trial, run: RunFolder) -> Settings:
        return with_values(self.base, trial.values | {"out": str(run.trial(trial.number).path)})

    def best(self) -> Trial | None:
        scored = [trial for trial in self.trials if trial.has_ended and trial.score is not None]
        return max(scored, key=lambda trial: (trial.score, trial.state == "finished"), default=None)

    def overview(self) -> dict[str, Any]:
        """For the report."""
        best = self.best()
        return {"trials": self.rows(), "swept": list(self.space), "best": best and best.number}

    def rows(self) -> list[dict[str, Any]]:
        names = dict.fromkeys([*_ALWAYS_SHOWN, *self.space])
        return [
            {
                "trial": trial.number,
                **{name: trial.values.get(name) if name in self.space else getattr(self.base, name) for name in names},
                "state": trial.state,
                "score": trial.score,
                "epochs_run": len(trial.scores),
                "seconds": round(trial.seconds, 1),
                "nodes": " ".join(trial.nodes),
                "message": trial.message,
            }
            for trial in self.trials
        ]


def write_unless_edited(run: RunFolder, path: Path, content: str) -> None:
    """A table or recipe that the user has changed is theirs. sweep.json and the trials' folders hold the same facts."""
    if (outputs := run.outputs()).may_write(path.name):
        outputs.write(path.name, content)


def _as_text(value: Any) -> Any:
    """A spreadsheet would run text that begins like a formula."""
    return f"'{value}" if isinstance(value, str) and value.startswith(("=", "+", "-", "@", "\t", "\r")) else value
