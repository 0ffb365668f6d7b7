"""Records as samples and batches, from the feature store or from pixels."""

import dataclasses
import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np
from torch import Tensor

from detector.config.code import Code
from detector.data.loading.batch import Batch, collate, visible_objects
from detector.data.records import Boxes, Records
from detector.data.transforms.own import augmented
from detector.data.transforms.pixels import read_views, recoloured
from detector.data.transforms.views import ResizePolicy, View, zoomed


@dataclass(frozen=True)
class Augmentation:
    """What is drawn at random for a training sample."""

    seed: int
    epoch: int
    noise: int  # how many uniform numbers the task wants
    pixels: bool  # zoom and recolour too, which stored features cannot follow
    own: Code | None = None  # the user's function, in place of those


class Rows(NamedTuple):
    """The fixed views of a split, one a row. The store keeps an entry for each."""

    image: np.ndarray  # (R,) index into the records
    window: np.ndarray  # (R, 4)
    shape: np.ndarray  # (R, 2)
    mirrored: np.ndarray  # (R,)


class _Sample(NamedTuple):
    inputs: list[Tensor]
    view: View
    objects: Boxes
    noise: np.ndarray


class FeatureSource(Protocol):
    def read(self, key: bytes) -> list[Tensor]: ...


def input_views(resize_policy: ResizePolicy, view: View, regions: Boxes) -> list[View]:
    """What the backbone sees of one image."""
    if resize_policy.fit != "regions":
        return [view]
    windows = regions.xyxy.tolist() or [view.window]
    return [View(tuple(window), resize_policy.shape(1, 1)) for window in windows]


class DetectionDataset:
    """The images of one split, as a model takes them."""

    def __init__(
        self, records: Records, resize_policy: ResizePolicy, digests: Sequence[str], flip: bool = False
    ) -> None:
        self.records, self.resize_policy = records, resize_policy
        self.store: FeatureSource | None = None
        self.is_on_device = False  # the store's features are, so that loader workers cannot reach them
        self.digests = np.array(digests, str)  # of the images' content
        self.object_counts = records.object_counts()
        self.region_counts = np.bincount(records.regions.image, minlength=len(records))

        sizes, size_of_image = np.unique(records.sizes, axis=0, return_inverse=True)
        views = [resize_policy.view(*size) for size in sizes.tolist()]
        count = 2 if flip and resize_policy.fit != "regions" else 1
        image = np.tile(np.arange(len(records)), count)
        size_of_row = size_of_image.ravel()[image]
        self.rows = Rows(
            image,
            np.array([view.window for view in views]).reshape(-1, 4)[size_of_row],
            np.array([view.shape for view in views]).reshape(-1, 2)[size_of_row],
            np.repeat([False, True][:count], len(records)),
        )
        # (N, V) each image's rows. Training takes them in turn; scoring takes the first.
        self.rows_of_image = np.arange(len(image)).reshape(count, -1).T
        self.keys = np.array([self._key(row) for row in range(len(image))], "S32")
        inputs = np.array([resize_policy.shape(*size) for size in sizes.tolist()]).reshape(-1, 2)
        # (R,) and (N,) a number for each shape of the backbone's input
        self.shapes = np.unique(inputs, axis=0, return_inverse=True)[1].ravel()[size_of_row]
        self.image_shapes = self.shapes[self.rows_of_image[:, 0]]

    def __len__(self) -> int:
        return len(self.records)

    def _key(self, row: int) -> str:
        image = self.rows.image[row]
        crops = self.records.regions.of_image(image).xyxy.tobytes() if self.resize_policy.fit == "regions" else b""
        return hashlib.sha256(f"{self.digests[image]} {int(self.rows.mirrored[row])}".encode() + crops).hexdigest()[:32]

    def view(self, row: int) -> View:
        _, window, shape, mirrored = (column[row].tolist() for column in self.rows)
        return View(tuple(window), tuple(shape), mirrored)

    def pixels(self, image: int, view: View) -> Tensor:
        """(V, 3, H, W) uint8: the view, or the crops of its regions."""
        views = input_views(self.resize_policy, view, self.records.regions.of_image(image))
        return read_views(self.records.paths[image], self.records.sizes[image], views, self.resize_policy.pixel_range)

    def pixels_of(self, rows: np.ndarray) -> list[Tensor]:
        """Of each row. A view and its mirror image are decoded once."""
        plain = [(self.rows.image[row], dataclasses.replace(self.view(row), mirrored=False)) for row in rows]
        pixels = {each: self.pixels(*each) for each in set(plain)}
        return [
            pixels[each].flip(-1) if is_mirrored else pixels[each]
            for each, is_mirrored in zip(plain, self.rows.mirrored[rows], strict=True)
        ]

    def batch(self, images: np.ndarray, augmentation: Augmentation | None = None) -> Batch:
        samples = [self._sample(image, augmentation) for image in images.tolist()]
        inputs, views, objects, noise = zip(*samples, strict=True)
        regions = [self.records.regions.of_image(image) for image in images]
        return collate(inputs, list(views), objects, regions, np.stack(noise))

    def _sample(self, image: int, augmentation: Augmentation | None) -> _Sample:
        rows, objects = self.rows_of_image[image], self.records.objects.of_image(image)
        if augmentation is None:
            return _Sample(self._inputs(rows[0]), self.view(rows[0]), objects, np.zeros(0, np.float32))
        random = np.random.default_rng([augmentation.seed, augmentation.epoch, 1 + image])
        row, noise = rows[(image + augmentation.epoch) % len(rows)], random.random(augmentation.noise, np.float32)
        view = self.view(row)
        if augmentation.own:
            seed = int(random.integers(2**63))
            pixels, objects = augmented(
                augmentation.own, self.pixels(image, view)[0], visible_objects(objects, view), seed
            )
            return _Sample([pixels[None]], View((0, 0, *view.shape[::-1]), view.shape), objects, noise)
        if augmentation.pixels and self.resize_policy.fit != "regions":
            view = zoomed(view, random)
            return _Sample([recoloured(self.pixels(image, view), random)], view, objects, noise)
        return _Sample(self._inputs(row), view, objects, noise)

    def _inputs(self, row: int) -> list[Tensor]:
        return self.store.read(self.keys[row]) if self.store else [self.pixels(self.rows.image[row], self.view(row))]
