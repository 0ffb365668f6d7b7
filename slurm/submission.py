"""Putting a function in the queue, through submitit."""

import importlib
import os
import re
import shlex
import shutil
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path

import submitit

from slurm import commands
from slurm.allocation import Allocation
from slurm.errors import NoSlurm, SlurmError
from slurm.jobfolder import JobFolder, JobRecord
from slurm.profiles import Profile
from slurm.request import Request, sbatch_options
from slurm.worker import Task

_WARNING_SECONDS = 120  # before the time limit


class _Executor(submitit.SlurmExecutor):
    @classmethod
    def affinity(cls) -> int:
        return 1  # a script can be written where there is no Slurm

    def script(self) -> str:
        # submitit has no public way to see a script without submitting it. Its version is pinned for this.
        return self._make_submission_file_text(self._submitit_command_str, "")


class Submission:
    """One job: first its batch script and Slurm's verdict on it, then the queue."""

    def __init__(
        self,
        folder: Path,
        name: str,
        request: Request,
        profile: Profile,
        environment: Mapping[str, str],
        ranks_without_gpus: int = 1,
        one_task_a_node: bool = False,
        usual_minutes: int | None = None,
        ask_slurm: bool = True,
    ) -> None:
        if re.search(r"[\\\n\r]|%[jtaA]", str(folder)):
            raise SlurmError(
                f"Slurm cannot keep logs under {str(folder)!r}. Choose a folder without \\, %j, %t, %a or line breaks."
            )
        self.folder, self.request, self.profile = JobFolder(folder), request, profile
        self.folder.record()  # refuses a file of that name that is not ours
        self._code = self.folder.unused_code_folder()
        shares = request.gpus or ranks_without_gpus
        layout = (1, shares) if one_task_a_node else (shares, 1)
        limit = _partition_limit(request.partition or profile.partition) if ask_slurm else ""
        self.options = sbatch_options(request, profile, *layout, limit, usual_minutes)
        for key, value in self.options.items():
            if re.search(r"[\\\x00-\x1f]", str(value)):
                raise SlurmError(f"The sbatch option {key} holds a line break or a backslash: {value!r}.")
        self._executor = self._configured(name, environment)

    def _configured(self, name: str, environment: Mapping[str, str]) -> _Executor:
        # -P keeps the working folder, where a user may have a jobs.py or slurm/ of their own, off the import path.
        executor = _Executor(
            self.folder.path, python=f"{self.profile.python or shlex.quote(sys.executable)} -P -m slurm.start"
        )
        logs = str(self.folder.path).replace("%", "%%")
        exports = [f"export {key}={shlex.quote(value)}" for key, value in environment.items()]
        exports.append(f"export PYTHONPATH={shlex.quote(str(self._code))}${{PYTHONPATH:+:$PYTHONPATH}}")
        executor.update_parameters(
            job_name=re.sub(r"[^\w.-]+", "_", name, flags=re.ASCII),
            wckey=None,
            stderr_to_stdout=True,
            signal_delay_s=min(_WARNING_SECONDS, int(self.options["time"]) * 10),
            setup=["set -e", *self.profile.setup, *exports],
            # Since Slurm 22.05 srun does not inherit --cpus-per-task.
            srun_args=[
                "--kill-on-bad-exit=1",
                f"--cpus-per-task={self.options['cpus-per-task']}",
                f"--output={logs}/%j_%t_log.out",
            ],
            additional_parameters=self.options | {"output": f"{logs}/%j_0_log.out"},
        )
        return executor

    def script(self) -> str:
        return self._executor.script()

    def check(self) -> None:
        """Raise SlurmError unless Slurm would take the job."""
        try:
            with self._environment():
                commands.call("sbatch", "--test-only", stdin=self.script())
        except SlurmError as error:
            asked = ", ".join(f"{key}={value}" for key, value in self.options.items() if value is not True)
            raise SlurmError(
                f"Slurm refuses the job: {error}\nIt asked for {asked}. Change these with flags or a --profile."
            ) from None

    def submit(self, work: Callable[[Allocation], None], packages: Sequence[str]) -> str:
        """Queue `work`, which every task calls, with a copy of the named packages as they are now.

        Returns the job id.
        """
        for package in packages:
            (source,) = importlib.import_module(package).__path__
            shutil.copytree(source, self._code / package, ignore=shutil.ignore_patterns("__pycache__"))
        try:
            with self._environment():
                job = self._executor.submit(Task(work, self.folder, self.profile, self.request.gpus))
        except submitit.core.utils.FailedJobError as error:
            raise SlurmError(f"sbatch failed: {error}") from None
        self.folder.write_record(JobRecord(job.job_id, self.request))
        return job.job_id

    @contextmanager
    def _environment(self) -> Iterator[None]:
        """Without the variables of a job that we may be inside, and those that would overrule the script."""
        spared = ["SLURM_CONF", "SLURM_CONF_SERVER"] + [
            f"SBATCH_{key.upper()}" for key in ("account", "qos") if key not in self.options
        ]
        kept = {name: os.environ[name] for name in spared if name in os.environ}
        with submitit.helpers.clean_env():
            os.environ.update(kept)
            yield


def _partition_limit(wanted: str | None) -> str:
    try:
        known = commands.partitions()
    except SlurmError as error:
        raise NoSlurm(f"No Slurm cluster answers on this machine ({str(error).splitlines()[-1]}).") from None
    if not wanted or not set(wanted.split(",")) <= known.keys():
        cause = f"There is no partition {wanted!r}" if wanted else "--partition is missing"
        raise SlurmError(f"{cause}. This cluster has: {', '.join(known)}.")
    return known.get(wanted, "")
