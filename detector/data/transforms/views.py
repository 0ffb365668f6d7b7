"""How an image becomes a backbone's input, and how boxes go there and back."""

import math
from dataclasses import dataclass
from typing import Literal

import numpy as np

ASPECT_STEP = 4 / 3  # a few shapes serve all images, so that they batch without padding
MOST_ASPECT_STEPS = 5


# An orientation is a sum of these. They are applied from the last to the first.
MIRRORED, UPSIDE_DOWN, TRANSPOSED = 1, 2, 4


def orientations(flip: bool, vertical_flip: bool, quarter_turns: bool) -> list[int]:
    """All that these moves lead to, the upright one first."""
    if quarter_turns:
        turns = [0, TRANSPOSED | MIRRORED, MIRRORED | UPSIDE_DOWN, TRANSPOSED | UPSIDE_DOWN]
        return list(range(8)) if flip or vertical_flip else turns
    return sorted({across | down for across in (0, MIRRORED * flip) for down in (0, UPSIDE_DOWN * vertical_flip)})


@dataclass(frozen=True)
class View:
    """A window of the original image, resized and perhaps flipped or turned, so that it has `shape`."""

    window: tuple[float, float, float, float]
    shape: tuple[int, int]  # height, width
    orientation: int = 0

    @property
    def upright(self) -> "View":
        return View(self.window, self.shape[::-1] if self.orientation & TRANSPOSED else self.shape)

    @property
    def scale(self) -> np.ndarray:
        (x0, y0, x1, y1), (height, width) = self.window, self.upright.shape
        return np.array([width / (x1 - x0), height / (y1 - y0)] * 2)

    def from_image(self, boxes: np.ndarray) -> np.ndarray:
        return self._flip(self._transpose((boxes - self.window[:2] * 2) * self.scale))

    def to_image(self, boxes: np.ndarray) -> np.ndarray:
        return self._transpose(self._flip(boxes)) / self.scale + self.window[:2] * 2

    def clip(self, boxes: np.ndarray) -> np.ndarray:
        return boxes.clip(0, self.shape[::-1] * 2)

    def _transpose(self, boxes: np.ndarray) -> np.ndarray:
        return boxes[..., [1, 0, 3, 2]] if self.orientation & TRANSPOSED else boxes

    def _flip(self, boxes: np.ndarray) -> np.ndarray:
        if self.orientation & MIRRORED:
            boxes = boxes[..., [2, 1, 0, 3]] * (-1, 1, -1, 1) + (self.shape[1], 0, self.shape[1], 0)
        if self.orientation & UPSIDE_DOWN:
            boxes = boxes[..., [0, 3, 2, 1]] * (1, -1, 1, -1) + (0, self.shape[0], 0, self.shape[0])
        return boxes


@dataclass(frozen=True)
class ResizePolicy:
    """The rule that gives each image its view."""

    # whole: all of it, about in its own proportions. square: all of it, squashed. center: a square from its middle.
    # regions: each of its regions, squashed to a square.
    fit: Literal["whole", "square", "center", "regions"]
    size: int
    multiple: int  # each side is a multiple of this
    crop_share: float = 1.0  # of the shorter side, for `center`
    pixel_range: tuple[float, float] | None = None  # what becomes black and white in images of more than 8 bits

    def shape(self, width: int, height: int) -> tuple[int, int]:
        steps = round(math.log(width / height, ASPECT_STEP)) if self.fit == "whole" else 0
        stretch = ASPECT_STEP ** (max(-MOST_ASPECT_STEPS, min(steps, MOST_ASPECT_STEPS)) / 2)
        rows, columns = (max(1, round(side / self.multiple)) for side in (self.size / stretch, self.size * stretch))
        return rows * self.multiple, columns * self.multiple

    def view(self, width: int, height: int) -> View:
        if self.fit == "regions":
            return View((0, 0, width, height), (height, width))
        if self.fit != "center":
            return View((0, 0, width, height), self.shape(width, height))
        side = max(1, round(min(width, height) * self.crop_share))
        x0, y0 = (width - side) // 2, (height - side) // 2
        return View((x0, y0, x0 + side, y0 + side), self.shape(width, height))
