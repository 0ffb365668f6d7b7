"""`detector convert`."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from detector.config.settings import cache_folder
from detector.config.source import Source
from detector.data.convert import convert
from detector.data.dataset import open_dataset
from detector.utils.errors import UserError
from detector.utils.progress import say
from jobs.flags import parse
from jobs.output import cell, print_json, shown, table

_MOST_NOTES_SHOWN = 20


@dataclass(frozen=True, kw_only=True)
class ConvertFlags(Source):
    """Write a data set in another format, with its splits and a copy of its images."""

    to: Literal["coco", "yolo", "voc"] | None = None
    """The format to write."""
    out: str | None = None
    """The folder to write to."""
    cache: str | None = None
    """Where image checks are remembered."""
    json: bool = False
    """Print JSON."""


def main(arguments: Sequence[str]) -> int:
    flags = parse(ConvertFlags, "convert", arguments)
    if not (flags.to and flags.out):
        raise UserError("Name the format and the folder to write, as in --to coco --out converted.")
    cache = cache_folder(flags.cache)
    dataset = open_dataset(flags, cache).usable(cache, check_images=False)
    notes = convert(dataset, flags.to, out := Path(flags.out).expanduser())
    notes += [f"{problem.file}: {problem.message}" for problem in dataset.problems]
    splits = {name: {"images": len(each), "objects": len(each.objects)} for name, each in dataset.splits.items()}
    if flags.json:
        print_json({"format": flags.to, "out": str(out.absolute()), "splits": splits, "notes": notes})
        return 0
    for note in notes[:_MOST_NOTES_SHOWN]:
        say(cell(f"note: {note}"))
    if len(notes) > _MOST_NOTES_SHOWN:
        say(f"and {len(notes) - _MOST_NOTES_SHOWN} more notes, which `detector inspect` lists")
    print(cell(f"Wrote {flags.to} to {shown(out)}"))
    print(table([["", "images", "objects"], *([name, *each.values()] for name, each in splits.items())]))
    return 0
