"""YOLO text: a file of rows for each image, and the class names in a YAML file or classes.txt."""

import math
import os
import re
from pathlib import Path
from typing import Any

import yaml

from detector.data.formats.annotations import Annotation, Object, Problem, Reading
from detector.data.formats.layout import Layout, loose, split_in, split_name, stem
from detector.data.images import is_image
from detector.data.walk import walk_files
from detector.utils.errors import UserError
from detector.utils.files import beginning, describe, parse_file, read_text

_NAME_LISTS = ("classes.txt", "_darknet.labels", "labels.txt")
_ROW = re.compile(rb"\W*\d[\d.]*([\s,;]+[-+\d.eE]+){4}")
_FRACTION_LIMIT = 2  # a coordinate beyond this is in pixels, not slightly over the edge


def _descriptions(layout: Layout) -> list[str]:
    found = [path for path in layout.ending(".yaml", ".yml") if re.search(rb"(?i)\bnames\W? *:", beginning(path))]
    return [path for path in found if len(layout.folders(path)) == min(len(layout.folders(each)) for each in found)]


def recognises(layout: Layout) -> bool:
    if _descriptions(layout):
        return True
    images = {loose(stem(path)) for path in layout.images}
    labels = [path for path in layout.ending(".txt") if loose(stem(path)) in images]
    return any(_ROW.match(beginning(path).lstrip()) for path in labels[:: max(1, len(labels) // 200)])


def read(layout: Layout, with_images: bool) -> Reading:
    reading, descriptions = Reading(), _descriptions(layout)
    if len(descriptions) > 1:
        raise UserError(f"--data: {' and '.join(descriptions)} each describe a data set. Name the one that you mean.")
    description = parse_file(descriptions[0], _parse_yaml) if descriptions else {}
    stated = description.get("names") or _listed_names(layout)
    names = {number: reading.declare(name, number) for number, name in stated.items()}
    splits = _described_splits(description, Path(descriptions[0]), reading) if descriptions else {}
    if not splits:
        for image in layout.images:
            splits.setdefault(layout.split_of(image) or "train", []).append(image)
    labels, annotations = _LabelFiles(layout), {}
    for image in dict.fromkeys(image for images in splits.values() for image in images):
        path = labels.of(image)
        try:
            objects = _objects(read_text(path), names) if path else []
            annotations[image] = Annotation(path or image, stem(image), image, objects=objects, fractions=True)
        except (OSError, ValueError) as error:
            reading.problems.append(Problem(path, describe(error), fatal=True))
    reading.splits = {
        name: [annotations[image] for image in images if image in annotations] for name, images in splits.items()
    }
    if not names:
        numbers = sorted({int(item.name) for each in annotations.values() for item in each.objects})
        reading.class_ids = {str(number): number for number in numbers}
        reading.problems.append(
            Problem(str(layout.root), "no YAML file or classes.txt names the classes, so their numbers do")
        )
    if orphans := labels.unused():
        reading.problems.append(
            Problem(orphans[0], f"left out: it has no image in any split ({len(orphans)} such label files)")
        )
    return reading


class _LabelFiles:
    """Finds an image's label file: under `labels` in place of `images`, beside it, or the only one of that name."""

    def __init__(self, layout: Layout) -> None:
        self.layout, self._used = layout, set[str]()
        self._by_path = {loose(path): path for path in layout.ending(".txt")}
        self._by_name: dict[str, list[str]] = {}
        for path in self._by_path.values():
            self._by_name.setdefault(loose(stem(path)), []).append(path)

    def of(self, image: str) -> str:
        beside = os.path.splitext(image)[0] + ".txt"
        for path in (re.sub(r"(?i)(.*)/images/", r"\1/labels/", beside), beside):
            if found := self._by_path.get(loose(path)) or (os.path.isfile(path) and path):
                self._used.add(found)
                return found
        for path in self._by_name.get(loose(stem(image)), []):
            if self.layout.find_image(stem(path), path, self.layout.split_of(path)) == image and path not in self._used:
                self._used.add(path)
                return path
        return ""

    def unused(self) -> list[str]:
        return [path for path in self._by_path.values() if path not in self._used and _ROW.match(beginning(path))]


def _parse_yaml(text: str) -> dict[str, Any]:
    try:
        # Everything as text: a class called `no` or `01` stays what it is.
        content = yaml.load(text, yaml.BaseLoader)
    except yaml.YAMLError as error:
        raise ValueError(f"it is not valid YAML: {' '.join(str(error).split())}") from None
    content = {str(key).lower(): value for key, value in content.items()} if isinstance(content, dict) else {}
    names = content.get("names")
    names = dict(enumerate(names)) if isinstance(names, list) else names
    if not (
        isinstance(names, dict)
        and all(str(key).isdecimal() and isinstance(name, str) and name.strip() for key, name in names.items())
    ):
        raise ValueError("`names` must be a list of class names, or a map from numbers to names")
    return content | {"names": dict(sorted((int(key), name) for key, name in names.items()))}


def _listed_names(layout: Layout) -> dict[int, str]:
    files = [
        path
        for path in layout.files
        if os.path.basename(path).lower() in _NAME_LISTS or path.lower().endswith(".names")
    ]
    lists = {tuple(line.strip() for line in parse_file(path, str.splitlines) if line.strip()): path for path in files}
    if len(lists) > 1:
        raise UserError(f"--data: {' and '.join(lists.values())} list different classes. Make them agree.")
    return dict(enumerate(next(iter(lists), ())))


def _described_splits(description: dict[str, Any], file: Path, reading: Reading) -> dict[str, list[str]]:
    splits: dict[str, list[str]] = {}
    for key, value in description.items():
        if split_in(key) != split_name(key):
            continue
        for entry in value if isinstance(value, list) else [value]:
            if not isinstance(entry, str) or entry in ("", "null", "~"):
                continue
            place = _located(entry, file.parent, description.get("path"))
            if place is None:
                message = f"`{key}: {entry}` does not exist"
                reading.problems.append(Problem(str(file), message, fatal=split_name(key) != "test"))
            else:
                splits.setdefault(split_name(key), []).extend(_images_at(place, file.parent, reading))
    return {name: images for name, images in splits.items() if images}


def _located(entry: str, folder: Path, root: object = None) -> Path | None:
    """Such files travel, and their paths stay behind. The longest end of the path that exists here is the one meant."""
    path = Path(entry.replace("\\", "/"))
    parts = [part for part in path.parts if part not in ("/", "..")]
    near = [folder.joinpath(*parts[start:]) for start in range(len(parts))]
    stated = [folder / root / path] if isinstance(root, str) else []
    # Roboflow writes ../train/images for a folder beside the file, so what lies inside the data set comes first.
    candidates = [*(near[:1] if not path.is_absolute() else []), *stated, folder / path, *near]
    return next((Path(os.path.normpath(each)) for each in candidates if each.exists()), None)


def _images_at(place: Path, folder: Path, reading: Reading) -> list[str]:
    if place.is_dir():
        return [path for path in walk_files(place) if is_image(path)]
    images = []
    for line in filter(None, map(str.strip, parse_file(place, str.splitlines))):
        if image := _located(line, place.parent) or _located(line, folder):
            images.append(str(image))
        else:
            reading.problems.append(Problem(str(place), f"it lists {line!r}, which does not exist", fatal=True))
    return images


def _objects(text: str, names: dict[int, str]) -> list[Object]:
    objects = []
    for number, line in enumerate(text.splitlines(), 1):
        if not (fields := line.split()):
            continue
        try:
            label, *values = map(float, fields)
        except ValueError:
            label, values = math.nan, []
        # 4: a box. 5: a box and a score. More: the corners of a polygon.
        if not (
            label.is_integer()
            and math.isfinite(sum(values))
            and (len(values) in (4, 5) or (len(values) > 5 and len(values) % 2 == 0))
        ):
            raise ValueError(
                f"line {number} is not `CLASS X Y WIDTH HEIGHT` or `CLASS X1 Y1 X2 Y2 ...`, "
                f"with spaces and decimal points: {line[:60]!r}"
            )
        if label < 0 or (names and label not in names):
            raise ValueError(
                f"line {number} has class {label:g}, "
                f"but the names go from {min(names, default=0)} to {max(names, default=0)}"
            )
        if max(values) > _FRACTION_LIMIT:
            raise ValueError(
                f"line {number} has {max(values):g}, but YOLO coordinates are fractions of the image, from 0 to 1"
            )
        if len(values) > 5:
            box = (min(values[0::2]), min(values[1::2]), max(values[0::2]), max(values[1::2]))
        else:
            x, y, width, height = values[:4]
            box = (x - width / 2, y - height / 2, x + width / 2, y + height / 2)
        objects.append(Object(names[int(label)] if names else str(int(label)), box))
    return objects
