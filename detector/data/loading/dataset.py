"""Records as batches of tensors, from the feature store or from pixels."""

import dataclasses
import hashlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from detector.data.records import PADDING, Boxes, Records, areas
from detector.data.transforms.pixels import read_views, recoloured
from detector.data.transforms.views import ResizePolicy, View, zoomed

_LEAST_VISIBLE_SHARE = 0.3


@dataclass
class Batch:
    """Images of one shape. Boxes are in the pixels of their views, in rows padded to the same length."""

    inputs: list[Tensor]  # stored features, or one uint8 tensor of pixels; a row for each image or each crop
    views: list[View]
    boxes: Tensor  # (B, M, 4)
    labels: Tensor  # (B, M)
    ignored: Tensor  # (B, M)
    regions: Tensor  # (B, R, 4)
    region_labels: Tensor  # (B, R)
    region_targets: Tensor  # (B, R, 4)
    noise: Tensor  # (B, n) uniform draws that belong to the sample and the epoch

    @property
    def shape(self) -> tuple[int, int]:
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


@dataclass(frozen=True)
class Augmentation:
    """What is drawn at random for a training sample."""

    seed: int
    epoch: int
    noise: int  # how many uniform numbers the task wants
    pixels: bool  # zoom and recolour too, which only a fully unfrozen backbone can follow


def input_views(resize_policy: ResizePolicy, view: View, regions: Boxes) -> list[View]:
    """What the backbone sees of one image."""
    if resize_policy.fit != "regions":
        return [view]
    windows = regions.xyxy.tolist() or [view.window]
    return [View(tuple(window), resize_policy.shape(1, 1)) for window in windows]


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

    visible = [_visible(each, view) for each, view in zip(objects, views, strict=True)]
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


def _visible(objects: Boxes, view: View) -> Boxes:
    """The objects that a view shows, in its pixels. One that it mostly cuts off is ignored."""
    whole = view.from_image(objects.xyxy)
    clipped = view.clip(whole)
    ignored = objects.ignored | (areas(clipped) < _LEAST_VISIBLE_SHARE * areas(whole))
    return dataclasses.replace(objects, xyxy=clipped, ignored=ignored)[areas(clipped) > 0]


class FeatureSource(Protocol):
    def read(self, key: bytes) -> list[Tensor]: ...


class DetectionDataset:
    """The images of one split, as a model takes them.

    An entry is what the store keeps for one view. Entry i is image i; with `flip`, entry N + i is its mirror image.
    """

    def __init__(
        self, records: Records, resize_policy: ResizePolicy, digests: Sequence[str], flip: bool = False
    ) -> None:
        self.records, self.resize_policy = records, resize_policy
        self.flip = flip and resize_policy.fit != "regions"
        self.store: FeatureSource | None = None
        self.is_on_device = False  # the store's features are, so that loader workers cannot reach them
        self.digests = np.array(digests, str)  # of the images' content
        self.object_counts = records.object_counts()
        self.region_counts = np.bincount(records.regions.image, minlength=len(records))
        self.keys = np.array([self._key(entry, digests) for entry in range(len(self) * (1 + self.flip))], "S32")
        shapes = np.array([resize_policy.shape(*size) for size in records.sizes.tolist()]).reshape(-1, 2)
        self.shapes = np.tile(np.unique(shapes, axis=0, return_inverse=True)[1].ravel(), 1 + self.flip)

    def __len__(self) -> int:
        return len(self.records)

    def _key(self, entry: int, digests: Sequence[str]) -> str:
        mirrored, index = divmod(entry, len(self))
        crops = self.records.regions.of_image(index).xyxy.tobytes() if self.resize_policy.fit == "regions" else b""
        return hashlib.sha256(f"{digests[index]} {mirrored}".encode() + crops).hexdigest()[:32]

    def view(self, entry: int) -> View:
        view = self.resize_policy.view(*self.records.sizes[entry % len(self)].tolist())
        return dataclasses.replace(view, mirrored=entry >= len(self))

    def pixels(self, entry: int, view: View | None = None) -> Tensor:
        index = entry % len(self)
        views = input_views(self.resize_policy, view or self.view(entry), self.records.regions.of_image(index))
        return read_views(self.records.paths[index], self.records.sizes[index], views, self.resize_policy.pixel_range)

    def pixels_of(self, entries: np.ndarray) -> list[Tensor]:
        """Of each entry. An image and its mirror image are decoded once."""
        plain = {index: self.pixels(index) for index in set((entries % len(self)).tolist())}
        return [plain[each] if each < len(self) else plain[each - len(self)].flip(-1) for each in entries.tolist()]

    def batch(self, indices: np.ndarray, augmentation: Augmentation | None = None) -> Batch:
        inputs, views, noise = zip(*(self._sample(index, augmentation) for index in indices.tolist()), strict=True)
        objects = [self.records.objects.of_image(index) for index in indices]
        regions = [self.records.regions.of_image(index) for index in indices]
        return collate(inputs, list(views), objects, regions, np.stack(noise))

    def _sample(self, index: int, augmentation: Augmentation | None) -> tuple[list[Tensor], View, np.ndarray]:
        entry, noise = index, np.zeros(0, np.float32)
        if augmentation:
            random = np.random.default_rng([augmentation.seed, augmentation.epoch, 1 + index])
            noise = random.random(augmentation.noise, np.float32)
            entry += len(self) * (self.flip and (index + augmentation.epoch) % 2)
            if augmentation.pixels and self.resize_policy.fit != "regions":
                view = zoomed(self.view(entry), random)
                return [recoloured(self.pixels(entry, view), random)], view, noise
        return self.store.read(self.keys[entry]) if self.store else [self.pixels(entry)], self.view(entry), noise
