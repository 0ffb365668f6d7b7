"""LabelMe JSON: a file of shapes for each image."""

import math
import re
from collections import Counter

import msgspec

from detector.config.source import Source
from detector.data.formats.annotations import UNPARSABLE, Annotation, Object, Reading
from detector.data.formats.layout import Layout, folder_of, image_stem, stem
from detector.data.formats.lookup import find_images
from detector.data.formats.shapes import around, centred
from detector.utils.files import MAX_LARGE_FILE_BYTES, beginning, describe, read_text

_WITHOUT_AREA = ("point", "points", "line", "linestrip")


class _Shape(msgspec.Struct):
    label: str | int
    points: list[tuple[float, float]]
    shape_type: str | None = None  # a polygon, in the first versions
    group_id: int | str | None = None
    difficult: bool | None = False  # X-AnyLabeling's


class _File(msgspec.Struct, rename="camel"):
    shapes: list[_Shape]
    image_path: str | None = None
    image_data: msgspec.Raw = msgspec.field(default_factory=msgspec.Raw)
    image_width: float | None = None
    image_height: float | None = None


def _is_labelme(path: str) -> bool:
    return bool(re.search(rb'"(imagePath|imageData)"\s*:|"shapes"\s*:\s*\[\s*\{[^{]*"(label|points)"', beginning(path)))


def recognises(layout: Layout) -> bool:
    return any(map(_is_labelme, layout.ending(".json")))


def read(layout: Layout, source: Source) -> Reading:
    reading, thin, images = Reading(), [], {stem(path) for path in layout.images}
    for path in layout.ending(".json"):
        if stem(path) not in images and not _is_labelme(path):
            continue
        reading.annotations.append(annotation := Annotation(path, image_stem(stem(path)), stem(path)))
        try:
            content = msgspec.json.decode(read_text(path, MAX_LARGE_FILE_BYTES), type=_File, strict=False)
            annotation.name = content.image_path or annotation.name
            if len(content.image_data) > len("null"):
                annotation.missing = f"image {annotation.name!r} is only in `imageData`; save it beside this file"
            annotation.size = (content.image_width or 0, content.image_height or 0)
            annotation.objects = _objects([shape for shape in content.shapes if _is_object(shape)])
            thin += [path for shape in content.shapes if not _is_object(shape)]
        except UNPARSABLE as error:
            annotation.fault = describe(error)
    # A file that was copied to start the next one may still name the first one's image.
    uses = Counter((folder_of(each.source), each.name) for each in reading.annotations)
    for each in reading.annotations:
        if uses[folder_of(each.source), each.name] > 1 and image_stem(each.name) != each.id:
            each.name = stem(each.source)
    find_images(layout, reading.annotations, [stem(each.source) for each in reading.annotations])
    reading.note(thin, "left out: a point, a line or an `__ignore__` region", "shapes")
    return reading


def _is_object(shape: _Shape) -> bool:
    return shape.shape_type not in _WITHOUT_AREA and shape.label != "__ignore__"


def _objects(shapes: list[_Shape]) -> list[Object]:
    """Outlines with one label and group are the parts of one object. A rectangle is always a whole one."""
    objects: dict[object, Object] = {}
    for number, shape in enumerate(shapes, 1):
        name, points = str(shape.label), [value for point in shape.points for value in point]
        if not (name.strip() and points and math.isfinite(sum(points))):
            raise ValueError(f"shape {number} needs a label and points")
        if shape.shape_type == "circle":
            diameter = 2 * math.dist(shape.points[0], shape.points[-1])  # the centre, then a point on the rim
            points = list(centred(*shape.points[0], diameter, diameter))
        key = number if shape.group_id is None or shape.shape_type == "rectangle" else (name, shape.group_id)
        points += objects[key].box if key in objects else ()
        objects[key] = Object(name, around(points), bool(shape.difficult))
    return list(objects.values())
