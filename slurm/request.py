"""What a user asks of the cluster, and the sbatch options that it comes to."""

import math
import re
from dataclasses import dataclass

from slurm.errors import SlurmError
from slurm.profiles import Profile

_USUAL_MINUTES = 360
# Options that the ranks' layout, the logs or the requeue depend on.
_RESERVED = {
    "nodes": "--nodes",
    "time": "--time",
    "partition": "--partition",
    "cpus-per-task": "--cpus",
    **dict.fromkeys(("ntasks", "ntasks-per-node"), "--gpus"),
    **dict.fromkeys(("output", "error", "open-mode", "signal", "no-requeue", "array", "wrap"), ""),
}


@dataclass(frozen=True, kw_only=True)
class Request:
    partition: str | None = None
    """The Slurm partition."""
    profile: str | None = None
    """aimos-npl, aimos-dcs, default, or your own TOML file."""
    nodes: int = 1
    """How many nodes."""
    gpus: int = 1
    """GPUs a node, each with one rank. 0 asks for none, and runs --procs ranks a node."""
    time: str | None = None
    """Limit of one attempt: minutes, H:MM:SS or D-H. A job that needs longer requeues itself."""
    account: str | None = None
    """The account to charge."""
    qos: str | None = None
    """Quality of service."""
    constraint: str | None = None
    """Features that the nodes must have."""
    cpus: int | None = None
    """CPUs for each rank."""
    mem: str | None = None
    """Memory a node, such as 64G."""
    mail: str | None = None
    """Address to tell when the job ends or fails."""
    sbatch: tuple[str, ...] = ()
    """More sbatch options, each KEY=VALUE or KEY."""


def minutes(time: str) -> int:
    """A time in any of Slurm's forms, rounded up as Slurm does."""
    match = re.fullmatch(r"(?:(\d+)-)?(\d+(?::\d+){0,2})", time.strip())
    if match:
        fields = [int(field) for field in match[2].split(":")]
        units = (3600, 60, 1) if match[1] or len(fields) == 3 else (60, 1)
        seconds = int(match[1] or 0) * 86400 + sum(field * unit for field, unit in zip(fields, units, strict=False))
        if seconds:
            return math.ceil(seconds / 60)
    raise SlurmError(f"--time {time}: give minutes (90), hours:minutes:seconds (6:00:00) or days-hours (1-12).")


def sbatch_options(
    request: Request,
    profile: Profile,
    tasks_per_node: int,
    shares_per_task: int,
    partition_limit: str = "",
    usual_minutes: int | None = None,
) -> dict[str, str | int | bool]:
    """Flags win over the profile. A share is one GPU with its CPUs and memory."""
    for name, least in (("nodes", 1), ("gpus", 0), ("cpus", 1)):
        if (value := getattr(request, name)) is not None and value < least:
            raise SlurmError(f"--{name} is {value}; it must be at least {least}.")
    if profile.gpus_per_node and request.gpus > profile.gpus_per_node:
        raise SlurmError(
            f"--gpus is {request.gpus}, but a node has {profile.gpus_per_node}. It counts per node: raise --nodes."
        )
    limit = minutes(partition_limit) if partition_limit[:1].isdigit() else math.inf
    usual = usual_minutes or (minutes(profile.time) if profile.time else _USUAL_MINUTES)
    time = minutes(request.time) if request.time else int(min(usual, limit))
    if time > limit and not (request.qos or profile.qos):
        raise SlurmError(
            f"--time {request.time} is over the partition's limit of {partition_limit}. Leave it out: jobs requeue."
        )
    options = {
        "partition": request.partition or profile.partition,
        "nodes": request.nodes,
        "ntasks-per-node": tasks_per_node,
        "cpus-per-task": (request.cpus or profile.cpus_per_gpu) * shares_per_task,
        "gres": request.gpus and profile.gres.replace("{gpus}", str(request.gpus)),
        "mem": request.mem or _memory(profile.mem_per_gpu, tasks_per_node * shares_per_task),
        "time": time,
        "account": request.account or profile.account,
        "qos": request.qos or profile.qos,
        "constraint": request.constraint or profile.constraint,
        "mail-user": request.mail,
        "mail-type": request.mail and "END,FAIL",
        "requeue": True,
    }
    extra = _extra_options(request, profile)
    if any(key.startswith("mem-per-") for key in extra):  # Slurm takes only one way to ask for memory
        del options["mem"]
    return {key: value for key, value in (options | extra).items() if value}


def _memory(each: str | None, count: int) -> str | None:
    if not each:
        return None
    if not (match := re.fullmatch(r"(\d+) ?([KMGT]?)B?", each.upper())):
        raise SlurmError(f"The profile's mem_per_gpu is {each!r}; write it like 16G.")
    return f"{int(match[1]) * count}{match[2]}"


def _extra_options(request: Request, profile: Profile) -> dict[str, str | int | bool]:
    given = {key: value if equals else True for key, equals, value in (item.partition("=") for item in request.sbatch)}
    options: dict[str, str | int | bool] = {}
    for key, value in (profile.sbatch | given).items():
        name = key.lstrip("-").replace("_", "-")
        if not re.fullmatch("[a-z][a-z-]+", name):
            raise SlurmError(f"--sbatch {key!r}: give a long option's name, as in exclude=node3.")
        if name in _RESERVED:
            advice = f"use {_RESERVED[name]}" if _RESERVED[name] else "logs and requeues depend on it"
            raise SlurmError(f"--sbatch cannot set {name}: {advice}.")
        options[name] = value
    return options
