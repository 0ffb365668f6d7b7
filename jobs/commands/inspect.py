"""`detector inspect`."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from detector.config.settings import Settings, TrainConfig, Trust, cache_folder, part
from detector.config.source import Source
from detector.config.tasks import GridSettings, task_settings
from detector.config.values import with_values
from detector.data.dataset import Dataset, open_dataset
from detector.data.images import measure_pixel_range
from detector.data.survey import listing, survey, with_validation
from detector.data.training import chosen_classes
from detector.training.auto import resolved
from detector.utils.outputs import OutputFolder
from detector.utils.progress import say
from jobs.flags import parse
from jobs.output import cell, print_json, shown, table

_MOST_PROBLEMS_SHOWN = 100


@dataclass(frozen=True, kw_only=True)
class InspectFlags(Trust, TrainConfig, Source):
    """Show what is in a data set, and what is wrong with it. The learning settings shape the grid pictures."""

    out: str | None = None
    """A folder for pictures."""
    recipe: str | None = None
    """A TOML file of settings, or the name of a built-in one."""
    cache: str | None = None
    """Where image checks are remembered."""
    list: bool = False
    """Also list every image with its objects, and every file that was passed over."""
    json: bool = False
    """Print JSON."""


def main(arguments: Sequence[str]) -> int:
    flags = parse(InspectFlags, "inspect", arguments)
    cache = cache_folder(flags.cache)
    dataset = open_dataset(flags, cache)
    dataset = with_validation(dataset.usable(cache, check_images=True) if flags.skip_broken else dataset)
    found = survey(dataset, cache) | (listing(dataset) if flags.list else {})
    if flags.out:
        found |= _draw(dataset, flags, {problem["file"] for problem in found["problems"] if problem["fatal"]})
    if flags.json:
        print_json(found)
    else:
        print(_text(found))
    return 0


def _draw(dataset: Dataset, flags: InspectFlags, broken: set[str]) -> dict[str, Any]:
    from detector.report.data_pictures import GridViews, overview_pictures
    from detector.report.drawing import png_bytes
    from detector.runs.model_config import ModelConfig
    from detector.tasks.model import Model

    records = dataset.splits.get(flags.train_split) or next(iter(dataset.splits.values()), None)
    if records is not None:
        records = records[~np.isin(records.paths, [*broken, ""])].with_classes(chosen_classes(dataset, flags.classes))
    if records is None or not records.object_counts().any():
        say("No pictures: there is no readable image with an object.")
        return {}
    settings = resolved(Settings(**vars(part(TrainConfig, flags))), records)
    pixel_range = measure_pixel_range(records.paths.tolist())
    model = Model(ModelConfig(part(TrainConfig, settings), records.classes, pixel_range=pixel_range))
    views = GridViews(
        model, task_settings(with_values(settings, flags.task_values | settings.task_values), GridSettings), records
    )
    pictures = {
        f"{name}.png": picture
        for name, picture in (*overview_pictures(dataset, records, pixel_range), *views.pictures())
    }
    folder = OutputFolder(Path(str(flags.out)))
    folder.check(pictures)
    for name, picture in pictures.items():
        folder.write(name, png_bytes(picture))
    say(f"Pictures are in {shown(str(flags.out))}")
    return {"grid": dict(zip(("objects_without_cell", "objects"), views.objects_without_cell(), strict=True))}


def _text(found: dict[str, Any]) -> str:
    splits, problems = found["splits"], found["problems"]
    counts = [
        [key.replace("_", " "), *(each[key] for each in splits.values())]
        for key in ("images", "empty_images", "objects", "ignored_objects", "regions")
    ]
    sides = [
        [f"box side, {key}", *(f"{each['box_side'].get(key, 0):.0f} px" for each in splits.values())]
        for key in ("least", "median", "most")
    ]
    classes = [[f"  {name}", *(each["per_class"][name] for each in splits.values())] for name in found["classes"]]
    lines = [
        f"{found['format']} format, {len(classes)} classes",
        "",
        table([["", *splits], *(row for row in counts if any(row[1:])), *sides, *classes]),
        "",
    ]
    lines += _file_lines(found)
    if grid := found.get("grid"):
        lines.append(
            f"{grid['objects_without_cell']} of {grid['objects']} training objects lose every cell to another."
        )
    lines.append(
        f"Problems: {len(problems)}, of which {sum(each['fatal'] for each in problems)} stop training"
        if problems
        else "No problems."
    )
    lines += [
        cell(f"  {'error' if each['fatal'] else 'note'}: {each['file']}: {each['message']}")
        for each in problems[:_MOST_PROBLEMS_SHOWN]
    ]
    if len(problems) > _MOST_PROBLEMS_SHOWN:
        lines.append("  --json lists them all.")
    return "\n".join(lines)


def _file_lines(found: dict[str, Any]) -> list[str]:
    files = found["files"]
    lines = [f"{each['split']}: {each['image']}: {len(each['objects'])} objects" for each in found.get("images", ())]
    lines.append(f"Files: {files['used']} used, {files['passed_over']} passed over")
    lines += [f"  {each['count']}: {each['reason']}, such as {each['example']}" for each in files["reasons"]]
    lines += [f"  {each['file']}: {each['reason']}" for each in found.get("passed_over", ())]
    return [cell(line) for line in lines]
