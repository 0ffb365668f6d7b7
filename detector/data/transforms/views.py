"""How an image becomes a backbone's input, and how boxes go there and back."""

import math
from dataclasses import dataclass
from typing import Literal

import numpy as np

ASPECT_STEP = 4 / 3  # a few shapes serve all images, so that they batch without padding
MOST_ASPECT_STEPS = 5


@dataclass(frozen=True)
class View:
    """A window of the original image, resized to `shape` and perhaps mirrored."""

    window: tuple[float, float, float, float]
    shape: tuple[int, int]  # height, width
    mirrored: bool = False

    @property
    def scale(self) -> np.ndarray:
        x0, y0, x1, y1 = self.window
        return np.array([self.shape[1] / (x1 - x0), self.shape[0] / (y1 - y0)] * 2)

    def from_image(self, boxes: np.ndarray) -> np.ndarray:
        return self._mirror((boxes - self.window[:2] * 2) * self.scale)

    def to_image(self, boxes: np.ndarray) -> np.ndarray:
        return self._mirror(boxes) / self.scale + self.window[:2] * 2

    def clip(self, boxes: np.ndarray) -> np.ndarray:
        return boxes.clip(0, self.shape[::-1] * 2)

    def _mirror(self, boxes: np.ndarray) -> np.ndarray:
        if not self.mirrored:
            return boxes
        return boxes[..., [2, 1, 0, 3]] * (-1, 1, -1, 1) + (self.shape[1], 0, self.shape[1], 0)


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


def zoomed(view: View, random: np.random.Generator) -> View:
    """A random window near the view's own: closer or farther, a little stretched, and shifted."""
    x0, y0, x1, y1 = view.window
    zoom, stretch = np.exp(random.uniform((-0.35, -0.1), (0.3, 0.1)))
    width, height = max(1, round((x1 - x0) * zoom * stretch)), max(1, round((y1 - y0) * zoom / stretch))
    left, top = round(x0 + random.random() * (x1 - x0 - width)), round(y0 + random.random() * (y1 - y0 - height))
    return View((left, top, left + width, top + height), view.shape, view.mirrored)
