"""COCO JSON: the official layout, or one file in each split's folder."""

import math
import os
import re
from contextlib import suppress
from typing import Any

import msgspec

from detector.config.source import Source
from detector.data.formats.annotations import Annotation, Box, Object, Reading
from detector.data.formats.layout import Layout, image_stem, stem
from detector.data.formats.lookup import find_images
from detector.data.formats.shapes import around, finite, turned
from detector.data.images import UNREADABLE, read_header
from detector.utils.errors import UserError
from detector.utils.files import MAX_LARGE_FILE_BYTES, beginning, read_text

Id = int | str


class _Image(msgspec.Struct, gc=False):
    id: Id
    file_name: str = ""
    width: float | None = None
    height: float | None = None


class _Object(msgspec.Struct, gc=False):
    image_id: Id
    category_id: Id
    bbox: list[float] | None = None
    iscrowd: bool | float | None = False
    area: Any = None
    attributes: Any = None  # CVAT keeps a box's rotation here
    bbox_mode: Any = None  # detectron2's: 0 for two corners, 1 for a corner and a size


class _Category(msgspec.Struct):
    id: int
    name: str | int


class _File(msgspec.Struct):
    """Only these fields are built: outlines, most of an official file, are skipped."""

    images: list[_Image]
    categories: list[_Category]
    annotations: list[_Object] = []


def _is_coco(path: str) -> bool:
    start = beginning(path)
    keys = set(re.findall(rb'"(images|annotations|categories|licenses)"\s*:\s*\[', start))
    # Label Studio's notes.json has categories and nothing else. In a long file the rest may come later.
    is_enough = keys & {b"images", b"annotations"} or (keys and os.path.getsize(path) > len(start))
    return bool(is_enough and re.match(rb"[^\[{]*\{", start))


def _files(layout: Layout) -> list[str]:
    found = list(filter(_is_coco, layout.ending(".json")))
    others = re.compile("(captions|person_keypoints|stuff|panoptic|image_info)_")  # of the official download
    instances = [path for path in found if path == layout.only or not others.match(stem(path))]
    return instances or [path for path in found if stem(path).startswith("person_keypoints")]


def recognises(layout: Layout) -> bool:
    return bool(_files(layout))


def read(layout: Layout, source: Source) -> Reading:
    reading = Reading(keeps_unused=False)  # exports list a parent category that nothing belongs to
    doubtful = []
    for path in _files(layout):
        with reading.table(path, stem(path)):
            content = msgspec.json.decode(read_text(path, MAX_LARGE_FILE_BYTES), type=_File, strict=False)
            names = _categories(content)
            images = _annotations(content, path, names, source.coco_boxes == "corners")
            reading.annotations += images.values()
            reading.categories[path] = names
            items = [item for item in content.annotations if item.bbox_mode is None]
            # A few boxes may have been dragged backwards.
            if source.coco_boxes == "auto" and sum(_could_be_corners(item.bbox) for item in items) >= 0.9 * len(items):
                doubtful.append((path, items, images))
    find_images(layout, reading.annotations)
    if corners := [path for path, items, images in doubtful if _look_like_corners(items, images)]:
        raise UserError(
            f"{corners[0]}: its boxes seem to be two corners, [x0, y0, x1, y1]. As COCO's [x, y, width, height] they "
            "run off their images or disagree with their areas. "
            "Say which with --coco-boxes corners or --coco-boxes sizes."
        )
    return reading


def _categories(content: _File) -> dict[int, str]:
    names = {each.id: str(each.name) for each in sorted(content.categories, key=lambda each: each.id)}
    if len(names) < len(content.categories):
        raise ValueError("two categories share an id")
    if nameless := [number for number, name in names.items() if not name.strip()]:
        raise ValueError(f"class {nameless[0]} has no name")
    # Roboflow's parent category can have the name of a class. The id that objects carry is the class's.
    if len(set(names.values())) < len(names):
        used = {str(item.category_id) for item in content.annotations}
        carried = {name: number for number, name in names.items() if str(number) in used}
        firsts = {carried.get(name, number): name for number, name in names.items()}
        return firsts | {number: name for number, name in names.items() if str(number) in used}
    return names


def _annotations(content: _File, path: str, categories: dict[int, str], are_corners: bool) -> dict[str, Annotation]:
    names, table = {str(number): name for number, name in categories.items()}, stem(path)
    objects: dict[str, list[Object]] = {str(image.id): [] for image in content.images}
    if len(objects) < len(content.images):
        raise ValueError("two images share an id")
    images = {
        str(image.id): Annotation(
            path,
            image_stem(image.file_name) or str(image.id),
            image.file_name,
            (image.width or 0, image.height or 0),
            objects[str(image.id)],
            table=table,
            number=str(image.id),
        )
        for image in content.images
    }
    for number, item in enumerate(content.annotations, 1):
        image, name = str(item.image_id), names.get(str(item.category_id))
        try:
            if image not in images or name is None:
                unknown = f"image_id {item.image_id}" if name else f"category_id {item.category_id}"
                raise ValueError(f"has {unknown}, which the file does not list")
            objects[image].append(Object(name, _box(item, are_corners), False, bool(item.iscrowd)))
        except ValueError as error:
            owner = images.setdefault(image, Annotation(path, image, table=table))
            owner.fault = owner.fault or f"annotation {number} {error}"
    return images


def _box(item: _Object, are_corners: bool) -> Box:
    if not item.bbox or len(item.bbox) != 4 or not math.isfinite(sum(item.bbox)):
        raise ValueError(f"has the bbox {item.bbox}; it must be [x, y, width, height]")
    x, y, width, height = item.bbox
    box = around(item.bbox) if are_corners or item.bbox_mode == 0 else (x, y, x + width, y + height)
    if width < 0 or height < 0:
        box = around(box)
    if isinstance(item.attributes, dict) and (degrees := item.attributes.get("rotation")):
        return turned(box, finite(str(degrees), "has a rotation that"))
    return box


def _could_be_corners(bbox: list[float] | None) -> bool:
    return not bbox or len(bbox) != 4 or (bbox[2] >= bbox[0] and bbox[3] >= bbox[1])


def _look_like_corners(items: list[_Object], images: dict[str, Annotation]) -> bool:
    """Whether many boxes fit their image, or their stated area, only if they are taken as corners."""
    signs = 0
    for item in items:
        image = images[str(item.image_id)]
        if image.fault or not item.bbox:
            continue
        x0, y0, x1, y1 = item.bbox
        width, height = image.size
        if not (width and height):
            with suppress(*UNREADABLE):
                width, height, _ = read_header(image.image)
        fits = x1 <= width + 1 and y1 <= height + 1 and (x0 + x1 > width + 2 or y0 + y1 > height + 2)
        is_area = (
            isinstance(item.area, int | float) and abs(item.area - (x1 - x0) * (y1 - y0)) < 1 < x1 * y1 - item.area
        )
        signs += fits or is_area
    return signs >= max(2, len(items) / 5)
