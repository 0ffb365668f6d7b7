"""`detector cache`."""

import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import tyro

from detector.config.settings import cache_folder
from detector.features.cache import entries, remove
from detector.utils.files import as_text
from detector.utils.progress import byte_size
from jobs.cluster.reservations import reserved_backbones
from jobs.flags import parse
from jobs.output import print_json, table
from slurm import commands
from slurm.profiles import load_profile


@dataclass(frozen=True)
class CacheFlags:
    """List stored features, or remove those that no queued or running job uses. They can always be computed again."""

    action: tyro.conf.Positional[Literal["list", "prune"]] = "list"
    """What to do."""
    cache: str | None = None
    """Folder of the feature store."""
    profile: str | None = None
    """The profile whose scratch folder holds it."""
    older_than: float = 0
    """prune: spare what was used within this many days."""
    json: bool = False
    """list: print JSON."""


def main(arguments: Sequence[str]) -> int:
    flags = parse(CacheFlags, "cache", arguments)
    cache = cache_folder(flags.cache, load_profile(flags.profile).scratch_folder())
    reservations, rows, freed = reserved_backbones(cache), [], 0
    for entry in entries(cache, commands.attempt_is_alive):
        about = entry.about
        users = sorted(
            {*entry.users, *(job for job, backbone in reservations.items() if backbone == about["backbone"])}
        )
        if flags.action == "prune" and not users and time.time() - entry.last_used >= flags.older_than * 86400:
            remove(entry)
            freed += entry.size
            continue
        rows.append(
            {
                "folder": str(entry.folder),
                "backbone": about["backbone"],
                "frozen_stages": about["frozen_stages"],
                "image_size": about["framing"]["size"],
                "bytes": entry.size,
                "last_used": time.strftime("%Y-%m-%d %H:%M", time.localtime(entry.last_used)),
                "used_by": ", ".join(users),
            }
        )
    if flags.json:
        print_json(rows)
        return 0
    if flags.action == "prune":
        print(f"Freed {byte_size(freed)}.")
    print(f"{as_text(str(cache))} holds {byte_size(sum(row['bytes'] for row in rows))} of features.")
    if rows:
        texts = [row | {"folder": Path(row["folder"]).name, "bytes": byte_size(row["bytes"])} for row in rows]
        print(table([[*rows[0]], *(list(row.values()) for row in texts)]))
    return 0
