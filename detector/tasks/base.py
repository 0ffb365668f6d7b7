"""What the loop, the store and the commands need from a task."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from detector.config.settings import TrainConfig
from detector.data.loading.dataset import Batch
from detector.data.records import NOTHING, Boxes, Records
from detector.data.transforms.views import ResizePolicy
from detector.evaluation.detections import Detections
from detector.evaluation.matching import Matches
from detector.evaluation.metrics import detection_metrics
from detector.model.layers import Maps

Output = dict[str, Tensor]
Matcher = Callable[[Detections, Boxes], Matches]


@dataclass(frozen=True)
class InputSpec:
    """What a task wants from the backbone."""

    fit: Literal["whole", "square", "center", "regions"]
    maps: int | None = None  # None is the backbone's usual number
    pooled: bool = False


class LossNormalizers(NamedTuple):
    """The contents of a whole step, summed over all ranks and passes, and at least 1. Losses are divided by these."""

    images: int
    objects: int
    regions: int


class Candidates(NamedTuple):
    """Scored guesses before NMS, in the pixels of the views. A score of 0 marks an empty row."""

    boxes: Tensor  # (B, K, 4)
    scores: Tensor  # (B, K)
    labels: Tensor  # (B, K)


class Judged(NamedTuple):
    """Detections set against what the task counts as the truth."""

    truth: Boxes
    matches: Matches


@dataclass(frozen=True)
class PrepareContext:
    """What a task may use to add to the records before training or prediction."""

    cache: Path
    digests: list[str]  # of the records' images
    share: Callable[
        [str, Callable[[int], None], list[int]], None
    ]  # (title, work, items): done once, by all ranks together


class Task(nn.Module, ABC):
    """A head with its targets, loss, decoding and metrics."""

    primary_metric: ClassVar[str] = "voc07_map"  # the metric that chooses the best model; higher is better
    has_boxes: ClassVar[bool] = True
    one_each: ClassVar[bool] = False  # every candidate is an answer, with no NMS
    confusion_unit: ClassVar[str] = "images"  # what its confusion matrix counts
    column_titles: ClassVar[dict[str, str]] = {}  # for per-class figures that mean something of its own
    noise = 0  # uniform draws that a training sample brings along

    def __init__(self, settings: TrainConfig, classes: int, maps: Maps) -> None:
        super().__init__()
        self.settings, self.classes = settings, classes

    @classmethod
    def input_spec(cls, settings: TrainConfig) -> InputSpec:
        return InputSpec("center" if settings.center_crop else "whole")

    def chosen(self, records: Records) -> np.ndarray:
        """(N,) which images the task learns from and is scored on."""
        return np.ones(len(records), bool)

    def prepared(self, records: Records, context: PrepareContext) -> Records:
        """The records with whatever else the task's batches need."""
        return records

    def regions_of(self, pixels: np.ndarray, size: tuple[int, int]) -> np.ndarray:
        """(R, 4) regions for a new image of this size, whose pixels may be smaller."""
        return np.zeros((0, 4))

    @abstractmethod
    def forward(self, maps: list[Tensor], batch: Batch) -> Output:
        """Raw predictions. Every parameter takes part, whatever the batch holds."""

    @abstractmethod
    def losses(
        self, output: Output, batch: Batch, normalizers: LossNormalizers
    ) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
        """This batch's share of each loss term, and counts that add up over batches; one of them is `confusion`."""

    @abstractmethod
    def candidates(self, output: Output, batch: Batch) -> Candidates: ...

    def summary(self, counts: dict[str, Tensor]) -> dict[str, float | None]:
        """Metrics that follow from the summed counts."""
        return {}

    def metrics(
        self, detections: Detections, records: Records, resize_policy: ResizePolicy, min_score: float | None
    ) -> dict[str, Any]:
        """Metrics of a whole split. Without `min_score`, as during training, choose one and skip what is slow."""
        return detection_metrics(detections, records, with_coco=min_score is not None, min_score=min_score)

    def targets(self, batch: Batch) -> dict[str, Tensor]:
        """What the head should say, for use outside the toolkit. By default padded rows of objects, in view pixels."""
        return {
            "labels": torch.where(batch.counted, batch.labels, NOTHING),
            "boxes": batch.boxes * batch.counted[..., None],
        }

    def judge(self, detections: Detections, records: Records, resize_policy: ResizePolicy, match: Matcher) -> Judged:
        """For pictures and curves."""
        return Judged(records.objects, match(detections, records.objects))

    def confusion(self, true: Tensor, predicted: Tensor, counted: Tensor) -> Tensor:
        """(C + 1, C + 1) counts, true class by row. Label -1, nothing, comes first."""
        size = self.classes + 1
        places = ((true.clamp(min=-1) + 1) * size + predicted + 1).flatten()
        return (
            torch.zeros(size * size, device=true.device)
            .index_add_(0, places, counted.flatten().float())
            .view(size, size)
        )


def ratio(part: Tensor, whole: Tensor) -> float | None:
    return float(part / whole) if whole else None
