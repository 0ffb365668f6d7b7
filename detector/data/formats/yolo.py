"""YOLO text: a file of rows for each image, and the class names in a YAML file or classes.txt."""

import os
import re
from collections import defaultdict
from collections.abc import Sequence

from detector.config.source import Source
from detector.data.formats.annotations import UNPARSABLE, Annotation, Problem, Reading
from detector.data.formats.classes import name_lists
from detector.data.formats.layout import Layout, folder_of, loose, plain_split, stem
from detector.data.formats.lookup import Finder, Wanted, is_mask
from detector.data.formats.split_lists import lines_of
from detector.data.formats.split_names import SKIP, SplitNames, looks_like_split, question
from detector.data.formats.yolo_description import Description, description_files, read_description
from detector.data.formats.yolo_rows import kind_of_rows, parse_rows, row_objects
from detector.data.images import is_image
from detector.data.walk import walk_files
from detector.utils.errors import UserError
from detector.utils.files import beginning, describe, read_text

_ROW = re.compile(rb"\W*\d[\d.]*([ \t,;]+[-+\d.eE]+){4}")


def recognises(layout: Layout) -> bool:
    if description_files(layout):
        return True
    if not layout.ending(".txt"):
        return False
    images = {loose(stem(path)) for path in layout.images}
    labels = [path for path in layout.ending(".txt") if loose(stem(path)) in images]
    return any(_ROW.match(beginning(path).lstrip()) for path in labels[:: max(1, len(labels) // 200)])


def read(layout: Layout, source: Source) -> Reading:
    reading, description = Reading(), read_description(layout)
    reading.consulted.add(description.file)
    splits = _described_splits(description, layout, SplitNames(source.split_map), reading)
    described = list(dict.fromkeys(image for images in splits.values() for image in images))
    labels = _label_files(layout, list(dict.fromkeys([*layout.images, *described])), reading)
    annotations = {
        image: Annotation(labels.get(image, image), stem(image), image, fractions=True, image=image)
        for image in described or _labelled_or_background(layout, labels)
    }
    reading.annotations = list(annotations.values())
    reading.splits = {name: [annotations[image] for image in images] for name, images in splits.items()}
    names = description.names or _listed_names(description, layout, reading)
    _add_objects(reading.annotations, names, "boxes" if "kpt_shape" in description.content else source.yolo_rows)
    if not names:
        numbers = sorted({int(item.name) for each in reading.annotations for item in each.objects})
        names = {number: str(number) for number in numbers}
        reading.problems.append(
            Problem(layout.root, "no YAML file or classes.txt names the classes, so their numbers do")
        )
    reading.categories[""] = names
    return reading


def _add_objects(annotations: Sequence[Annotation], names: dict[int, str], kind: str) -> None:
    owners, rows = defaultdict(list), {}
    for each in annotations:
        if each.source != each.image:
            owners[each.source].append(each)
    for path, (first, *others) in owners.items():
        try:
            if others:
                raise ValueError(f"its image could be {first.image} or {others[0].image}; remove or rename one")
            rows[path] = parse_rows(read_text(path))
        except UNPARSABLE as error:
            for each in owners[path]:
                each.fault = describe(error)
    kind = kind_of_rows(rows) if kind == "auto" else kind
    for path, each_rows in rows.items():
        try:
            owners[path][0].objects = row_objects(each_rows, names, kind)
        except ValueError as error:
            owners[path][0].fault = str(error)


def _label_files(layout: Layout, images: list[str], reading: Reading) -> dict[str, str]:
    """Each image's label file: under `labels` in place of `images`, beside it, or in a folder of any name."""
    files, labels = {loose(path): path for path in layout.ending(".txt")}, {}
    exact = set(layout.ending(".txt"))
    for image in images:
        beside = image.rpartition(".")[0] + ".txt"
        for path in (re.sub(r"(?i)(.*)/images/", r"\1/labels/", beside), beside):
            is_there = path in exact or (not layout.holds(path) and os.path.isfile(path))
            if found := path if is_there else files.get(loose(path)):
                labels[image] = found
                break
    used = set(labels.values())
    settled = set(map(folder_of, (*labels, *used)))
    rest = [path for path in layout.ending(".txt") if path not in used]
    if elsewhere := [path for path in rest if folder_of(path) not in settled]:
        finder = Finder(layout, (image for image in images if folder_of(image) not in settled))
        found_images = finder.find([Wanted(stem(path), folder_of(path)) for path in elsewhere])
        for path, candidates in zip(elsewhere, found_images, strict=True):
            if rivals := [labels[image] for image in candidates if image in labels]:
                raise UserError(f"{rivals[0]} and {path} could both be the labels of {candidates[0]}. Remove one.")
            labels |= dict.fromkeys(candidates, path)
    used = set(labels.values())
    orphans = [path for path in rest if path not in used and _ROW.match(beginning(path))]
    reading.note(orphans, "left out: it has no image", "label files")
    return labels


def _labelled_or_background(layout: Layout, labels: dict[str, str]) -> list[str]:
    """An image with no label file is an empty scene, unless it lies apart from all that are labelled."""
    labelled = set(map(folder_of, labels))
    tops = {layout.parts(folder)[:1] for folder in labelled}
    return [
        image
        for image in layout.images
        if (folder := folder_of(image)) in labelled
        or re.search("background|negative|empty", "/".join(layout.parts(folder)).lower())
        or (layout.parts(folder)[:1] in tops and not is_mask(image, layout))
    ]


def _listed_names(description: Description, layout: Layout, reading: Reading) -> dict[int, str]:
    lists = name_lists(layout)
    stated = [os.path.basename(entry) for entry in description.entries("names")]
    lists = {path: names for path, names in lists.items() if os.path.basename(path) in stated} or lists
    distinct = {names: path for path, names in lists.items()}
    if len(distinct) > 1:
        raise UserError(f"--data: {' and '.join(distinct.values())} list different classes. Make them agree.")
    reading.consulted.update(lists)
    numbers = map(str, range(int(description.content.get("nc", 0)))) if not description.is_darknet else ()
    return dict(enumerate(next(iter(distinct), numbers)))


def _described_splits(
    description: Description, layout: Layout, names: SplitNames, reading: Reading
) -> dict[str, list[str]]:
    keys = {key: split for key in description.content if (split := names.stated(key) or plain_split(key))}
    if unknown := [key for key in description.content if key not in keys and looks_like_split(key)]:
        raise question(description.file, unknown[0])
    keys = {key: split for key, split in keys.items() if split != SKIP}
    places = description.places(list(keys))
    if description.is_darknet and not any(places.values()):
        return {}  # its lists are made by a script, on the computer that trains
    splits: dict[str, list[str]] = defaultdict(list)
    lists: list[tuple[str, str]] = []
    for key, split in keys.items():
        for entry in description.entries(key):
            if (place := places[entry]) is None:
                # Roboflow and darknet name every split, whether or not there is one.
                is_optional = split == "test" or (
                    split == "val" and (description.is_darknet or "roboflow" in description.content)
                )
                reading.problems.append(Problem(description.file, f"`{key}: {entry}` does not exist", not is_optional))
            elif place.is_dir():
                splits[split] += filter(is_image, walk_files(place))
            elif is_image(place.name):
                splits[split].append(str(place))
            else:
                splits[split] += []
                lists.append((split, str(place)))
    _add_listed(splits, lists, layout, reading, is_strict=not description.is_darknet)
    if description.is_darknet:  # in the order of the folder, as for lists that are found by name
        splits = {name: sorted(images, key=lambda image: image.split(os.sep)) for name, images in splits.items()}
    found = {name: list(dict.fromkeys(images)) for name, images in splits.items() if images}
    if places and not found and not description.is_darknet and any(each.fatal for each in reading.problems):
        raise UserError(f"{description.file}: none of its splits has images. {reading.problems[0].message}.")
    return found


def _add_listed(
    splits: dict[str, list[str]], lists: list[tuple[str, str]], layout: Layout, reading: Reading, is_strict: bool
) -> None:
    """Darknet itself passes over a listed image that is not there."""
    lines = [(split, path, line) for split, path in lists for line in lines_of(path)]
    reading.consulted.update(path for _, path in lists)
    wanted = [Wanted(line, folder_of(path), stem(path)) for _, path, line in lines]
    found = Finder(layout, layout.images).find(wanted) if wanted else []
    for (split, path, line), images in zip(lines, found, strict=True):
        if len(images) == 1:
            splits[split] += images
        else:
            cause = f"could be {images[0]} or {images[1]}" if images else "does not exist"
            reading.problems.append(Problem(path, f"it lists {line!r}, which {cause}", is_strict or bool(images)))
