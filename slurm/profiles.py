"""What differs from one cluster to the next, as TOML files."""

import os
import tomllib
from pathlib import Path

import msgspec

from slurm.errors import SlurmError

_BUILT_IN = Path(__file__).with_name("profiles")
_MOST_BYTES = 1 << 20


class Profile(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """docs/cluster.md describes the keys."""

    partition: str | None = None
    account: str | None = None
    qos: str | None = None
    constraint: str | None = None
    time: str | None = None
    gres: str = "gpu:{gpus}"
    gpus_per_node: int | None = None
    cpus_per_gpu: int = 4
    mem_per_gpu: str | None = "16G"
    setup: tuple[str, ...] = ()
    python: str | None = None
    scratch: str | None = None
    local_disk: str | None = None
    interface: str | None = None
    sbatch: dict[str, str | int | bool] = {}

    def scratch_folder(self) -> str | None:
        return self.scratch and os.path.expanduser(os.path.expandvars(self.scratch))


def load_profile(name: str | None) -> Profile:
    """A built-in profile or a file; by default $DETECTOR_PROFILE, then the generic one."""
    name = name or os.environ.get("DETECTOR_PROFILE") or "default"
    built_in = {path.stem: path for path in sorted(_BUILT_IN.glob("*.toml"))}
    path = built_in.get(name) or Path(name).expanduser()
    if not path.is_file():
        raise SlurmError(f"--profile {name}: no such file, and not one of {', '.join(built_in)}.")
    if path.stat().st_size > _MOST_BYTES:
        raise SlurmError(f"{path}: a profile may be at most {_MOST_BYTES >> 20} MiB.")
    try:
        values = tomllib.loads(path.read_text("utf-8-sig"))
        return msgspec.convert({key.replace("-", "_"): value for key, value in values.items()}, Profile)
    except (OSError, ValueError, RecursionError) as error:
        raise SlurmError(
            f"{path}: {error}. A profile is UTF-8 TOML with the keys {', '.join(Profile.__struct_fields__)}."
        ) from None
