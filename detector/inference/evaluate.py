"""Scoring a saved model on a split."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from detector.config.settings import Compute
from detector.data.records import Records, positions
from detector.evaluation.detections import Detections
from detector.features.fill import make_datasets
from detector.features.frozen import FrozenBackbone
from detector.inference.scoring import metrics_of, run_over
from detector.inference.subject import Subject
from detector.runtime.context import RankContext
from detector.runtime.runtime import Runtime
from detector.tasks.model import Model
from detector.utils.errors import Stopped, UserError
from detector.utils.files import as_text


class Evaluation(NamedTuple):
    """What a model found in a split."""

    model: Model
    records: Records
    detections: Detections
    min_score: float


def evaluate_saved(
    path: str | Path, records: Records, settings: Compute, context: RankContext
) -> tuple[Evaluation, dict[str, Any]]:
    """Every rank calls this. Returns what the model found, and its metrics."""
    with Runtime(settings, context) as runtime:
        model = Model.load(path, settings.trust_code).to(runtime.device)
        unknown = [
            name for name, at in zip(records.classes, positions(records.classes, model.classes), strict=True) if at < 0
        ]
        if unknown and len(unknown) == len(records.classes):
            raise UserError(
                f"--data: the model knows none of its classes. The model's are: {', '.join(model.classes)}."
            )
        frozen, min_score = (
            FrozenBackbone(model, runtime.hardware.backbone_dtype, runtime.device),
            model.config.min_score,
        )
        (dataset,) = make_datasets([records.with_classes(model.classes)], frozen, runtime)
        scored = run_over(dataset, frozen, runtime, show=True)
        if scored is None:
            raise Stopped
        metrics = runtime.comm.from_main(lambda: metrics_of(scored, dataset, model, min_score))
        notes = [f"Left out, as the model does not know them: {', '.join(unknown)}"] if unknown else []
        if unused := len(records) - len(dataset):
            notes.append(f"The {model.config.settings.task} task cannot use {unused} of the {len(records)} images.")
        metrics = {"images": len(dataset), **metrics, "left_out_classes": unknown, "notes": notes + runtime.notes}
        return Evaluation(model, dataset.records, scored.detections, min_score), metrics


def evaluate_subject(
    path: Path, subject: Subject, settings: Compute, context: RankContext
) -> tuple[Evaluation, dict[str, Any]]:
    """As `evaluate_saved`, with all that there is to say about the images, the data and the model's own data."""
    evaluation, metrics = evaluate_saved(path, subject.records, settings, context)
    notes = with_training_notes([*subject.notes, *metrics.pop("notes"), *subject.data_notes], evaluation.model)
    return evaluation, {
        "split": subject.split,
        **metrics,
        "left_out_images": list(subject.left_out_images),
        "notes": notes,
    }


def with_training_notes(notes: Sequence[str], model: Model) -> list[str]:
    """Each note once, followed by those on the model's training data."""
    said = dict.fromkeys(map(as_text, notes))
    inherited = [f"In training: {note}" for note in map(as_text, model.config.notes) if note not in said]
    return list(said | dict.fromkeys(inherited))
