"""The format of RPI's computer vision course: JSON files of regions beside folders of images, in two editions."""

import json
import math
from typing import Any

from detector.config.source import Source
from detector.data.formats.annotations import Annotation, Box, Object, Reading, Region
from detector.data.formats.layout import Layout, image_stem, split_in, stem
from detector.data.formats.lookup import find_images
from detector.utils.files import MAX_LARGE_FILE_BYTES, beginning, read_text

SMALL_SET = ("bicycle", "car", "motorbike", "person")
LARGE_SET = (
    *("aeroplane", "bicycle", "bird", "boat", "bottle", "bus", "car", "cat", "chair", "cow"),
    *("diningtable", "dog", "horse", "motorbike", "person", "pottedplant", "sheep", "sofa", "train", "tvmonitor"),
)
# Each with its older edition's name.
_TRUE_BOX = ("gt_bbox", "correct_bbox")
_CANDIDATES = ("candidate_bboxes", "candidate_regions")
_TRUTH = ("gt_bboxes", "ground_truth_regions")


def _files(layout: Layout) -> list[str]:
    return [path for path in layout.ending(".json") if split_in(stem(path))]


def recognises(layout: Layout) -> bool:
    return any(
        f'"{key}"'.encode() in beginning(path) for path in _files(layout) for key in _TRUE_BOX + _CANDIDATES + _TRUTH
    )


def class_names(highest: int) -> tuple[str, ...]:
    """The files hold only numbers, from 1. The highest tells which of the course's two sets it is."""
    if highest <= len(LARGE_SET):
        return SMALL_SET if highest <= len(SMALL_SET) else LARGE_SET
    return tuple(f"class {number}" for number in range(1, highest + 1))


def read(layout: Layout, source: Source) -> Reading:
    reading = Reading()
    for path in _files(layout):
        with reading.table(path, stem(path)):
            entries = json.loads(read_text(path, MAX_LARGE_FILE_BYTES))
            if not isinstance(entries, dict):
                raise ValueError("it must map each image's file name to its regions")
            reading.annotations += [_annotation(path, name, entry) for name, entry in entries.items()]
    annotations = reading.annotations
    find_images(layout, annotations)
    names = ("", *class_names(max((int(item.name) for each in annotations for item in each.objects), default=0)))
    for each in annotations:
        each.objects = [item._replace(name=names[int(item.name)]) for item in each.objects]
        each.regions = [item._replace(name=item.name and names[int(item.name)]) for item in each.regions]
    reading.categories[""] = dict(enumerate(names[1:], 1))
    return reading


def box_of(value: Any) -> Box:
    """Whole pixels with no +1 in areas, which is our own convention."""
    if not (
        isinstance(value, list)
        and len(value) == 4
        and all(isinstance(each, int | float) and math.isfinite(each) for each in value)
    ):
        raise ValueError(f"{str(value)[:60]} is not a box [x0, y0, x1, y1]")
    return value[0], value[1], value[2], value[3]


def class_of(item: Any) -> int:
    number = field(item, "class")
    if not (isinstance(number, int | float) and 0 <= number <= 10_000 and number == int(number)):
        raise ValueError(f"class {number!r} is not a whole number from 0 up")
    return int(number)


def field(item: Any, *keys: str) -> Any:
    for key in keys:
        if isinstance(item, dict) and key in item:
            return item[key]
    raise ValueError(f"{str(item)[:60]} has no {keys[0]!r}")


def listed(value: Any) -> list[Any]:
    if not isinstance(value, list):
        raise ValueError(f"{str(value)[:60]} is not a list")
    return value


def regions_of_entry(name: str, entry: Any) -> list[Box]:
    try:
        items = listed(field(entry, *_CANDIDATES) if isinstance(entry, dict) else entry)
        return [box_of(field(item, "bbox") if isinstance(item, dict) else item) for item in items]
    except ValueError as error:
        raise ValueError(f"{name}: {error}") from None


def _annotation(path: str, name: str, entry: Any) -> Annotation:
    """With class numbers for names, until all the files are read."""
    boxes = regions_of_entry(name, entry)
    try:
        if isinstance(entry, dict):
            regions = [Region(box) for box in boxes]
            objects = [
                Object(str(class_of(item)), box_of(field(item, "bbox")))
                for item in listed(field(entry, *_TRUTH))
                if class_of(item)
            ]
        else:
            regions = [
                Region(box, str(class_of(item)), box_of(field(item, *_TRUE_BOX))) if class_of(item) else Region(box, "")
                for box, item in zip(boxes, entry, strict=True)
            ]
            # These files name a true box only through the regions that show it.
            objects = list(
                dict.fromkeys(Object(each.name, each.target) for each in regions if each.name and each.target)
            )
    except ValueError as error:
        raise ValueError(f"{name}: {error}") from None
    return Annotation(path, image_stem(name), name, objects=objects, regions=regions, table=stem(path))
