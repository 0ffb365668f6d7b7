"""What a run writes down as it goes. Every rank keeps the same record; only rank 0 writes."""

import json
import time
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from detector.config.settings import Settings
from detector.inference.scoring import MetricSums, Scored
from detector.report.confusion import draw_confusion
from detector.report.drawing import captioned
from detector.report.review import Review
from detector.runs.folder import RunFolder
from detector.runtime.runtime import Runtime
from detector.tasks.model import Model
from detector.training.checkpoints import save_checkpoint
from detector.training.tensorboard import Board
from detector.utils.files import write_file
from detector.utils.lease import Lease
from detector.utils.progress import duration

_SAMPLE_PICTURES = 6


@dataclass
class Progress:
    """Where a run stands, apart from its weights and optimiser."""

    step: int = 0
    last_loss: float = 0.0
    seconds: float = 0.0  # over all attempts
    tally: MetricSums = field(default_factory=dict)  # of the epoch under way
    epochs: list[dict[str, Any]] = field(default_factory=list)  # the figures of each finished one
    best_epoch: int = 0  # from 1
    best_weights: dict[str, Tensor] = field(default_factory=dict)
    best_confusions: dict[str, Tensor] = field(default_factory=dict)


class Journal:
    def __init__(self, run: RunFolder, settings: Settings, runtime: Runtime, lease: Lease | None) -> None:
        self.run, self.settings, self.runtime, self.lease = run, settings, runtime, lease
        self.board: Board | None = None
        self.inputs = ""  # a digest of the images and frozen weights
        self._clock = self._saved_at = time.monotonic()
        self._saved_place = (0, 0)

    def open(self, progress: Progress, extent: dict[str, int]) -> None:
        """Go on from a checkpoint, at which the event files had this extent."""
        self._saved_at, self._saved_place = time.monotonic(), (progress.step, len(progress.epochs))
        if self.lease:
            self.board = Board(self.run.tensorboard, progress.step, extent)
            self.runtime.callback(self.board.close)

    def count_time(self, progress: Progress) -> None:
        progress.seconds, self._clock = progress.seconds + time.monotonic() - self._clock, time.monotonic()

    def checkpoint_is_due(self) -> bool:
        return bool(self.lease) and time.monotonic() - self._saved_at >= self.settings.checkpoint_seconds

    def save_checkpoint(self, progress: Progress, learner: dict[str, Any]) -> None:
        self.count_time(progress)
        if self.lease and self.board:
            self.lease.confirm()
            state = {
                "progress": vars(progress),
                "learner": learner,
                "events": self.board.extent(),
                "inputs": self.inputs,
            }
            save_checkpoint(self.run.checkpoints, state, progress.step, len(progress.epochs))
            self.runtime.publish(
                step=progress.step, advanced=(progress.step, len(progress.epochs)) != self._saved_place
            )
        self._saved_place = (progress.step, len(progress.epochs))
        self._saved_at = time.monotonic()

    def log_steps(self, step: int, losses: dict[str, float], rates: dict[str, float], images_per_second: float) -> None:
        if self.board:
            self.board.scalars("train_loss", {"total": sum(losses.values()), **losses}, step)
            self.board.scalars("learning_rate", rates, step)
            self.board.scalars("speed", {"images_per_second": images_per_second}, step)

    def log_epoch(
        self,
        progress: Progress,
        model: Model,
        train_losses: dict[str, float],
        scored: Scored,
        metrics: dict[str, Any],
    ) -> None:
        """Close an epoch: record its figures, and save the model if it is the best so far."""
        self.count_time(progress)
        epoch, score = len(progress.epochs) + 1, metrics[model.task.primary_metric] or 0.0
        figures: dict[str, Any] = {
            "epoch": epoch,
            "step": progress.step,
            "score": score,
            "seconds": progress.seconds,
            "last_loss": progress.last_loss,
            "train_loss": {"total": sum(train_losses.values()), **train_losses},
            "val_loss": {"total": sum(scored.losses.values()), **scored.losses},
            "train": model.task.summary(progress.tally),
            "val": {name: value for name, value in metrics.items() if name != "per_class"},
        }
        confusions = {"train": progress.tally["confusion"], "val": scored.counts["confusion"]}
        is_best = all(score >= earlier["score"] for earlier in progress.epochs)
        progress.epochs.append(figures)
        progress.tally = {}
        if is_best:
            progress.best_epoch, progress.best_weights, progress.best_confusions = (
                epoch,
                model.trained_state(),
                confusions,
            )
        if not (self.lease and self.board):
            return
        for group in ("val_loss", "train", "val"):
            self.board.scalars(group, figures[group], progress.step)
        for split, counts in confusions.items():
            picture = draw_confusion(counts.numpy(), model.classes, f"{split}, epoch {epoch}")
            self.board.picture(f"confusion/{split}", picture, progress.step)
        self.lease.confirm()
        if is_best:
            model.save(self.run.model, metrics["min_score"])
        self._write_history(progress)
        self.runtime.say(
            f"Epoch {epoch}/{self.settings.epochs}: loss {figures['train_loss']['total']:.3f}, "
            f"validation loss {figures['val_loss']['total']:.3f}, "
            f"{model.task.primary_metric} {score:.3f}{' (best)' * is_best}, "
            f"{duration(progress.seconds)}"
        )

    def _write_history(self, progress: Progress) -> None:
        ranks = self.runtime.comm.size
        history = {
            "epochs": progress.epochs,
            "best_epoch": progress.best_epoch,
            "confusion": {split: counts.long().tolist() for split, counts in progress.best_confusions.items()},
            "hardware": f"{self.runtime.hardware}, {ranks} rank{'s' * (ranks > 1)}",
        }
        write_file(self.run.history, json.dumps(history))

    def log_review(self, review: Review, step: int) -> None:
        """Sample detections and precision-recall curves of the chosen model."""
        assert self.board
        for index in review.samples(_SAMPLE_PICTURES):
            picture = review.picture(index)
            self.board.picture(f"detections/{picture.name}", captioned(picture.image, picture.caption), step)
        for name, (scores, correct, positives) in review.rankings().items():
            self.board.precision_recall(f"precision_recall/{name}", scores, correct, positives, step)
