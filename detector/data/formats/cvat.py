"""CVAT's own XML, for images or for a video whose frames were exported with it."""

import re
from collections.abc import Iterable
from xml.etree.ElementTree import Element

from detector.config.source import Source
from detector.data.formats.annotations import Annotation, Box, Object, Reading
from detector.data.formats.layout import Layout, image_stem, stem
from detector.data.formats.lookup import find_images
from detector.data.formats.shapes import around, centred, finite, turned
from detector.data.formats.xml_files import parse_xml
from detector.utils.files import MAX_LARGE_FILE_BYTES, beginning

_WITH_AREA = ("box", "polygon", "ellipse", "mask")


def is_cvat(path: str) -> bool:
    return bool(re.search(rb"<annotations[^>]*>\s*<(version|meta|image|track)\b", beginning(path)))


def recognises(layout: Layout) -> bool:
    files = layout.ending(".xml")
    return any(map(is_cvat, files[:20] + [path for path in files[20:] if stem(path) == "annotations"]))


def read(layout: Layout, source: Source) -> Reading:
    reading = Reading(keeps_unused=False)  # a label may be meant for tags or points
    for path in filter(is_cvat, layout.ending(".xml")):
        with reading.table(path, stem(path)):
            root = parse_xml(path, MAX_LARGE_FILE_BYTES)
            images = root.findall("image") or _frames(root)
            subset = (root.findtext("meta/task/subset") or root.findtext("meta/job/subset") or "").strip()
            reading.annotations += [_annotation(path, image, "" if subset == "default" else subset) for image in images]
            names = [label.findtext("name") or "" for label in root.iterfind("meta//labels/label")]
            reading.categories[path] = dict(enumerate(filter(str.strip, names), 1))
            others = [shape.tag for image in images for shape in image if shape.tag not in (*_WITH_AREA, "tag")]
            reading.note([path] * len(others), f"left out: {', '.join(sorted(set(others)))}, with no area", "shapes")
    find_images(layout, reading.annotations)
    return reading


def _frames(root: Element) -> list[Element]:
    """A video's tracks, as the export for images would give them."""
    if len(root.findall("meta//task")) > 1:
        raise ValueError("it holds the tracks of several videos; export them as `CVAT for images`")
    size = {side: root.findtext(f"meta//original_size/{side}") or "0" for side in ("width", "height")}
    frames: dict[int, Element] = {}
    for track in root.iterfind("track"):
        for shape in track:
            number = int(finite(shape.get("frame"), "a shape's frame"))
            if shape.get("outside") != "1":
                shape.set("label", track.get("label", ""))
                frames.setdefault(number, Element("image", size, name=f"frame_{number:06}")).append(shape)
    return [frames[number] for number in sorted(frames)]


def _annotation(path: str, image: Element, task_subset: str) -> Annotation:
    name, subset = image.get("name", ""), image.get("subset", task_subset)
    annotation = Annotation(path, image_stem(name), name, table=subset or stem(path), subset=subset)
    try:
        annotation.size = (finite(image.get("width", "0"), "its width"), finite(image.get("height", "0"), "its height"))
        shapes = [shape for shape in image if shape.tag in _WITH_AREA]
        if not all(shape.get("label", "").strip() for shape in shapes):
            raise ValueError("a shape has no label")
        annotation.objects = [Object(shape.attrib["label"], _box(shape)) for shape in shapes]
    except ValueError as error:
        annotation.fault = f"{name}: {error}"
    return annotation


def _box(shape: Element) -> Box:
    def numbers(keys: Iterable[str]) -> list[float]:
        return [finite(shape.get(key), f"{key} of a {shape.tag}") for key in keys]

    if shape.tag == "polygon":
        points = [finite(text, "a polygon's point") for text in re.split("[,;]", shape.get("points", ""))]
        if len(points) % 2:
            raise ValueError("a polygon's points must be written x,y;x,y")
        return around(points)
    if shape.tag == "mask":
        x, y, width, height = numbers(("left", "top", "width", "height"))
        return x, y, x + width, y + height
    degrees = finite(shape.get("rotation", "0"), "a rotation")
    if shape.tag == "ellipse":
        x, y, across, down = numbers(("cx", "cy", "rx", "ry"))
        return turned(centred(x, y, 2 * across, 2 * down), degrees, is_ellipse=True)
    return turned(around(numbers(("xtl", "ytl", "xbr", "ybr"))), degrees)
