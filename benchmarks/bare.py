"""The backbone and nothing else: the floor under filling the store and under prediction."""

import math
import time
from collections import Counter

import torch
from torch import Tensor

from detector.features.frozen import FrozenBackbone
from detector.runtime.parallel import parallel_map
from detector.tasks.model import Model


def bare_seconds(model: Model, shapes: list[tuple[int, int]], dtype: torch.dtype) -> float:
    """For views of these shapes, already on the device and in full batches. A CPU gives each thread its own."""
    backbone, device, seconds = model.backbone.for_inference(model.depth, dtype), model.backbone.mean.device, 0.0
    size, threads = (
        FrozenBackbone(model, dtype, device).batch_size,
        torch.get_num_threads() if device.type == "cpu" else 1,
    )

    def timed(batches: list[Tensor]) -> float:
        started = time.monotonic()
        with parallel_map(
            lambda pixels: backbone([pixels], 0, model.depth)[-1][0, 0, 0, 0], batches, device
        ) as results:
            torch.stack(list(results)).cpu()
        return time.monotonic() - started

    for shape, count in Counter(shapes).items():
        pixels = torch.randint(256, (size, *shape, 3), dtype=torch.uint8, device=device).permute(0, 3, 1, 2)
        batches = [pixels] * threads * math.ceil(count / (size * threads))
        timed(batches[:threads])  # the first of a shape builds its kernels
        seconds += timed(batches) * count / (len(batches) * size)
    return seconds
