"""Images that are given as arrays or tensors."""

from typing import Any

import numpy as np
from torch import Tensor


def as_array(image: Any) -> np.ndarray:
    """(H, W), (H, W, 3) or (H, W, 4) whole numbers. Raises ValueError for anything that is not pixels."""
    array = image.detach().cpu().numpy() if isinstance(image, Tensor) else np.asarray(image)
    if array.ndim == 3 and array.shape[0] in (1, 3, 4) and (isinstance(image, Tensor) or array.shape[2] > 4):
        array = array.transpose(1, 2, 0)
    array = array[..., 0] if array.ndim == 3 and array.shape[2] == 1 else array
    if array.dtype.kind == "f" and array.size and 0 <= array.min() <= array.max() <= 1:
        array = (array * 255).round().astype(np.uint8)
    if (
        array.dtype not in (np.uint8, np.uint16)
        or array.ndim < 2
        or array.shape[2:] not in ((), (3,), (4,))
        or not array.size
    ):
        raise ValueError(
            f"it is {array.dtype} of shape {array.shape}; give RGB or grey pixels, uint8 or floats from 0 to 1"
        )
    return array
