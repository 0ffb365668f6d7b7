"""Records as samples and batches, from the feature store or from pixels."""

import dataclasses
import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from detector.data.loading.batch import Batch, collate, visible_objects
from detector.data.records import Boxes, Records
from detector.data.transforms.augmentation import PixelAugmentation, cropped, mosaic_tiles, recolored, zoomed
from detector.data.transforms.own import augmented
from detector.data.transforms.pixels import oriented, read_views
from detector.data.transforms.views import TRANSPOSED, ResizePolicy, View


@dataclass(frozen=True)
class Augmentation:
    """What is drawn at random for a training sample."""

    seed: int
    epoch: int
    noise: int  # how many uniform numbers the task wants
    pixels: PixelAugmentation


class Rows(NamedTuple):
    """The fixed views of a split, one a row. The store keeps an entry for each."""

    image: np.ndarray  # (R,) index into the records
    window: np.ndarray  # (R, 4)
    shape: np.ndarray  # (R, 2)
    orientation: np.ndarray  # (R,)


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
        self, records: Records, resize_policy: ResizePolicy, digests: Sequence[str], orientations: Sequence[int] = (0,)
    ) -> None:
        self.records, self.resize_policy = records, resize_policy
        self.store: FeatureSource | None = None
        self.is_on_device = False  # the store's features are, so that loader workers cannot reach them
        self.digests = np.array(digests, str)  # of the images' content
        self.object_counts = records.object_counts()
        self.region_counts = np.bincount(records.regions.image, minlength=len(records))

        sizes, size_of_image = np.unique(records.sizes, axis=0, return_inverse=True)
        views = [resize_policy.view(*size) for size in sizes.tolist()]
        orientations = orientations[:1] if resize_policy.fit == "regions" else orientations
        image, orientation = np.tile(np.arange(len(records)), len(orientations)), np.repeat(orientations, len(records))
        size_of_row = size_of_image.ravel()[image]

        def of_rows(shapes: list[tuple[int, int]]) -> np.ndarray:
            upright = np.array(shapes).reshape(-1, 2)[size_of_row]
            return np.where(orientation[:, None] & TRANSPOSED, upright[:, ::-1], upright)

        self.rows = Rows(
            image,
            np.array([view.window for view in views]).reshape(-1, 4)[size_of_row],
            of_rows([view.shape for view in views]),
            orientation,
        )
        # (N, V) each image's rows. Training takes them in turn; scoring takes the first.
        self.rows_of_image = np.arange(len(image)).reshape(len(orientations), -1).T
        self.keys = np.array([self._key(row) for row in range(len(image))], "S32")
        inputs = of_rows([resize_policy.shape(*size) for size in sizes.tolist()])
        # (R,) and (N,) a number for each shape of the backbone's input
        self.shapes = np.unique(inputs, axis=0, return_inverse=True)[1].ravel()
        self.image_shapes = self.shapes[self.rows_of_image[:, 0]]

    def __len__(self) -> int:
        return len(self.records)

    def rows_in(self, epoch: int, images: np.ndarray) -> np.ndarray:
        return self.rows_of_image[images, (images + epoch) % self.rows_of_image.shape[1]]

    def shapes_in(self, epoch: int) -> np.ndarray:
        """As `image_shapes`, for the views that an epoch trains on."""
        return self.shapes[self.rows_in(epoch, np.arange(len(self)))]

    def _key(self, row: int) -> str:
        image = self.rows.image[row]
        crops = self.records.regions.of_image(image).xyxy.tobytes() if self.resize_policy.fit == "regions" else b""
        return hashlib.sha256(f"{self.digests[image]} {self.rows.orientation[row]}".encode() + crops).hexdigest()[:32]

    def view(self, row: int) -> View:
        _, window, shape, orientation = (column[row].tolist() for column in self.rows)
        return View(tuple(window), tuple(shape), orientation)

    def pixels(self, image: int, view: View) -> Tensor:
        """(V, 3, H, W) uint8: the view, or the crops of its regions."""
        views = input_views(self.resize_policy, view, self.records.regions.of_image(image))
        return read_views(self.records.paths[image], self.records.sizes[image], views, self.resize_policy.pixel_range)

    def pixels_of(self, rows: np.ndarray) -> list[Tensor]:
        """Of each row. The orientations of one view are decoded once."""
        plain = [(self.rows.image[row], self.view(row).upright) for row in rows]
        pixels = {each: self.pixels(*each) for each in set(plain)}
        return [oriented(pixels[each], self.rows.orientation[row]) for each, row in zip(plain, rows, strict=True)]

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
        row, noise = (
            int(self.rows_in(augmentation.epoch, np.array(image))),
            random.random(augmentation.noise, np.float32),
        )
        if not (changes := augmentation.pixels):
            return _Sample(self._inputs(row), self.view(row), objects, noise)
        view = zoomed(self.view(row), changes.scale, random)
        is_mosaic = changes.mosaic and random.random() < changes.mosaic
        if not (is_mosaic or changes.own):
            return _Sample([recolored(self.pixels(image, view), changes.color, random)], view, objects, noise)
        if is_mosaic:
            pixels, objects = self._mosaic(image, view, changes, random)
        else:
            pixels, objects = self.pixels(image, view)[0], visible_objects(objects, view)
        pixels = recolored(pixels, changes.color, random)
        if changes.own:
            pixels, objects = augmented(changes.own, pixels, objects, int(random.integers(2**63)))
        return _Sample([pixels[None]], View((0, 0, *view.shape[::-1]), view.shape), objects, noise)

    def _mosaic(
        self, image: int, view: View, changes: PixelAugmentation, random: np.random.Generator
    ) -> tuple[Tensor, Boxes]:
        """Parts of this view and three others, each at its own scale, and the objects in them."""
        others = random.integers(len(self.keys), size=3).tolist()
        parts = [
            (image, view),
            *((self.rows.image[row], zoomed(self.view(row), changes.scale, random)) for row in others),
        ]
        canvas, objects = torch.empty(3, *view.shape, dtype=torch.uint8), []
        for (x0, y0, x1, y1), at in zip(mosaic_tiles(view.shape, random), random.permutation(4), strict=True):
            source, tile = parts[at][0], cropped(parts[at][1], (y1 - y0, x1 - x0), random)
            canvas[:, y0:y1, x0:x1] = self.pixels(source, tile)[0]
            seen = visible_objects(self.records.objects.of_image(source), tile)
            objects.append(dataclasses.replace(seen, xyxy=seen.xyxy + np.tile((x0, y0), 2)))
        columns = zip(*(vars(each).values() for each in objects), strict=True)
        return canvas, Boxes(*map(np.concatenate, columns))

    def _inputs(self, row: int) -> list[Tensor]:
        return self.store.read(self.keys[row]) if self.store else [self.pixels(self.rows.image[row], self.view(row))]
