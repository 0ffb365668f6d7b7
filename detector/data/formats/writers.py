"""A data set as the files of a format."""

import json
import os
import re
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from xml.etree.ElementTree import Element, SubElement, indent, tostring

import yaml

from detector.data.formats.layout import image_stem, loose, stem
from detector.data.records import Boxes, Records

Splits = Mapping[str, Records]
Files = Iterator[tuple[str, str | Path]]  # each name with its text, or the image to copy there


def file_names(splits: Splits) -> dict[str, str]:
    """For each image a file name whose stem no other has. Namesakes get their folders in front, as in `cam0_1.png`."""
    paths = list(dict.fromkeys(path for records in splits.values() for path in records.paths.tolist()))
    counts = Counter(loose(stem(path)) for path in paths)
    namesakes = [os.path.dirname(path) for path in paths if counts[loose(stem(path))] > 1]
    shared = os.path.commonpath(namesakes) if namesakes else ""
    names, uses = {}, Counter[str]()
    for path in paths:
        name = os.path.relpath(path, shared) if counts[loose(stem(path))] > 1 else os.path.basename(path)
        # What annotation files cannot spell, or lists would take for something else, becomes an underscore.
        name = "".join(each if each.isprintable() and each not in "/\\" else "_" for each in name)
        base, suffix = os.path.splitext(re.sub(r"^[\s.]|\s(?=\.\w+$)", "_", name))
        base = base if image_stem(base) == base else base.replace(".", "_")
        while uses[loose(base)]:
            uses[loose(base)] += 1
            base = f"{base}-{uses[loose(base)]}"
        uses[loose(base)] = 1
        names[path] = base + suffix
    return names


def _images(records: Records, names: dict[str, str]) -> Iterator[tuple[Path, str, list[int], Boxes]]:
    for index, path in enumerate(records.paths.tolist()):
        yield Path(path), names[path], records.sizes[index].tolist(), records.objects.of_image(index)


def coco_files(splits: Splits, classes: tuple[str, ...]) -> Files:
    names = file_names(splits)
    categories = [{"id": label + 1, "name": name} for label, name in enumerate(classes)]
    for split, records in splits.items():
        images = []
        for number, (path, name, (width, height), _) in enumerate(_images(records, names), 1):
            yield f"{split}/{name}", path
            images.append({"id": number, "file_name": name, "width": width, "height": height})
        objects = records.objects
        rows = zip(
            *(each.tolist() for each in (objects.image, objects.label, objects.xyxy, objects.crowd)), strict=True
        )
        annotations = [
            {
                "id": number,
                "image_id": image + 1,
                "category_id": label + 1,
                "bbox": [round(value, 6) for value in (x0, y0, x1 - x0, y1 - y0)],
                "area": round((x1 - x0) * (y1 - y0), 6),
                "iscrowd": int(is_crowd),
            }
            for number, (image, label, (x0, y0, x1, y1), is_crowd) in enumerate(rows, 1)
        ]
        content = {"info": {}, "images": images, "annotations": annotations, "categories": categories}
        yield f"annotations/instances_{split}.json", json.dumps(content)


def yolo_files(splits: Splits, classes: tuple[str, ...]) -> Files:
    names = file_names(splits)
    for split, records in splits.items():
        for path, name, (w, h), objects in _images(records, names):
            objects = objects[~objects.crowd]
            lines = [
                f"{label} {(x0 + x1) / 2 / w:.8f} {(y0 + y1) / 2 / h:.8f} {(x1 - x0) / w:.8f} {(y1 - y0) / h:.8f}\n"
                for label, (x0, y0, x1, y1) in zip(objects.label.tolist(), objects.xyxy.tolist(), strict=True)
            ]
            yield f"images/{split}/{name}", path
            yield f"labels/{split}/{stem(name)}.txt", "".join(lines)
    description = {**{split: f"images/{split}" for split in splits}, "names": dict(enumerate(classes))}
    yield "data.yaml", yaml.safe_dump(description, allow_unicode=True, sort_keys=False)


def voc_files(splits: Splits, classes: tuple[str, ...]) -> Files:
    names = file_names(splits)
    for split, records in splits.items():
        for path, name, size, objects in _images(records, names):
            yield f"JPEGImages/{name}", path
            yield f"Annotations/{stem(name)}.xml", voc_xml(name, size, objects, classes)
        yield f"ImageSets/Main/{split}.txt", "".join(f"{stem(names[path])}\n" for path in records.paths.tolist())
    yield "classes.txt", "".join(f"{name}\n" for name in classes)  # which keeps `CO` and `Co` apart


def voc_xml(filename: str, size: list[int], objects: Boxes, classes: tuple[str, ...]) -> str:
    def add(parent: Element, **values: object) -> None:
        for tag, value in values.items():
            SubElement(parent, tag).text = f"{value:.10g}" if isinstance(value, float) else str(value)

    root = Element("annotation")
    add(root, filename=filename)
    add(SubElement(root, "size"), width=size[0], height=size[1], depth=3)
    for label, (x0, y0, x1, y1), ignored in zip(objects.label, objects.xyxy.tolist(), objects.ignored, strict=True):
        add(element := SubElement(root, "object"), name=classes[label], difficult=int(ignored))
        add(SubElement(element, "bndbox"), xmin=x0 + 1, ymin=y0 + 1, xmax=x1, ymax=y1)
    indent(root)
    return tostring(root, "unicode") + "\n"


WRITERS: dict[str, Callable[[Splits, tuple[str, ...]], Files]] = {
    "coco": coco_files,
    "yolo": yolo_files,
    "voc": voc_files,
}
