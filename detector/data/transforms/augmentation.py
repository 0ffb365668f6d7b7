"""Random changes to a training image that stored features cannot follow."""

from dataclasses import dataclass

import numpy as np
from torch import Tensor

from detector.config.code import Code
from detector.data.transforms.views import View


@dataclass(frozen=True)
class PixelAugmentation:
    scale: float = 0.0
    color: float = 0.0
    mosaic: float = 0.0
    own: Code | None = None  # the user's function, which comes last

    def __bool__(self) -> bool:
        return any(vars(self).values())


def zoomed(view: View, jitter: float, random: np.random.Generator) -> View:
    """A random window near the view's own: closer or farther, a little stretched, and shifted."""
    if not jitter:
        return view
    x0, y0, x1, y1 = view.window
    zoom, stretch = np.exp(random.uniform((-7, -2), (6, 2)) * jitter / 7)
    width, height = max(1, round((x1 - x0) * zoom * stretch)), max(1, round((y1 - y0) * zoom / stretch))
    left, top = round(x0 + random.random() * (x1 - x0 - width)), round(y0 + random.random() * (y1 - y0 - height))
    return View((left, top, left + width, top + height), view.shape, view.orientation)


def recolored(pixels: Tensor, jitter: float, random: np.random.Generator) -> Tensor:
    """Random brightness and contrast."""
    if not jitter:
        return pixels
    brightness, contrast = random.uniform(1 - jitter, 1 + jitter, 2).tolist()
    return pixels.float().sub_(128).mul_(contrast * brightness).add_(128 * brightness).clamp_(0, 255).byte()


def mosaic_tiles(shape: tuple[int, int], random: np.random.Generator) -> list[tuple[int, int, int, int]]:
    """Four boxes that fill a view, and meet near its middle."""
    y, x = (round(side * share) for side, share in zip(shape, random.uniform(0.3, 0.7, 2), strict=True))
    return [(x0, y0, x1, y1) for y0, y1 in ((0, y), (y, shape[0])) for x0, x1 in ((0, x), (x, shape[1]))]


def cropped(view: View, shape: tuple[int, int], random: np.random.Generator) -> View:
    """A random part of a view that has `shape`, at about the same scale, in whole pixels of the image."""
    spare = np.subtract(view.shape, shape)[::-1]
    corner = random.random(2) * spare
    x0, y0, x1, y1 = view.to_image(np.concatenate([corner, corner + shape[::-1]])).round().tolist()
    return View((x0, y0, max(x1, x0 + 1), max(y1, y0 + 1)), shape, view.orientation)
