"""A batch, and making one from samples."""

import dataclasses
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from detector.data.records import PADDING, Boxes, areas
from detector.data.transforms.views import View

_LEAST_VISIBLE_SHARE = 0.3


@dataclass
class Batch:
    """Images of one shape. Boxes are in the pixels of their views, in rows padded to the same length."""

    inputs: list[Tensor]  # stored features, or one uint8 tensor of pixels; a row for each image or each crop
    views: list[View]
    boxes: Tensor  # (B, M, 4)
    labels: Tensor  # (B, M) negative in a row of padding
    ignored: Tensor  # (B, M) difficult, a crowd, or mostly outside the view
    regions: Tensor  # (B, R, 4)
    region_labels: Tensor  # (B, R)
    region_targets: Tensor  # (B, R, 4)
    noise: Tensor  # (B, n) uniform draws that belong to the sample and the epoch

    @property
    def shape(self) -> tuple[int, int]:
        """Height and width."""
        return self.views[0].shape

    @property
    def counted(self) -> Tensor:
        """(B, M) rows that hold an object to be found."""
        return (self.labels >= 0) & ~self.ignored

    def _apply(self, change: Callable[[Tensor], Tensor]) -> "Batch":
        tensors = {name: change(value) for name, value in vars(self).items() if isinstance(value, Tensor)}
        return Batch([change(tensor) for tensor in self.inputs], self.views, **tensors)

    def to(self, device: torch.device) -> "Batch":
        return self._apply(lambda tensor: tensor.to(device, non_blocking=device.type == "cuda"))

    def pin_memory(self) -> "Batch":
        return self._apply(Tensor.pin_memory)

    def __getstate__(self) -> dict[str, Any]:
        # A worker hands each tensor over by a socket and shared memory, which pays only for the inputs.
        return {name: value.numpy() if isinstance(value, Tensor) else value for name, value in vars(self).items()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        for name, value in state.items():
            setattr(self, name, torch.from_numpy(value) if isinstance(value, np.ndarray) else value)


def collate(
    inputs: Sequence[list[Tensor]],
    views: list[View],
    objects: Sequence[Boxes],
    regions: Sequence[Boxes],
    noise: np.ndarray | None = None,
) -> Batch:
    def padded(rows: Sequence[np.ndarray], fill: float, dtype: torch.dtype) -> Tensor:
        # One spare row, so that a batch with no box at all needs no special case.
        spare = torch.zeros(1, *rows[0].shape[1:], dtype=dtype)
        return pad_sequence([*(torch.from_numpy(row).to(dtype) for row in rows), spare], True, fill)[:-1]

    def moved(columns: Sequence[np.ndarray]) -> Tensor:
        return padded([view.from_image(boxes) for view, boxes in zip(views, columns, strict=True)], 0, torch.float32)

    visible = [visible_objects(each, view) for each, view in zip(objects, views, strict=True)]
    return Batch(
        [
            torch.cat([each.permute(0, 2, 3, 1) for each in column]).permute(0, 3, 1, 2)
            for column in zip(*inputs, strict=True)
        ],
        views,
        padded([each.xyxy for each in visible], 0, torch.float32),
        padded([each.label for each in visible], PADDING, torch.int64),
        padded([each.ignored for each in visible], False, torch.bool),
        moved([each.xyxy for each in regions]),
        padded([each.label for each in regions], PADDING, torch.int64),
        moved([each.target for each in regions]),
        torch.zeros(len(views), 0) if noise is None else torch.from_numpy(noise),
    )


def visible_objects(objects: Boxes, view: View) -> Boxes:
    """The objects that a view shows, in its pixels. One that it mostly cuts off is ignored."""
    whole = view.from_image(objects.xyxy)
    clipped = view.clip(whole)
    ignored = objects.ignored | (areas(clipped) < _LEAST_VISIBLE_SHARE * areas(whole))
    return dataclasses.replace(objects, xyxy=clipped, ignored=ignored)[areas(clipped) > 0]
