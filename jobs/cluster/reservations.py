"""Keeping `cache prune` off a backbone's features while a job waits. Its store is known only once it runs."""

import json
from contextlib import suppress
from pathlib import Path

from detector.config.settings import Settings, cache_folder
from detector.features.cache import backbone_name
from detector.utils.files import read_limited, write_json
from slurm import commands
from slurm.errors import SlurmError


def reserve(settings: Settings, job_id: str) -> None:
    if settings.cache != "none":
        with suppress(OSError):  # a cache that we cannot write is not ours to prune either
            write_json(cache_folder(settings.cache) / "queued" / job_id, backbone_name(settings))


def reserved_backbones(cache: Path) -> dict[str, str]:
    """The backbone of each job that is still in the queue, or may be. The reservations of other jobs are deleted."""
    backbones = {}
    for path in cache.glob("queued/[0-9]*"):
        with suppress(OSError, ValueError, RecursionError):  # not a reservation, or not ours to delete
            if path.name.isdigit() and isinstance(backbone := json.loads(read_limited(path)), str):
                if _may_be_queued(path.name):
                    backbones[f"job {path.name}"] = backbone
                else:
                    path.unlink()
    return backbones


def _may_be_queued(job_id: str) -> bool:
    with suppress(SlurmError):
        return bool((job := commands.queued_state(job_id)) and job.is_active)
    return True
