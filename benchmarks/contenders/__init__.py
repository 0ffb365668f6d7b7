"""Each module's `compete(contest)` trains one detector, and yields (seconds of training, test mAP07) as it goes."""

from collections.abc import Iterable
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

IMAGE_SIZE = 320  # the square root of the area, which is what `auto` gives us on VOC
MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
SCORED_AT = (0.25, 0.5, 1.0)  # shares of the budget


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
        return detection_metrics(Detections.joined(parts), self.test, with_coco=False)["voc07_map"]


def resnet18(weights: Path) -> torchvision.models.ResNet:
    network = torchvision.models.resnet18(norm_layer=torchvision.ops.FrozenBatchNorm2d)
    network.load_state_dict(load_file(weights))
    return network.to(memory_format=torch.channels_last)


def mixed_precision(device: str = "cpu") -> torch.autocast:
    """Peers get bf16 wherever our backbone does."""
    return torch.autocast(device, torch.bfloat16, enabled=device == "cuda" or torch.cpu._is_avx512_bf16_supported())
