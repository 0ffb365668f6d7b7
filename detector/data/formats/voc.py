"""Pascal VOC XML: the devkit's layout, or XML files beside their images or in a folder of their own."""

import math
import os
from collections import defaultdict
from xml.etree.ElementTree import Element, ParseError, fromstring

import defusedxml.ElementTree

from detector.data.formats.annotations import Annotation, Object, Problem, Reading
from detector.data.formats.layout import Layout, image_stem, loose, split_name, stem
from detector.utils.files import describe, parse_file, read_limited

_CORNERS = ("xmin", "ymin", "xmax", "ymax")
_FLAGS = {
    "": False,
    "0": False,
    "false": False,
    "no": False,
    "unspecified": False,
    "1": True,
    "true": True,
    "yes": True,
}


def from_devkit(x0: float, y0: float, x1: float, y1: float) -> tuple[float, float, float, float]:
    """VOC counts whole pixels from 1 and includes the last; ours are continuous and start at 0."""
    return x0 - 1, y0 - 1, x1, y1


def recognises(layout: Layout) -> bool:
    for path in layout.ending(".xml")[:20]:
        try:
            if _parse(path).tag.lower() == "annotation":
                return True
        except (OSError, ValueError, ParseError):
            return True  # so that the reader names the broken file
    return False


def read(layout: Layout, with_images: bool) -> Reading:
    reading = Reading()
    files = layout.ending(".xml")
    listed = _listed_splits(layout, files, reading.problems)
    if not listed:
        for path in files:
            listed.setdefault(layout.split_of(path) or "train", []).append(path)
    annotations = {}
    for path in dict.fromkeys(path for paths in listed.values() for path in paths):
        try:
            annotations[path] = _annotation(path, layout, with_images, reading.problems)
        except ParseError as error:
            reading.problems.append(Problem(path, f"it is not well-formed XML ({error})", fatal=True))
        except (OSError, ValueError) as error:
            reading.problems.append(Problem(path, describe(error), fatal=True))
    reading.splits = {
        name: [each for path in paths if (each := annotations.get(path))] for name, paths in listed.items()
    }
    if unlisted := [path for path in files if path not in annotations and not _reported(path, reading)]:
        reading.problems.append(Problem(unlisted[0], f"left out: in no split's list ({len(unlisted)} such files)"))
    used = {loose(stem(each.image)) for each in annotations.values() if each} | {loose(stem(path)) for path in files}
    if bare := [path for path in layout.images if loose(stem(path)) not in used]:
        reading.problems.append(Problem(bare[0], f"left out: it has no XML file ({len(bare)} such images)"))
    return reading


def _reported(path: str, reading: Reading) -> bool:
    return any(problem.file == path for problem in reading.problems)


def _listed_splits(layout: Layout, files: list[str], problems: list[Problem]) -> dict[str, list[str]]:
    """The XML files of each split that has a list in ImageSets/Main."""
    lists = [
        path
        for path in layout.ending(".txt")
        if [name.lower() for name in layout.folders(path)[-2:]] == ["imagesets", "main"]
    ]
    by_name = defaultdict(list)
    for path in files:
        by_name[loose(stem(path))].append(path)
    splits: dict[str, list[str]] = {}
    for path in lists:
        lines = [line.strip() for line in parse_file(path, str.splitlines) if line.strip()]
        # `cat_train.txt` marks each image of a split with 1, 0 or -1 for one class; it is no split itself.
        if lines and "_" in stem(path) and all(line.split()[1:] in (["1"], ["0"], ["-1"]) for line in lines[:20]):
            continue
        devkit = os.path.dirname(os.path.dirname(os.path.dirname(path))) + os.sep
        members = splits.setdefault(split := split_name(stem(path)), [])
        for name in dict.fromkeys(map(image_stem, lines)):
            found = [each for each in by_name.get(loose(name), []) if each.startswith(devkit)]
            members += found if len(found) < 2 else [max(found, key=lambda each: stem(each) == name)]
            if not found:
                # Test lists are often published without their annotations.
                problems.append(Problem(path, f"it lists {name!r}, which has no XML file", split != "test"))
    return {name: members for name, members in splits.items() if members}


def _parse(path: str) -> Element:
    content = read_limited(path).lstrip()
    # Entities need a DTD. Nearly all files plainly have none, and those take the C parser.
    if b"<!" not in content and b"\0" not in content:
        return fromstring(content)
    try:
        return defusedxml.ElementTree.fromstring(content)
    except defusedxml.DefusedXmlException:
        raise ValueError("it declares XML entities, which are never expanded; remove them") from None


def _children(element: Element) -> dict[str, Element]:
    return {child.tag.lower(): child for child in element}


def _text(fields: dict[str, Element], tag: str) -> str:
    return (fields[tag].text or "").strip() if tag in fields else ""


def _number(fields: dict[str, Element], tag: str) -> float:
    """NaN if it is missing or no number."""
    try:
        return float(fields[tag].text or "")
    except (KeyError, ValueError):
        return math.nan


def _annotation(path: str, layout: Layout, with_images: bool, problems: list[Problem]) -> Annotation | None:
    root = _parse(path)
    if root.tag.lower() != "annotation":
        problems.append(Problem(path, f"left out: its root is <{root.tag}>, not <annotation>"))
        return None
    fields = _children(root)
    # Files get renamed and <filename> does not, so the XML file's own name comes first.
    name = stem(path)
    image = layout.find_image(name, path) or layout.find_image(_text(fields, "filename"), path)
    if with_images and not image:
        problems.append(Problem(path, f"its image is missing: none is named {name!r}", fatal=True))
    size = _children(fields["size"]) if "size" in fields else {}
    width, height = _number(size, "width"), _number(size, "height")
    elements = [child for child in root if child.tag.lower() == "object"]
    objects = [_object(element, number) for number, element in enumerate(elements, 1)]
    return Annotation(
        path, image_stem(name), image, (width, height) if math.isfinite(width + height) else (0, 0), objects
    )


def _object(element: Element, number: int) -> Object:
    fields = _children(element)
    name = _text(fields, "name")
    if not name or "bndbox" not in fields:
        raise ValueError(f"object {number} has no <{'bndbox' if name else 'name'}>")
    box = _children(fields["bndbox"])
    corners = [_number(box, tag) for tag in _CORNERS]
    if not math.isfinite(sum(corners)):
        tag = next(tag for tag in _CORNERS if not math.isfinite(_number(box, tag)))
        raise ValueError(f"<{tag}> of object {number} is {_text(box, tag)!r}; it must be a number such as 12 or 12.5")
    difficult = _FLAGS.get(_text(fields, "difficult").lower().removesuffix(".0"))
    if difficult is None:
        raise ValueError(f"<difficult> of object {number} is {_text(fields, 'difficult')!r}; it must be 0 or 1")
    x0, y0, x1, y1 = corners
    return Object(name, from_devkit(min(x0, x1), min(y0, y1), max(x0, x1), max(y0, y1)), difficult)
