"""The pixels of a view."""

from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from torchvision.transforms.v2 import functional

from detector.data.images import PixelRange, read_image
from detector.data.transforms.views import MIRRORED, TRANSPOSED, UPSIDE_DOWN, View


def read_views(
    path: str | Path, size: tuple[int, int], views: list[View], pixel_range: PixelRange | None = None
) -> Tensor:
    """(V, 3, H, W) uint8, from an image whose upright size is `size`."""
    shrink = min(1 / view.scale.max() for view in views)
    return cut_views(read_image(path, shrink, pixel_range), size, views)


def cut_views(pixels: np.ndarray, size: tuple[int, int], views: list[View]) -> Tensor:
    """As `read_views`, from (H, W, 3) pixels that may have been decoded at a smaller size."""
    image = torch.from_numpy(pixels).permute(2, 0, 1)
    scale = np.array([pixels.shape[1] / size[0], pixels.shape[0] / size[1]] * 2)
    cuts = []
    for view in views:
        x0, y0, x1, y1 = (scale * view.window).round().astype(int).tolist()
        cut = functional.resized_crop(
            image, y0, x0, max(1, y1 - y0), max(1, x1 - x0), list(view.upright.shape), antialias=True
        )
        cuts.append(oriented(cut, view.orientation).permute(1, 2, 0))
    return torch.stack(cuts).permute(0, 3, 1, 2)


def oriented(pixels: Tensor, orientation: int) -> Tensor:
    """(..., H, W) pixels, flipped and turned."""
    pixels = pixels.mT if orientation & TRANSPOSED else pixels
    axes = [axis for axis, bit in ((-1, MIRRORED), (-2, UPSIDE_DOWN)) if orientation & bit]
    return pixels.flip(axes) if axes else pixels
