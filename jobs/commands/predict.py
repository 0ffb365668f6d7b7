"""`detector predict`."""

import os
import sys
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Literal

import tyro

from detector.config.settings import Compute
from detector.data.images import is_image
from detector.data.walk import walk_files
from detector.runs.folder import model_file
from detector.runtime.launch import RankContext
from detector.utils.errors import UserError
from detector.utils.progress import progress, say
from jobs.cluster.job import ClusterFlags
from jobs.cluster.one_off import prepare_one_off, send
from jobs.flags import parse
from jobs.output import cell, shown


@dataclass(frozen=True, kw_only=True)
class PredictFlags(ClusterFlags):
    """Find objects in new images."""

    run: tyro.conf.Positional[str]
    """A run folder or a model.safetensors."""
    images: tyro.conf.Positional[tuple[str, ...]]
    """Image files and folders."""
    out: str | None = None
    """A folder for the results and the drawn images."""
    format: Literal["json", "coco", "voc", "yolo"] = "json"
    """Of the results under --out."""
    draw: bool = True
    """Draw the results on copies of the images under --out."""
    min_score: float | None = None
    """By default the threshold that was best on validation data."""
    device: Literal["auto", "cpu", "cuda", "mps"] = "auto"
    """`auto` takes a GPU where there is one."""
    precision: Literal["auto", "fp32", "bf16", "fp16"] = "fp32"
    """fp32 gives the same answer on every machine; `auto` is faster."""
    json: bool = False
    """Print JSON."""


def main(arguments: Sequence[str]) -> int:
    flags = parse(PredictFlags, "predict", arguments)
    model_file(flags.run)
    if flags.format != "json" and not flags.out:
        raise UserError(f"--format {flags.format} writes files: name their folder with --out.")
    if flags.min_score is not None and not 0 <= flags.min_score <= 1:
        raise UserError(f"--min-score is {flags.min_score}; it must be from 0 to 1.")
    work = partial(_predict, flags, _image_paths(flags))
    if flags.wants_slurm:
        if flags.nodes > 1 or flags.gpus > 1:
            raise UserError("`predict` runs on one GPU. To use more, submit a job for each folder of images.")
        return send(prepare_one_off("predict", flags.run, flags, 1), work, flags)
    flags.refuse_without_slurm()
    return work(RankContext())


def _image_paths(flags: PredictFlags) -> list[str]:
    paths: list[str] = []
    for name in flags.images:
        if os.path.isdir(name):
            paths += filter(is_image, walk_files(Path(name)))
        elif os.path.exists(name):
            paths.append(name)
        else:
            raise UserError(f"{name} does not exist. Name image files or folders.")
    if not paths:
        raise UserError(
            f"Found no images in {' '.join(flags.images) or 'the command'}. Name image files or folders after the run."
        )
    return list(dict.fromkeys(paths))


def _predict(flags: PredictFlags, paths: list[str], context: RankContext) -> int:
    from detector.inference.predictor import Detector
    from detector.report.predictions import JsonList, PredictionFolder, json_rows
    from detector.tasks.model import Model
    from detector.utils.errors import Stopped

    detector = Detector(Model.load(flags.run), Compute(device=flags.device, precision=flags.precision), context)
    unreadable, objects = [], 0

    def skip(error: UserError) -> None:
        unreadable.append(error)
        say(f"Skipped {error}")

    with ExitStack() as stack:
        folder = flags.out and stack.enter_context(
            PredictionFolder(Path(flags.out), flags.format, flags.draw, paths, detector.model)
        )
        listing = stack.enter_context(JsonList(sys.stdout)) if flags.json else None
        advance = stack.enter_context(progress("Predicting", len(paths), show=bool(folder) or not sys.stdout.isatty()))
        for done, prediction in enumerate(detector.stream(paths, flags.min_score, skip), 1):
            if context.should_stop():
                raise Stopped
            objects += len(prediction.found)
            if folder:
                folder.add(prediction)
            if listing:
                listing.extend(json_rows(prediction))
            elif not folder:
                for found in prediction.found:
                    print(
                        cell(prediction.image),
                        cell(found.label),
                        cell(found.score),
                        *(f"{side:.1f}" for side in found.box or ()),
                        sep="\t",
                    )
            advance(done)
    where = f" Results are in {shown(flags.out)}" if flags.out else ""
    say(f"{objects} found in {len(paths) - len(unreadable)} images.{where}")
    return 2 if unreadable else 0
