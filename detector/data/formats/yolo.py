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
from detector.data.formats.yolo_description import Description, description_files, names_above, read_description
from detector.data.formats.yolo_rows import kind_of_rows, parse_rows, row_objects
from detector.data.images import is_image
from detector.data.walk import walk_files
from detector.utils.errors import UserError
from detector.utils.files import beginning, describe, read_text

_ROW = re.compile(rb"\W*\d[\d.]*([ \t,;]+[-+\d.eE]+){4}")


def recognises(layout: Layout) -> bool:
    if description_files(layout):
        return True
    images = {loose(stem(path)) for path in layout.images} if layout.ending(".txt") else set()
    labels = [path for path in layout.ending(".txt") if loose(stem(path)) in images]
    if not labels and not layout.ending(".xml", ".json", ".csv"):  # as in --data set/train/images
        labels = [_under_labels(image) for image in layout.images]
    return any(os.path.isfile(path) and _has_rows(path) for path in labels[:: max(1, len(labels) // 200)])


def _has_rows(path: str) -> bool:
    return bool(_ROW.match(re.sub(rb"#.*", b"", beginning(path))))


def _under_labels(image: str) -> str:
    return re.sub(r"(?i)(.*)/images/", r"\1/labels/", image.rpartition(".")[0] + ".txt")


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
    names = _class_names(description, layout, reading)
    kind = "boxes" if "kpt_shape" in description.content else source.yolo_rows
    _add_objects(reading.annotations, reading.categories, kind)
    if not names:
        numbers = sorted({int(item.name) for each in reading.annotations for item in each.objects})
        reading.categories[""] = {number: str(number) for number in numbers}
        reading.problems.append(
            Problem(layout.root, "no YAML file or classes.txt names the classes, so their numbers do")
        )
    unnamed = [Annotation(path, stem(image), image=image) for image, path in labels.items() if image not in annotations]
    reading.note([each.image for each in unnamed], f"left out: no split in {description.file} has it", "images")
    reading.annotations += unnamed
    return reading


def _add_objects(annotations: Sequence[Annotation], categories: dict[str, dict[int, str]], kind: str) -> None:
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
            owners[path][0].objects = row_objects(each_rows, categories.get(path) or categories.get("", {}), kind)
        except ValueError as error:
            owners[path][0].fault = str(error)


def _label_files(layout: Layout, images: list[str], reading: Reading) -> dict[str, str]:
    """Each image's label file: under `labels` in place of `images`, beside it, or in a folder of any name."""
    files, labels = {loose(path): path for path in layout.ending(".txt")}, {}
    exact = set(layout.ending(".txt"))
    # Pictures among the labels of another folder's images are masks or drawings.
    twins = {folder: folder_of(_under_labels(f"{folder}/a.png")) for folder in set(map(folder_of, images))}
    for_labels = {twin for folder, twin in twins.items() if twin != folder}
    images = [image for image in images if folder_of(image) not in for_labels]
    for image in images:
        for path in (_under_labels(image), image.rpartition(".")[0] + ".txt"):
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
    orphans = [path for path in rest if path not in used and _has_rows(path)]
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


def _class_names(description: Description, layout: Layout, reading: Reading) -> bool:
    """Fill in the reading's categories. Returns whether anything names or counts them."""
    names, lists = description.names, {} if description.names else name_lists(layout.files)
    stated = [os.path.basename(entry) for entry in description.entries("names")]
    lists = {path: each for path, each in lists.items() if os.path.basename(path) in stated} or lists
    reading.consulted.update(lists)
    if len(set(lists.values())) > 1:
        reading.categories = _nearest_lists(lists, reading.annotations)
        return True
    if not names:
        numbers = map(str, range(int(description.content.get("nc", 0)))) if not description.is_darknet else ()
        names = dict(enumerate(next(iter(lists.values()), numbers)))
    if not names:
        path, names = names_above(layout)
        reading.consulted.add(path)
    reading.categories[""] = names
    return bool(names)


def _nearest_lists(lists: dict[str, tuple[str, ...]], annotations: Sequence[Annotation]) -> dict[str, dict[int, str]]:
    """LabelImg leaves a list in each folder that it saves to, so a label file's numbers are those of the nearest."""
    numbered = {names: dict(enumerate(names)) for names in lists.values()}
    by_folder = defaultdict(set)
    for path, names in lists.items():
        by_folder[folder_of(path)].add(names)
    categories = {}
    for path in (each.source for each in annotations if each.source != each.image):
        folder = folder_of(path)
        while folder and folder not in by_folder:
            folder = folder_of(folder)
        if len(by_folder.get(folder, ())) != 1:
            rivals = " and ".join({names: file for file, names in lists.items()}.values())
            raise UserError(f"--data: {rivals} list different classes, and either could be {path}'s. Make them agree.")
        categories[path] = numbered[next(iter(by_folder[folder]))]
    return categories


def _described_splits(
    description: Description, layout: Layout, names: SplitNames, reading: Reading
) -> dict[str, list[str]]:
    keys = {key: split for key in description.content if (split := names.stated(key) or plain_split(key))}
    if unknown := [key for key in description.content if key not in keys and looks_like_split(key)]:
        raise question(description.file, unknown[0])
    keys = {key: split for key, split in keys.items() if split != SKIP}
    base, places = description.places(list(keys))
    if description.is_darknet and not any(places.values()):
        return {}  # its lists are made by a script, on the computer that trains
    for path in description.entries("path")[:1]:
        if any(places.values()) and os.path.basename(os.path.normpath(path)) not in (".", "..", base.name):
            reading.problems.append(Problem(description.file, f"`path: {path}` is not here, so {base} is used"))
    splits: dict[str, list[str]] = defaultdict(list)
    lists: list[tuple[str, str]] = []
    for key, split in keys.items():
        for entry in description.entries(key):
            if (place := places[entry]) is None:
                # Roboflow and darknet name every split, whether or not there is one.
                is_optional = split == "test" or (
                    split == "val" and (description.is_darknet or "roboflow" in description.content)
                )
                start = "".join(f" under `path: {path}`" for path in description.entries("path")[:1])
                message = f"`{key}: {entry}` does not exist{start}"
                reading.problems.append(Problem(description.file, message, not is_optional))
            elif place.is_dir():
                splits[split] += filter(is_image, walk_files(place))
            elif is_image(place.name):
                splits[split].append(str(place))
            else:
                splits[split] += []
                lists.append((split, str(place)))
    if description.is_darknet:
        lists += _lists_beside(lists, layout, names)
    if lists:
        # Names in a list mean the images under `path`, and not their namesakes beside the YAML file.
        is_elsewhere = not (layout.holds(str(base)) or all(layout.holds(path) for _, path in lists))
        _add_listed(splits, lists, Layout(base) if is_elsewhere else layout, reading, not description.is_darknet)
    if description.is_darknet:  # in the order of the folder, as for lists that are found by name
        splits = {name: sorted(images, key=lambda image: image.split(os.sep)) for name, images in splits.items()}
    found = {name: list(dict.fromkeys(images)) for name, images in splits.items() if images}
    if not found and not description.is_darknet and (fatal := [each for each in reading.problems if each.fatal]):
        raise UserError(f"{description.file}: none of its splits has images. {fatal[0].message}.")
    return found


def _lists_beside(lists: list[tuple[str, str]], layout: Layout, names: SplitNames) -> list[tuple[str, str]]:
    """A `.data` file has no key for test images, so their list lies unnamed beside the others."""
    taken, paths = {split for split, _ in lists} | {SKIP, "trainval"}, {path for _, path in lists}
    folders = set(map(folder_of, paths))
    return [
        (split, path)
        for path in layout.ending(".txt")
        if folder_of(path) in folders and path not in paths and not _has_rows(path)
        if (split := names.stated(stem(path)) or plain_split(stem(path))) and split not in taken
    ]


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
