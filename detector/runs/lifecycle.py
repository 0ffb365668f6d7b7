"""A run's life cycle, the same for `train`, `submit`, `sweep` and the Python API.

pending -> running -> finished, interrupted, failed or cancelled; all but finished can be resumed
"""

import json
import os
import shutil
import subprocess
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Self

from detector.config.fields import flag
from detector.config.settings import Settings, TrainConfig, part
from detector.config.values import for_its_task, stored_values
from detector.runs.folder import RunFolder
from detector.utils.errors import Stopped, TrainingError, UserError
from detector.utils.files import parse_file, remove_partials
from detector.utils.lease import JobIsAlive, Lease


@dataclass(frozen=True)
class RunSpec:
    """What is to be done in a run folder."""

    settings: Settings  # with nothing left on `auto`
    annotations_digest: str
    is_sweep: bool = False
    has_repeats: bool = False  # some boxes were written twice, and are read once

    @property
    def run(self) -> RunFolder:
        assert self.settings.out
        return RunFolder(self.settings.out)


def has_work(spec: RunSpec, job: str | None = None) -> bool:
    """False if the run is finished. Refuses a folder that is somebody else's, another run's or another job's."""
    run = spec.run
    nearest = next(path for path in (run.path, *run.path.parents) if path.exists())
    if not nearest.is_dir() or not os.access(nearest, os.W_OK | os.X_OK):
        raise UserError(f"--out: {nearest} is not a folder that you can write to. Choose another.")
    if not run.config.exists():
        _refuse_other_files(run, spec.is_sweep)
        return True
    before = run.settings()
    if run.sweep.exists() != spec.is_sweep and not (spec.is_sweep and run.came_to_nothing()):
        raise UserError(f"--out: {run.path} holds {'a single run' if spec.is_sweep else 'a sweep'}. Choose another.")
    if run.came_to_nothing():
        _refuse_other_files(run, spec.is_sweep and not run.sweep.exists(), is_run=True)
    else:
        is_other_data = run.annotations_digest() != spec.annotations_digest and before.classes == spec.settings.classes
        # Format 1 hashed both copies of a box. Its checkpoints still tell whether the images are the same.
        refuse_changes(run, spec.settings, is_other_data and not (spec.has_repeats and run.format_version() == 1))
    if run.status().state == "finished":
        return False
    _refuse_if_queued(run, job)
    return True


def _refuse_other_files(run: RunFolder, is_sweep: bool, is_run: bool = False) -> None:
    ours = [run.trial(0).path.parent, run.trial_table, run.best_recipe, *run.path.glob("ray*.log")] if is_sweep else []
    if not is_run:
        ours += [run.model, run.metrics, run.history, run.checkpoints, run.tensorboard, run.report, run.pictures]
        ours += [run.log, run.status_file, run.sweep]
    if taken := [path.name for path in ours if os.path.lexists(path)]:
        raise UserError(f"--out: {taken[0]} in {run.path} is not from a run, and would be overwritten. Choose another.")


def refuse_changes(run: RunFolder, now: Settings, is_other_data: bool = False) -> None:
    """What a run learns is fixed once it has begun."""
    before = run.settings()
    was, differences = stored_values(part(TrainConfig, before)), []
    for name, value in stored_values(for_its_task(part(TrainConfig, now))).items():
        if isinstance(value, str) and value in now.code and was.get(name) in before.code:
            if now.code[value].digest != before.code[was[name]].digest:
                differences.append(f"the code of {flag(name)} has changed (`detector resume` runs the run's own copy)")
        elif json.dumps(was.get(name)) != json.dumps(value) and (name in was or before.task == now.task):
            differences.append(f"{flag(name)} was {_shown(was.get(name))}, now {_shown(value)}")
    if is_other_data:
        place = f" (--data was {_shown(before.data)})" if before.data != now.data else ""
        differences.append(f"the data's images or annotations have changed{place}")
    if differences:
        raise UserError(
            f"{run.path} holds a run that learns something else: {'; '.join(differences)}. "
            f"Start a new one with another --out; add --init {run.path} to start from this run's model."
        )


def _shown(value: object) -> str:
    if value in (None, ()):
        return "not given"
    return " ".join(map(str, value)) if isinstance(value, tuple | list) else str(value)


def _refuse_if_queued(run: RunFolder, job: str | None) -> None:
    """A job that waits in the queue holds no lease yet, but the run is its own.

    This is the library's one question to Slurm: a Python program has no command around it that could ask.
    """
    record = run.slurm / "job.json"
    job_id = parse_file(record, json.loads).get("job_id") if record.exists() else None
    if not job_id or job_id == (job or "").partition(".")[0] or not shutil.which("squeue"):
        return
    command = [
        "squeue",
        "--noheader",
        f"--jobs={job_id}",
        "--states=pending,running,suspended,completing",
        "--format=%T",
    ]
    answer = subprocess.run(command, capture_output=True, text=True)
    if answer.returncode and "Invalid job id" not in answer.stderr:
        raise UserError(f"{run.path} may belong to job {job_id}, and Slurm does not answer: {answer.stderr.strip()}")
    if state := answer.stdout.strip().lower():
        raise UserError(f"{run.path} belongs to job {job_id}, which is {state}. Wait, or `detector cancel` it.")


class RunWriter:
    """The one process that writes to a run. Leaving its block early marks the run as interrupted or failed."""

    def __init__(self, spec: RunSpec, job: str | None = None, job_is_alive: JobIsAlive | None = None) -> None:
        self.run, self._spec, self.job = spec.run, spec, job
        has_work(spec, job)  # first, so that a refusal leaves no lease behind in somebody's folder
        self._lease = Lease(self.run.leases, job, job_is_alive)
        try:
            self.has_work = has_work(spec, job)  # another run may have come and gone meanwhile
        except BaseException:
            self._lease.close()
            raise

    def begin(self, state: str, phase: str = "") -> None:
        for folder in (self.run.path, self.run.checkpoints):
            remove_partials(folder)
        self.run.write_config(self._spec.settings, self._spec.annotations_digest)
        self.publish(state=state, message="", phase=phase, job=self.job)

    def confirm(self) -> None:
        """Call before writing: a process that hung for minutes may have been replaced."""
        self._lease.confirm()

    def publish(self, advanced: bool = False, **status: Any) -> None:
        """`status` holds fields of `Status`. `advanced` says that something new was saved."""
        self.confirm()
        self.run.set_status(work_done=self.run.status().work_done + advanced, **status)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        with suppress(OSError, TrainingError):  # the disk may be full, or the folder no longer ours
            if error and self.run.config.exists() and self.run.status().state != "finished":
                is_stop = isinstance(error, Stopped | KeyboardInterrupt)
                self.publish(state="interrupted" if is_stop else "failed", message="" if is_stop else str(error))
        self._lease.close()
