"""What a run tells as it goes: its log, history.json and TensorBoard. Only the rank with the run's writer writes."""

import json
from collections.abc import Sequence

from torch import Tensor

from detector.report.confusion import draw_confusion
from detector.report.drawing import captioned
from detector.report.review import Review
from detector.runtime.runtime import Runtime
from detector.training.state import TrainState
from detector.training.tensorboard import EventWriter
from detector.utils.files import write_file
from detector.utils.progress import duration

_SAMPLE_PICTURES = 6
_TITLES = {"coco_ap50": "mAP50", "coco_ap": "COCO AP"}


class RunLogger:
    def __init__(self, runtime: Runtime, step: int, event_sizes: dict[str, int]) -> None:
        """Go on after `step`, at which the event files had these sizes."""
        self._runtime, self._events = runtime, None
        if runtime.writer:
            self._events = EventWriter(runtime.writer.run.tensorboard, step, event_sizes)
            runtime.callback(self._events.close)

    def event_sizes(self) -> dict[str, int]:
        return self._events.sizes() if self._events else {}

    def log_steps(self, step: int, losses: dict[str, float], rates: dict[str, float], images_per_second: float) -> None:
        if self._events:
            self._events.scalars("train_loss", {"total": sum(losses.values()), **losses}, step)
            self._events.scalars("learning_rate", rates, step)
            self._events.scalars("speed", {"images_per_second": images_per_second}, step)

    def log_epoch(
        self, state: TrainState, epochs: int, metric: str, confusions: dict[str, Tensor], classes: Sequence[str]
    ) -> None:
        """The epoch that has just been added to `state`."""
        runtime, figures = self._runtime, state.epochs[-1]
        if not (runtime.writer and self._events):
            return
        for group in ("val_loss", "train", "val"):
            self._events.scalars(group, figures[group], state.step)
        for split, counts in confusions.items():
            picture = draw_confusion(counts.numpy(), classes, f"{split}, epoch {figures['epoch']}")
            self._events.picture(f"confusion/{split}", picture, state.step)
        ranks = runtime.comm.size
        history = {
            "epochs": state.epochs,
            "best_epoch": state.best_epoch,
            "confusion": {split: counts.long().tolist() for split, counts in state.best_confusions.items()},
            "hardware": f"{runtime.hardware}, {ranks} rank{'s' if ranks > 1 else ''}",
        }
        runtime.writer.confirm()
        write_file(runtime.writer.run.history, json.dumps(history))
        scores = {_TITLES.get(key, key): figures["val"][key] for key in (*_TITLES, metric) if key in figures["val"]}
        shown = ", ".join(f"{title} {score or 0:.3f}" for title, score in scores.items())
        best = " (chosen)" if state.best_epoch == figures["epoch"] else ""
        runtime.say(
            f"Epoch {figures['epoch']}/{epochs}: loss {figures['train_loss']['total']:.3f}, "
            f"validation loss {figures['val_loss']['total']:.3f}, {shown}{best}, "
            f"{duration(state.seconds)}"
        )

    def log_review(self, review: Review, step: int) -> None:
        """Sample detections and precision-recall curves of the chosen model."""
        assert self._events
        for index in review.samples(_SAMPLE_PICTURES):
            picture = review.picture(index)
            self._events.picture(f"detections/{picture.name}", captioned(picture.image, picture.caption), step)
        for name, (scores, correct, positives) in review.rankings().items():
            self._events.precision_recall(f"precision_recall/{name}", scores, correct, positives, step)
