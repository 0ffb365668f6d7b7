"""Pascal VOC XML: the devkit's layout, or XML files beside their images or in a folder of their own."""

import math
from xml.etree.ElementTree import Element

from detector.config.source import Source
from detector.data.formats.annotations import UNPARSABLE, Annotation, Box, Object, Reading
from detector.data.formats.cvat import is_cvat
from detector.data.formats.layout import Layout, image_stem, stem
from detector.data.formats.lookup import find_images
from detector.data.formats.shapes import centred, finite, turned
from detector.data.formats.xml_files import parse_xml
from detector.data.images import is_image
from detector.utils.files import describe

_CORNERS = ("xmin", "ymin", "xmax", "ymax")
_FLAGS = dict.fromkeys(("", "0", "false", "no", "unspecified"), False) | dict.fromkeys(("1", "true", "yes"), True)


def from_devkit(x0: float, y0: float, x1: float, y1: float) -> tuple[float, float, float, float]:
    """VOC counts whole pixels from 1 and includes the last; ours are continuous and start at 0."""
    return x0 - 1, y0 - 1, x1, y1


def recognises(layout: Layout) -> bool:
    files = layout.ending(".xml")
    for path in files[:20] + files[20 :: len(files) // 20 + 1]:
        try:
            if not is_cvat(path) and parse_xml(path).tag.lower() == "annotation":
                return True
        except UNPARSABLE:
            return True  # so that the reader names the broken file
    return False


def read(layout: Layout, source: Source) -> Reading:
    reading, filenames, others = Reading(), [], []
    for path in layout.ending(".xml"):
        annotation, filename = Annotation(path, image_stem(stem(path)), stem(path)), ""
        try:
            root = parse_xml(path)
            if root.tag.lower() != "annotation":
                others.append(path)
                continue
            filename = _fill(annotation, root)
        except UNPARSABLE as error:
            annotation.fault = describe(error)
        reading.annotations.append(annotation)
        filenames.append(filename)
    find_images(layout, reading.annotations, filenames)
    reading.note(others, "left out: its root is not <annotation>", "files")
    return reading


def _fill(annotation: Annotation, root: Element) -> str:
    """Returns <filename>. Files get renamed and that does not, so the XML file's own name comes first."""
    fields = _children(root)
    filename = _text(fields, "filename")
    if is_image(filename) and image_stem(filename) == annotation.name:
        annotation.name += filename[filename.rindex(".") :]
    if "size" in fields:
        try:
            width, height = _numbers(fields["size"], ("width", "height"), "<size>")
            annotation.size = (width, height)
        except ValueError:
            annotation.size = (0, 0)
    elements = [child for child in root if child.tag.lower() == "object"]
    annotation.objects = [_object(element, f"object {number}") for number, element in enumerate(elements, 1)]
    return filename


def _children(element: Element) -> dict[str, Element]:
    return {child.tag.lower(): child for child in element}


def _text(fields: dict[str, Element], tag: str) -> str:
    return (fields[tag].text or "").strip() if tag in fields else ""


def _numbers(element: Element, tags: tuple[str, ...], owner: str) -> list[float]:
    texts = {child.tag.lower(): child.text for child in element}
    return [finite(texts.get(tag), f"<{tag}> of {owner}") for tag in tags]


def _object(element: Element, owner: str) -> Object:
    fields = _children(element)
    if not (name := _text(fields, "name")):
        raise ValueError(f"{owner} has no <name>")
    difficult = _FLAGS.get(_text(fields, "difficult").lower().removesuffix(".0"))
    if difficult is None:
        raise ValueError(f"<difficult> of {owner} is {_text(fields, 'difficult')!r}; it must be 0 or 1")
    return Object(name, _box(fields, owner), difficult)


def _box(fields: dict[str, Element], owner: str) -> Box:
    if "bndbox" not in fields:
        if "robndbox" not in fields:  # roLabelImg's
            raise ValueError(f"{owner} has no <bndbox>")
        x, y, width, height, radians = _numbers(fields["robndbox"], ("cx", "cy", "w", "h", "angle"), owner)
        return turned(centred(x, y, width, height), math.degrees(radians))
    x0, y0, x1, y1 = _numbers(fields["bndbox"], _CORNERS, owner)
    box = from_devkit(min(x0, x1), min(y0, y1), max(x0, x1), max(y0, y1))
    for attribute in fields.get("attributes", ()):  # CVAT's
        if attribute.findtext("name") == "rotation":
            box = turned(box, finite(attribute.findtext("value"), f"the rotation of {owner}"))
    return box
