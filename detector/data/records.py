"""The one record type. Arrays instead of lists of objects, so that loader workers share its pages."""

import dataclasses
import hashlib
import unicodedata
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

# Labels that are no class: a region known to show nothing, one whose content was not given, and an empty row in a
# batch.
NOTHING, UNLABELLED, PADDING = -1, -2, -3


def name_key(name: str) -> str:
    """What two spellings of one class have in common.

    Single letters keep their case: `a` and `A` may be two classes.
    """
    name = " ".join(unicodedata.normalize("NFC", name).split())
    return name.casefold() if len(name) > 1 else name


def positions(names: Sequence[str], among: Sequence[str]) -> np.ndarray:
    """For each class name its index in `among`, or -1."""
    exact = {name: index for index, name in enumerate(among)}
    loose = {name_key(name): index for index, name in enumerate(among) if name not in names}
    return np.array([exact.get(name, loose.get(name_key(name), -1)) for name in names], np.int64)


def merged_classes(classes: Sequence[str], more: Sequence[str]) -> tuple[str, ...]:
    """Spellings that `more` holds side by side, such as `CO` and `Co`, are different classes."""
    spellings = Counter(map(name_key, set(more)))
    found = zip(more, positions(more, classes), strict=True)
    return (
        *classes,
        *(name for name, at in found if at < 0 or (spellings[name_key(name)] > 1 and name not in classes)),
    )


def areas(boxes: np.ndarray) -> np.ndarray:
    return (boxes[..., 2] - boxes[..., 0]) * (boxes[..., 3] - boxes[..., 1])


def expand_ranges(starts: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """The ranges [start, start + count), one after another."""
    return np.repeat(starts - (np.cumsum(counts) - counts), counts) + np.arange(counts.sum())


@dataclass(frozen=True)
class Boxes:
    """The boxes of many images, in order of image: `[x0, y0, x1, y1]`, 0-based continuous pixels, upright."""

    image: np.ndarray  # (M,) index of the image
    xyxy: np.ndarray  # (M, 4)
    label: np.ndarray  # (M,) index of the class
    ignored: np.ndarray  # (M,) difficult or a crowd: neither rewarded nor punished
    crowd: np.ndarray  # (M,)
    target: np.ndarray  # (M, 4) for a labelled region, the true box that it shows

    @classmethod
    def of(cls, image: np.ndarray, xyxy: np.ndarray, label: np.ndarray | None = None) -> "Boxes":
        """Plain boxes, with no flags."""
        xyxy, no = np.asarray(xyxy, np.float64).reshape(-1, 4), np.zeros(len(image), bool)
        label = np.full(len(image), UNLABELLED) if label is None else label
        return cls(np.asarray(image, np.int64), xyxy, np.asarray(label, np.int64), no, no, xyxy)

    @classmethod
    def joined(cls, parts: Sequence["Boxes"], first_images: Sequence[int]) -> "Boxes":
        columns = {name: np.concatenate([vars(part)[name] for part in parts]) for name in vars(parts[0])}
        columns["image"] += np.repeat(first_images, [len(part) for part in parts])
        return cls(**columns)

    def __len__(self) -> int:
        return len(self.image)

    def __getitem__(self, rows: np.ndarray | slice) -> "Boxes":
        return Boxes(**{name: column[rows] for name, column in vars(self).items()})

    def of_image(self, index: int) -> "Boxes":
        return self[slice(*np.searchsorted(self.image, [index, index + 1]))]

    def of_images(self, indices: np.ndarray) -> "Boxes":
        starts = np.searchsorted(self.image, indices)
        counts = np.searchsorted(self.image, indices, side="right") - starts
        taken = self[expand_ranges(starts, counts)]
        return dataclasses.replace(taken, image=np.repeat(np.arange(len(indices)), counts))

    def relabelled(self, new_labels: np.ndarray) -> "Boxes":
        return dataclasses.replace(self, label=np.append(new_labels, [PADDING, UNLABELLED, NOTHING])[self.label])


@dataclass(frozen=True)
class Records:
    """The labelled images of one split."""

    classes: tuple[str, ...]
    ids: np.ndarray  # (N,) the name that the format gives each image
    numbers: np.ndarray  # (N,) its COCO image id as text, or ""
    paths: np.ndarray  # (N,)
    sizes: np.ndarray  # (N, 2) width and height, upright
    objects: Boxes
    regions: Boxes  # proposals that came with the data or were computed for it

    @classmethod
    def joined(cls, parts: Sequence["Records"]) -> "Records":
        """Several sets with the same classes as one."""
        first_images = np.cumsum([0] + [len(part) for part in parts[:-1]]).tolist()
        return cls(
            parts[0].classes,
            np.concatenate([part.ids for part in parts]),
            np.concatenate([part.numbers for part in parts]),
            np.concatenate([part.paths for part in parts]),
            np.concatenate([part.sizes for part in parts]),
            Boxes.joined([part.objects for part in parts], first_images),
            Boxes.joined([part.regions for part in parts], first_images),
        )

    def __len__(self) -> int:
        return len(self.ids)

    def __getitem__(self, images: np.ndarray | slice) -> "Records":
        indices = np.arange(len(self))[images]
        objects, regions = self.objects.of_images(indices), self.regions.of_images(indices)
        ids, numbers, paths, sizes = (column[indices] for column in (self.ids, self.numbers, self.paths, self.sizes))
        return Records(self.classes, ids, numbers, paths, sizes, objects, regions)

    def with_classes(self, classes: Sequence[str]) -> "Records":
        """Labels matched to `classes` by name. Objects of other classes go; their images stay."""
        new_labels = positions(self.classes, classes)
        objects = self.objects.relabelled(new_labels)
        return dataclasses.replace(
            self,
            classes=tuple(classes),
            objects=objects[objects.label >= 0],
            regions=self.regions.relabelled(new_labels),
        )

    def spread(self, count: int) -> np.ndarray:
        """The indices of up to `count` images, at even steps."""
        return np.unique(np.linspace(0, len(self) - 1, count).astype(int))

    def object_counts(self) -> np.ndarray:
        """(N,) objects in each image that count for training and scoring."""
        return np.bincount(self.objects.image[~self.objects.ignored], minlength=len(self))

    def digest(self) -> str:
        """Changes with any annotation, but not with where the files lie."""
        digest = hashlib.sha256(repr((self.classes, self.ids.tolist())).encode())
        for column in (self.sizes, *vars(self.objects).values(), *vars(self.regions).values()):
            digest.update(column.tobytes())
        return digest.hexdigest()
