"""What every reader returns, and the repairs that turn it into records."""

import dataclasses
import unicodedata
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from detector.data.images import ORIENTATIONS, UNREADABLE, read_header, upright_boxes, why_unreadable
from detector.data.records import NOTHING, UNLABELLED, Boxes, Records, name_key
from detector.utils.errors import UserError

Box = tuple[float, float, float, float]


class Object(NamedTuple):
    name: str
    box: Box
    difficult: bool = False
    crowd: bool = False


class Region(NamedTuple):
    box: Box
    name: str | None = None  # "" if it shows nothing, None if that is not given
    target: Box | None = None


@dataclass(slots=True, eq=False)
class Annotation:
    """One image as its annotation file describes it."""

    source: str
    id: str
    image: str  # empty if the file was not found
    size: tuple[float, float] = (0, 0)  # as stated; zero if not
    objects: Sequence[Object] = ()
    regions: Sequence[Region] = ()
    fractions: bool = False  # boxes are fractions of the image, not pixels
    number: str = ""  # COCO's image id


@dataclass(frozen=True)
class Problem:
    file: str
    message: str
    fatal: bool = False  # otherwise it was repaired as the message says


@dataclass
class Reading:
    """A data set as a reader found it."""

    splits: dict[str, list[Annotation]] = field(default_factory=dict)
    class_ids: dict[str, int] = field(default_factory=dict)  # where the format declares its classes
    category_ids: dict[str, dict[str, int]] = field(default_factory=dict)  # by split, where files number them apart
    problems: list[Problem] = field(default_factory=list)
    keeps_unused: bool = True  # declared classes that no object has
    _spellings: dict[str, str] = field(default_factory=dict)

    def add(self, split: str, annotations: list[Annotation], with_images: bool) -> None:
        self.splits.setdefault(split, []).extend(annotations)
        if with_images:
            self.problems += [
                Problem(each.source, f"image {each.id!r} is missing", True) for each in annotations if not each.image
            ]

    def declare(self, name: str, number: int) -> str:
        """Note a class that a file lists, and return the spelling that it goes by."""
        name = " ".join(unicodedata.normalize("NFC", name).split())
        if not name:
            raise ValueError(f"class {number} has no name")
        name = self._spellings.setdefault(name_key(name), name)
        self.class_ids.setdefault(name, number)
        return name


def refuse(problems: Iterable[Problem], most: int = 50) -> None:
    """Raise one error that lists all the fatal problems, if there are any."""
    lines = [f"  {problem.file}: {problem.message}" for problem in problems if problem.fatal]
    if lines:
        rest = [f"  and {len(lines) - most} more, which `detector inspect` lists"] if len(lines) > most else []
        raise UserError("\n".join(["The data cannot be used until these are fixed or removed:", *lines[:most], *rest]))


def class_labels(reading: Reading, annotations: Sequence[Annotation]) -> tuple[tuple[str, ...], dict[str, int]]:
    """The classes in use, and the label of each spelling. Of several spellings the commonest names the class."""
    counts = Counter(item.name for annotation in annotations for item in annotation.objects)
    if reading.class_ids:
        classes = tuple(name for name in reading.class_ids if name in counts or reading.keeps_unused)
        return classes, {name: label for label, name in enumerate(classes)}
    usual: dict[str, str] = {}
    for name, count in sorted(counts.items(), key=lambda item: (-item[1], item[0])):
        if (chosen := usual.setdefault(name_key(name), name)) != name:
            source = next(each.source for each in annotations if any(item.name == name for item in each.objects))
            reading.problems.append(Problem(source, f"class {name!r} ({count} in all) is taken as {chosen!r}"))
    keys = sorted(usual)
    classes = tuple(" ".join(unicodedata.normalize("NFC", usual[key]).split()) for key in keys)
    label_of_key = {key: label for label, key in enumerate(keys)}
    return classes, {name: label_of_key[name_key(name)] for name in counts}


def pack(reading: Reading, with_images: bool) -> dict[str, Records]:
    """The records of each split. What is repaired or broken is added to `reading.problems`.

    Without images, boxes are taken just as they are written, as the formats' own scoring tools take them.
    """
    annotations = list(dict.fromkeys(each for split in reading.splits.values() for each in split))
    classes, labels = class_labels(reading, annotations)
    # A missing image is reported by the reader, which knows where it looked.
    headers = np.array(
        [_header(each, reading.problems, with_images or each.fractions) for each in annotations], np.float64
    ).reshape(-1, 3)
    objects, regions = _objects(annotations, labels), _regions(annotations, labels)
    _place(annotations, headers, [objects.xyxy, regions.xyxy, regions.target], [objects, regions, regions], reading)
    if with_images:
        objects = _repaired(objects, annotations, headers[:, :2], reading.problems)
        regions = _repaired(regions, annotations, headers[:, :2], reading.problems)
    records = Records(
        classes,
        np.array([each.id for each in annotations], str),
        np.array([each.number for each in annotations], str),
        np.array([each.image for each in annotations], str),
        headers[:, :2].round().astype(np.int64),
        objects,
        regions,
    )
    row = {annotation: index for index, annotation in enumerate(annotations)}
    return {name: records[np.array([row[each] for each in split], np.int64)] for name, split in reading.splits.items()}


def _header(annotation: Annotation, problems: list[Problem], wanted: bool) -> tuple[float, float, int]:
    if wanted and annotation.image:
        try:
            return read_header(annotation.image)
        except UNREADABLE as error:
            problems.append(Problem(annotation.image, why_unreadable(error), fatal=True))
    return (*annotation.size, 1)


def _objects(annotations: Sequence[Annotation], labels: dict[str, int]) -> Boxes:
    rows = [item for annotation in annotations for item in annotation.objects]
    image = np.repeat(np.arange(len(annotations)), [len(annotation.objects) for annotation in annotations])
    boxes = Boxes.of(image, np.array([item.box for item in rows]), np.array([labels[item.name] for item in rows]))
    return dataclasses.replace(
        boxes,
        ignored=np.array([item.difficult or item.crowd for item in rows], bool),
        crowd=np.array([item.crowd for item in rows], bool),
    )


def _regions(annotations: Sequence[Annotation], labels: dict[str, int]) -> Boxes:
    rows = [item for annotation in annotations for item in annotation.regions]
    image = np.repeat(np.arange(len(annotations)), [len(annotation.regions) for annotation in annotations])
    label = np.array([UNLABELLED if item.name is None else labels.get(item.name, NOTHING) for item in rows])
    boxes = Boxes.of(image, np.array([item.box for item in rows]), label)
    targets = np.array([item.target or item.box for item in rows], np.float64).reshape(-1, 4)
    return dataclasses.replace(boxes, target=targets)


def _place(
    annotations: Sequence[Annotation],
    headers: np.ndarray,
    columns: list[np.ndarray],
    owners: list[Boxes],
    reading: Reading,
) -> None:
    """Move boxes, in place, from the picture that was annotated onto the upright image."""
    for index, (annotation, (width, height, orientation)) in enumerate(zip(annotations, headers.tolist(), strict=True)):
        stated = annotation.size
        if not annotation.fractions and (stated == (width, height) or min(stated) <= 0):
            continue
        # Only a stated size with its sides swapped proves that the stored picture was the one annotated.
        stored = ORIENTATIONS[orientation][0] and stated == (height, width)
        if not (annotation.fractions or stored):
            sizes = f"the stated size is {stated[0]:g}x{stated[1]:g} but the image is {width:g}x{height:g}"
            reading.problems.append(Problem(annotation.source, f"{annotation.id}: {sizes}; boxes are taken as written"))
            continue
        for column, owner in zip(columns, owners, strict=True):
            rows = slice(*np.searchsorted(owner.image, [index, index + 1]))
            if stored:
                column[rows] = upright_boxes(column[rows], orientation, width, height)
            else:
                # Label files keep about six decimals, so finer digits are noise.
                column[rows] = (column[rows] * (width, height, width, height)).round(2)


def _repaired(objects: Boxes, annotations: Sequence[Annotation], sizes: np.ndarray, problems: list[Problem]) -> Boxes:
    limits = np.tile(np.where(sizes > 0, sizes, np.inf)[objects.image], 2)
    clipped = objects.xyxy.clip(0, limits)
    # VOC's xmin = xmax is one pixel wide: a stray click.
    empty = (clipped[:, 2:] - clipped[:, :2] <= 1).any(axis=1)
    # Tools that write VOC files with 0-based pixels overshoot by one, which is not worth a line.
    over = (np.abs(clipped - objects.xyxy) > 1).any(axis=1) & ~empty
    for rows, message in ((empty, "with no area inside the image left out"), (over, "over the image's edge clipped")):
        for image, count in zip(*np.unique(objects.image[rows], return_counts=True), strict=True):
            annotation = annotations[image]
            problems.append(
                Problem(annotation.source, f"{annotation.id}: {count} box{'es' * int(count > 1)} {message}")
            )
    return dataclasses.replace(objects, xyxy=clipped, target=objects.target.clip(0, limits))[~empty]
