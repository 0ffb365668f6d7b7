"""`detector evaluate`."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import tyro

from detector.api import score_rank
from detector.config.settings import Compute, cache_folder, part
from detector.config.source import Source
from detector.data.dataset import open_dataset
from detector.data.formats.layout import split_name
from detector.evaluation.category_ids import Numbering
from detector.evaluation.checker import check_one_image
from detector.evaluation.results import score_file
from detector.inference.subject import Subject, data_notes, default_split, subject_of
from detector.runs.folder import RunFolder, model_file
from detector.runtime.context import RankContext
from detector.runtime.launch import launch
from detector.utils.errors import UserError
from detector.utils.files import as_text, beginning
from detector.utils.progress import say
from jobs.cluster.job import ClusterFlags, on_cluster
from jobs.cluster.one_off import prepare_one_off, send
from jobs.flags import parse
from jobs.output import metrics_text, print_json


@dataclass(frozen=True, kw_only=True)
class EvaluateFlags(ClusterFlags, Compute, Source):
    """Score a model, or another tool's detections."""

    run: tyro.conf.Positional[str | None] = None
    """A run folder or a model.safetensors."""
    detections: str | None = None
    """Instead of a model: VOC devkit files, COCO results, or the course checker's file. No images are needed."""
    split: str | None = None
    """By default `test`, or `val` where there is none."""
    keep_copies: bool = False
    """Score images that are copies of the model's training images too."""
    category_ids: Numbering = "auto"
    """What the ids in --detections are: those that the split declares, or its classes in order from 0 or from 1."""
    json: bool = False
    """Print JSON."""


def main(arguments: Sequence[str]) -> int:
    flags = parse(EvaluateFlags, "evaluate", arguments)
    if (flags.run is None) == (flags.detections is None):
        raise UserError("Name either a run to score, or --detections with --data.")
    if not (flags.run and flags.wants_slurm):
        flags.refuse_without_slurm()
    if flags.run is None:
        _show(_score_file(flags), flags.json)
        return 0
    model, run = model_file(flags.run).absolute(), RunFolder(flags.run)
    compute = run.with_its_cache(part(Compute, flags))
    submission = prepare_one_off("evaluate", flags.run, flags, flags.procs) if flags.wants_slurm else None
    compute = on_cluster(compute, submission) if submission else compute
    subject = subject_of(model, part(Source, flags), flags.split, compute)
    subject = subject.to_score(flags.keep_copies)
    say(f"Scoring the {subject.split} split: {len(subject.records)} images")
    work = partial(_rank, model, subject, compute, flags.json)
    if submission:
        return send(submission, work, flags)
    launch(work, flags.procs)
    return 0


def _rank(model: Path, subject: Subject, compute: Compute, as_json: bool, context: RankContext) -> None:
    metrics = score_rank(model, subject, compute, context)
    if context.rank == 0:
        _show(metrics, as_json)


def _score_file(flags: EvaluateFlags) -> dict[str, Any]:
    path = Path(str(flags.detections))
    if not path.exists():
        raise UserError(f"--detections: {path} does not exist.")
    if path.suffix.lower() == ".json" and re.search(b"region_predictions|gt_detections", beginning(path)):
        return check_one_image(path)
    cache = cache_folder(flags.cache)
    dataset = open_dataset(part(Source, flags), cache, with_images=False).usable(cache, check_images=False)
    split = split_name(flags.split or default_split(dataset))
    images = len(dataset.split(split, "--split"))
    say(f"Scoring the {split} split: {images} images")
    metrics = score_file(path, dataset, split, flags.category_ids)
    notes = [as_text(note) for note in metrics.pop("notes") + data_notes(dataset)]
    return {"split": split, "images": images, **metrics, "left_out_images": [], "notes": notes}


def _show(metrics: dict[str, Any], as_json: bool) -> None:
    if as_json:
        print_json(metrics)
    else:
        print(metrics_text(metrics))
