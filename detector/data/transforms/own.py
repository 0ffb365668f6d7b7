"""The user's own augmentation, called as a transform of torchvision's is."""

import dataclasses

import numpy as np
import torch
from torch import Tensor
from torchvision import tv_tensors
from torchvision.transforms.v2 import functional

from detector.config.code import Code
from detector.data.records import Boxes
from detector.runtime.seeding import seeded
from detector.utils.errors import UserError


def augmented(code: Code, pixels: Tensor, objects: Boxes, seed: int) -> tuple[Tensor, Boxes]:
    """(3, H, W) uint8 pixels and the objects in them, after the user's function and back at that size."""
    augment, (height, width) = code.load(), pixels.shape[1:]
    target = {
        "boxes": tv_tensors.BoundingBoxes(
            objects.xyxy, format="XYXY", canvas_size=(height, width), dtype=torch.float32
        ),
        # One column says both, so that a transform that drops boxes keeps it in step.
        "labels": torch.from_numpy(np.where(objects.ignored, -1 - objects.label, objects.label)),
    }
    try:
        with seeded(seed):
            image, target = augment(tv_tensors.Image(pixels), target)
        boxes, labels = np.asarray(target["boxes"], float).reshape(-1, 4), np.asarray(target["labels"], np.int64)
    except Exception as error:
        raise code.failure(error, "failed; it must take and return (image, target)") from None
    if not (isinstance(image, Tensor) and image.dtype == torch.uint8 and image.ndim == 3 and len(image) == 3):
        raise UserError(f"--augment {code.spec} must return a uint8 image of shape (3, H, W). Do not normalise it.")
    if labels.shape != boxes.shape[:1]:
        raise UserError(f"--augment {code.spec} returned {len(boxes)} boxes and {labels.size} labels.")
    boxes = boxes * np.tile([width / image.shape[2], height / image.shape[1]], 2)
    moved = Boxes.of(np.zeros(len(boxes)), boxes, np.where(labels < 0, -1 - labels, labels))
    return functional.resize(image.as_subclass(Tensor), [height, width]), dataclasses.replace(moved, ignored=labels < 0)
