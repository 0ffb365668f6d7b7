"""From a task's candidates to final detections in the original images."""

import numpy as np
from torchvision.ops import batched_nms

from detector.config.settings import number
from detector.data.loading.batch import Batch
from detector.evaluation.detections import Detections
from detector.tasks.base import Candidates, Output
from detector.tasks.model import Model

NMS_IOU = 0.5
LEAST_SCORE = 1e-3


def nms(candidates: Candidates, most: int) -> Candidates:
    """One image's (K, ...) candidates after class-wise NMS, best first."""
    boxes, scores, labels = candidates
    real = (scores >= LEAST_SCORE) & (boxes[:, 2:] > boxes[:, :2]).all(dim=1)
    boxes, scores, labels = boxes[real], scores[real], labels[real]
    kept = batched_nms(boxes, scores, labels, NMS_IOU)[:most]
    return Candidates(boxes[kept], scores[kept], labels[kept])


def detect(model: Model, output: Output, batch: Batch, images: np.ndarray, sizes: np.ndarray) -> Detections:
    """The final detections in the original images, which have these numbers and sizes."""
    parts, candidates = [], [column.cpu() for column in model.task.candidates(output, batch)]
    for image, size, view, *columns in zip(images, sizes, batch.views, *candidates, strict=True):
        found = Candidates(*columns)
        found = found if model.task.skips_nms else nms(found, number(model.config.settings.max_detections))
        boxes = view.to_image(found.boxes.numpy()).clip(0, np.tile(size, 2))
        parts.append(Detections(np.full(len(boxes), image), boxes, found.scores.double().numpy(), found.labels.numpy()))
    return Detections.joined(parts)
