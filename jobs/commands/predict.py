"""`detector predict`."""

import dataclasses
import os
import sys
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Literal

import tyro

from detector.config.fields import setting
from detector.config.settings import Auto, Compute, Trust, part
from detector.config.source import Source
from detector.config.values import updated
from detector.data.images import is_image
from detector.data.walk import walk_files
from detector.inference.subject import Subject, subject_of
from detector.report.prediction_plan import PredictionPlan, ResultFormat, plan_predictions
from detector.runs.folder import RunFolder, model_file
from detector.runs.model_config import ModelConfig
from detector.runtime.context import RankContext
from detector.utils.errors import Stopped, UserError
from detector.utils.progress import progress, say
from jobs.cluster.job import ClusterFlags
from jobs.cluster.one_off import prepare_one_off, send
from jobs.flags import parse
from jobs.output import cell, notes_text, shown


@dataclass(frozen=True, kw_only=True)
class PredictFlags(ClusterFlags, Trust, Source):
    """Find objects in new images, or in a split of labelled data."""

    run: tyro.conf.Positional[str]
    """A run folder or a model.safetensors."""
    images: tyro.conf.Positional[tuple[str, ...]] = ()
    """Image files and folders."""
    split: str | None = None
    """Instead of images: this split of --data, or of the run's own data. By default the one that `evaluate` scores."""
    data_format: str = "auto"
    """Of --data, where its folder holds more than one format."""
    cache: str | None = None
    """Where generated or downloaded --data lives."""
    out: str | None = None
    """A folder for the results and the drawn images."""
    format: ResultFormat = "json"  # type: ignore[assignment]
    """Of the results under --out."""
    draw: bool = True
    """Draw the results on copies of the images under --out."""
    min_score: float | None = None
    """By default the threshold that was best on validation data; coco and voc results keep every score."""
    device: Literal["auto", "cpu", "cuda", "mps"] = "auto"
    """`auto` takes a GPU where there is one."""
    precision: Literal["auto", "fp32", "bf16", "fp16"] | None = None
    """By default fp32, the same on every machine; for a split, and for coco and voc, the `auto` of `evaluate`."""
    threads: int | Auto = setting("auto", limits=(1, 4096))
    """Compute threads. `auto` takes the CPUs that the process was given."""
    json: bool = False
    """Print JSON."""


def main(arguments: Sequence[str]) -> int:
    flags = parse(PredictFlags, "predict", arguments)
    model = model_file(flags.run).absolute()
    if flags.format != "json" and not flags.out:
        raise UserError(f"--format {flags.format} writes files: name their folder with --out.")
    if flags.min_score is not None and not 0 <= flags.min_score <= 1:
        raise UserError(f"--min-score is {flags.min_score}; it must be from 0 to 1.")
    config = ModelConfig.read(model, flags.trust_code)
    config.settings.require_trust()
    subject = _subject(flags, model) if flags.data or flags.split else None
    paths = list(dict.fromkeys(subject.records.paths.tolist())) if subject else _image_paths(flags)
    plan = None
    if flags.out:
        plan = plan_predictions(Path(flags.out), flags.format, flags.draw, paths, config, subject)
        if flags.format == "coco" and (unknown := [name for name in plan.classes if name not in plan.category_ids]):
            say(f"Note: left out of the results, as the data has no id for them: {', '.join(unknown)}")
    work = partial(_predict, flags, paths, plan, subject)
    if flags.wants_slurm:
        if flags.nodes > 1 or flags.gpus > 1:
            raise UserError("`predict` runs on one GPU. To use more, submit a job for each folder of images.")
        return send(prepare_one_off("predict", flags.run, flags, 1), work, flags)
    flags.refuse_without_slurm()
    return work(RankContext())


def _subject(flags: PredictFlags, model: Path) -> Subject:
    if flags.images:
        raise UserError("Name either images, or a split with --data and --split.")
    source = updated(
        dataclasses.replace(part(Source, flags), format="auto"), {"format": flags.data_format}, "--data-format"
    )
    compute = RunFolder(flags.run).with_its_cache(Compute(cache=flags.cache, trust_code=flags.trust_code))
    try:
        subject = subject_of(model, source, flags.split, compute)
    except UserError as error:  # here --format is that of the results
        raise UserError(str(error).replace("--format", "--data-format")) from None
    notes = [*subject.notes, *subject.data_notes]
    if copies := subject.copies.sum():
        notes.insert(
            0, f"{copies} images are copies of training images. `evaluate` scores them only with --keep-copies."
        )
    say(f"Predicting on the {subject.split} split: {len(subject.records)} images")
    if notes:
        say(notes_text(notes, "`detector evaluate --json`"))
    return subject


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
    return list({os.path.abspath(path): path for path in paths}.values())


def _predict(
    flags: PredictFlags, paths: list[str], plan: PredictionPlan | None, subject: Subject | None, context: RankContext
) -> int:
    from detector.inference.predictor import Detector, given_regions
    from detector.report.predictions import SCORING_FORMATS, JsonList, PredictionFolder, above, json_rows
    from detector.runtime.hardware import set_up
    from detector.tasks.model import Model

    model, is_for_scoring = Model.load(flags.run, flags.trust_code), flags.format in SCORING_FORMATS
    precision = flags.precision or ("auto" if subject or is_for_scoring else "fp32")
    detector = Detector(
        model, set_up(Compute(device=flags.device, precision=precision, threads=flags.threads), context)
    )
    min_score = detector.min_score if flags.min_score is None else flags.min_score
    least = 0 if is_for_scoring and flags.min_score is None else min_score
    regions = given_regions(subject.records, model) if subject else None
    unreadable, objects = [], 0

    def skip(error: UserError) -> None:
        unreadable.append(error)
        say(f"Skipped {error}")

    with ExitStack() as stack:
        folder = plan and stack.enter_context(PredictionFolder(plan, min_score, model.resize_policy.pixel_range))
        listing = stack.enter_context(JsonList(sys.stdout)) if flags.json else None
        advance = stack.enter_context(progress("Predicting", len(paths), show=bool(folder) or not sys.stdout.isatty()))
        for done, prediction in enumerate(detector.stream(paths, least, skip, regions), 1):
            if context.should_stop():
                raise Stopped
            sure = above(prediction, min_score)
            objects += len(sure.found)
            if folder:
                folder.add(prediction)
            if listing:
                listing.extend(json_rows(sure))
            elif not folder:
                for found in sure.found:
                    sides = (f"{side:.1f}" for side in found.box or ())
                    print(cell(sure.image), cell(found.label), cell(found.score), *sides, sep="\t")
            advance(done)
    where = f" Results are in {shown(flags.out)}" if flags.out else ""
    say(f"{objects} found in {len(paths) - len(unreadable)} images.{where}")
    return 2 if unreadable else 0
