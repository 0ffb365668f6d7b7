"""Scoring a saved model on a split."""

from pathlib import Path
from typing import Any

from detector.data.records import Records, positions
from detector.errors import Stopped, UserError
from detector.model.network import FrozenPart, Model
from detector.report.review import Review
from detector.settings import Compute
from detector.training.features import make_samples
from detector.training.launch import Seat
from detector.training.scoring import metrics_of, run_over
from detector.training.session import Session


def evaluate_saved(path: str | Path, records: Records, settings: Compute, seat: Seat) -> tuple[Review, dict[str, Any]]:
    """Every rank calls this. Returns what the model found, and its metrics."""
    with Session(settings, seat) as session:
        model = Model.load(path).to(session.device)
        unknown = [
            name for name, at in zip(records.classes, positions(records.classes, model.classes), strict=True) if at < 0
        ]
        if unknown and len(unknown) == len(records.classes):
            raise UserError(
                f"--data: the model knows none of its classes. The model's are: {', '.join(model.classes)}."
            )
        if unknown:
            session.say(f"Left out, as the model does not know them: {', '.join(unknown)}")
        frozen, min_score = (
            FrozenPart(model, session.hardware.backbone_dtype, session.device),
            model.blueprint.min_score,
        )
        (samples,) = make_samples([records.with_classes(model.classes)], frozen, session)
        scored = run_over(samples, frozen, session, show=True)
        if scored is None:
            raise Stopped
        metrics = session.world.from_main(lambda: metrics_of(scored, samples, model, min_score))
        return Review(model, samples.records, scored.detections, min_score), {"images": len(samples), **metrics}
