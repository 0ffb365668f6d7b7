"""The contract between a task and the rest of the toolkit."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from detector.config.settings import TrainConfig
from detector.data.loading.batch import Batch
from detector.data.records import NOTHING, Boxes, Records
from detector.data.transforms.views import ResizePolicy
from detector.evaluation.detections import Detections
from detector.evaluation.matching import Matches
from detector.evaluation.metrics import detection_metrics
from detector.model.layers import Maps
from detector.utils.errors import UserError

Output = dict[str, Tensor]
DETECTION_METRICS = ("coco_ap", "coco_ap50", "coco_ap75", "voc07_map", "voc_map", "image_map_at_10", "mean_iou")
MetricSums = dict[str, Tensor]  # losses or counts by name, which add up over batches and ranks
Matcher = Callable[[Detections, Boxes], Matches]


@dataclass(frozen=True)
class InputSpec:
    """What a task wants from the backbone."""

    fit: Literal["whole", "square", "center", "regions"]  # see ResizePolicy
    maps: int | None = None  # None is the backbone's usual number
    pooled: bool = False  # each map is averaged to 1 x 1
    blocks: int = 2  # a transformer's usual number of maps, from every third block


class LossNormalizers(NamedTuple):
    """What losses are divided by: counts over all ranks and microbatches of a step, each at least 1."""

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
    pixel_range: tuple[float, float] | None
    # share(title, work, items) calls work(item) once for each item, on any one rank.
    share: Callable[[str, Callable[[int], None], list[int]], None]


class Task(nn.Module, ABC):
    """A head with its targets, loss, decoding and metrics.

    Training, scoring, prediction, the report and the export use nothing of a task but what is named here. A subclass
    must give `forward`, `losses` and `candidates`; the defaults of the rest suit a detector.
    """

    Settings: ClassVar[type[TrainConfig]] = TrainConfig  # its fields become flags, recipe keys and sweep axes
    primary_metric = "coco_ap"  # the key of `metrics` that chooses the epoch, unless --select-by; higher is better
    metric_names: ClassVar[tuple[str, ...]] = ()  # if given, any other --select-by is refused before training
    has_boxes: ClassVar[bool] = True
    skips_nms: ClassVar[bool] = False  # every candidate is an answer
    confusion_unit: ClassVar[str] = "images"  # what its confusion matrix counts
    column_titles: ClassVar[dict[str, str]] = {}  # the report's headings for per-class figures of its own
    noise = 0  # how many uniform draws each training sample brings along, in `Batch.noise`
    takes_regions = False  # it reads `Batch.regions`, which `prepared` and `regions_of` supply

    def __init__(self, settings: Any, classes: int, maps: Maps) -> None:
        """`settings` is an instance of `Settings`, and `classes` their number."""
        super().__init__()
        self.settings, self.classes = settings, classes
        if (metric := settings.select_by) != "auto":
            if self.metric_names and metric not in self.metric_names:
                raise UserError(f"--select-by is {metric!r}; choose one of {', '.join(self.metric_names)}.")
            self.primary_metric = metric

    @classmethod
    def input_spec(cls, settings: Any) -> InputSpec:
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
        """Raw predictions, from the backbone's (B, C, H, W) maps, finest first."""

    @abstractmethod
    def losses(self, output: Output, batch: Batch, normalizers: LossNormalizers) -> tuple[MetricSums, MetricSums]:
        """This batch's share of each loss term, and any counts that add up over batches.

        A count named `confusion`, from the method of that name, is drawn in TensorBoard and the report.
        """

    @abstractmethod
    def candidates(self, output: Output, batch: Batch) -> Candidates:
        """The decoded predictions."""

    def summary(self, counts: MetricSums) -> dict[str, float | None]:
        """Metrics that follow from the counts, summed over an epoch or a split."""
        return {}

    def metrics(
        self, detections: Detections, records: Records, resize_policy: ResizePolicy, min_score: float | None
    ) -> dict[str, Any]:
        """Of a whole split: `primary_metric`, `min_score`, `per_class` (figures by class name) and any others.

        Without `min_score`, as during training, choose the best threshold here.
        """
        return detection_metrics(detections, records, min_score=min_score)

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
