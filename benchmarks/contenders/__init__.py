"""Each module's `compete(contest)` trains one detector, and yields (seconds of training, test mAP07) as it goes."""

import math
from collections.abc import Iterable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
import torchvision
from safetensors.torch import load_file
from torch import Tensor

from detector.data.records import Records
from detector.evaluation.detections import Detections
from detector.evaluation.metrics import detection_metrics
from detector.runtime.hardware import working_dtypes

IMAGE_SIZE = 320  # the square root of the area, which is what `auto` gives us on VOC
MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
SCORED_AT = (0.25, 0.5, 1.0)  # shares of the budget
_RATE = 1e-3


@dataclass(frozen=True)
class Contest:
    data: str
    train: Records
    test: Records
    weights: Path
    seconds: float
    folder: Path

    def score(self, found: Iterable[tuple[Tensor, Tensor, Tensor]]) -> float:
        """From each test image's boxes, scores and labels."""
        parts = [
            Detections(
                np.full(len(boxes), index), boxes.double().numpy(), scores.double().numpy(), labels.long().numpy()
            )
            for index, (boxes, scores, labels) in enumerate(found)
        ]
        return detection_metrics(Detections.joined(parts), self.test)["voc07_map"]


def resnet18(weights: Path) -> torchvision.models.ResNet:
    network = torchvision.models.resnet18(norm_layer=torchvision.ops.FrozenBatchNorm2d)
    network.load_state_dict(load_file(weights))
    return network.to(memory_format=torch.channels_last)


def mixed_precision(device: str = "cpu") -> AbstractContextManager:
    """Peers get the precision that our backbone does."""
    dtype, _ = working_dtypes("auto", torch.device(device))
    return nullcontext() if dtype == torch.float32 else torch.autocast(device, dtype)


def set_rate(optimiser: torch.optim.Optimizer, done: float) -> None:
    """A short warm-up, then a cosine that ends with the clock. `done` is the share of the budget that is spent."""
    optimiser.param_groups[0]["lr"] = _RATE * min(1, 0.01 + done / 0.02) * (1 + math.cos(math.pi * done)) / 2
