"""COCO JSON: the official layout, or one file in each split's folder."""

import math
import re
from collections import defaultdict

import msgspec

from detector.data.formats.annotations import Annotation, Object, Problem, Reading
from detector.data.formats.layout import Layout, image_stem, split_in, stem
from detector.utils.files import MAX_LARGE_FILE_BYTES, beginning, describe, read_text

Id = int | str


class _Image(msgspec.Struct, gc=False):
    id: Id
    file_name: str = ""
    width: float | None = None
    height: float | None = None


class _Object(msgspec.Struct, gc=False):
    image_id: Id
    category_id: Id
    bbox: list[float]
    iscrowd: bool | float | None = False


class _Category(msgspec.Struct):
    id: int
    name: str | int


class _File(msgspec.Struct):
    """Only these fields are built: outlines, most of an official file, are skipped."""

    images: list[_Image]
    categories: list[_Category]
    annotations: list[_Object] = []


def _files(layout: Layout) -> list[str]:
    others = re.compile("(captions|person_keypoints|stuff|panoptic|image_info)_")  # of the official download
    return [
        path
        for path in layout.ending(".json")
        if (path == layout.only or not others.match(stem(path)))
        and re.search(rb'\A[^\[{]*\{.*"(images|annotations|categories|licenses)"\s*:\s*\[', beginning(path), re.DOTALL)
    ]


def recognises(layout: Layout) -> bool:
    return bool(_files(layout))


def read(layout: Layout, with_images: bool) -> Reading:
    reading = Reading(keeps_unused=False)  # exports list a parent category that nothing belongs to
    files = {path: split_in(stem(path)) or layout.split_of(path) for path in _files(layout)}
    for path, split in files.items():
        if split is None and any(files.values()):
            reading.problems.append(Problem(path, "left out: its name and folder name no split, and other files' do"))
            continue
        try:
            content = msgspec.json.decode(read_text(path, MAX_LARGE_FILE_BYTES), type=_File, strict=False)
            reading.add(split or "train", _annotations(content, path, split, layout, reading), with_images)
        except (OSError, ValueError, RecursionError) as error:
            reading.problems.append(Problem(path, describe(error), fatal=True))
    return reading


def _annotations(content: _File, path: str, split: str | None, layout: Layout, reading: Reading) -> list[Annotation]:
    names = {
        str(each.id): reading.declare(str(each.name), each.id)
        for each in sorted(content.categories, key=lambda each: each.id)
    }
    reading.category_ids[split or "train"] = {name: int(number) for number, name in names.items()}
    images = {str(image.id) for image in content.images}
    if len(images) < len(content.images) or len(names) < len(content.categories):
        raise ValueError(f"two {'images' if len(images) < len(content.images) else 'categories'} share an id")
    objects = defaultdict(list)
    for number, item in enumerate(content.annotations, 1):
        image, name = str(item.image_id), names.get(str(item.category_id))
        if image not in images or name is None:
            unknown = f"image_id {item.image_id}" if name else f"category_id {item.category_id}"
            raise ValueError(f"annotation {number} has {unknown}, which the file does not list")
        if len(item.bbox) != 4 or not math.isfinite(sum(item.bbox)):
            raise ValueError(f"the bbox of annotation {number} is {item.bbox}; it must be [x, y, width, height]")
        x, y, width, height = item.bbox
        box = (
            (x, y, x + width, y + height)
            if width >= 0 <= height
            else (min(x, x + width), min(y, y + height), max(x, x + width), max(y, y + height))
        )
        objects[image].append(Object(name, box, False, bool(item.iscrowd)))
    return [
        Annotation(
            path,
            image_stem(image.file_name) or str(image.id),
            layout.find_image(image.file_name, path, split),
            (image.width or 0, image.height or 0),
            objects.get(str(image.id), ()),
            number=str(image.id),
        )
        for image in content.images
    ]
