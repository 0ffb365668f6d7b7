"""Scoring detections that come in a file: COCO results, the output of `predict`, or the devkit's files."""

import dataclasses
import json
import math
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from detector.data.dataset import Dataset
from detector.data.formats.layout import image_stem
from detector.data.records import Records, merged_classes, positions
from detector.evaluation.category_ids import Numbering, class_names
from detector.evaluation.detections import Detections
from detector.evaluation.devkit import read_devkit
from detector.evaluation.image_index import ImageIndex
from detector.evaluation.metrics import detection_metrics
from detector.utils.files import MAX_LARGE_FILE_BYTES, parse_file
from detector.utils.garbage import no_garbage_collection


class _Result(msgspec.Struct, gc=False):
    """A row of COCO results, or of `detector predict --json`."""

    score: float
    image_id: int | str | None = None
    category_id: int | None = None
    bbox: tuple[float, float, float, float] | None = None
    file_name: str | None = None
    category: str | None = None
    image: str | None = None
    label: str | None = None
    box: tuple[float, float, float, float] | None = None


@no_garbage_collection()
def score_file(path: Path, dataset: Dataset, split: str, numbering: Numbering = "auto") -> dict[str, Any]:
    """The metrics of the file's detections, with `left_out_classes` and `notes`."""
    records = dataset.split(split, "--split")
    images = ImageIndex(records, split, (path for each in dataset.splits.values() for path in each.paths.tolist()))
    notes: list[str] = []
    if path.suffix.lower() == ".json":
        declared = dataset.category_ids.get(split, {})
        found, names, notes = parse_file(
            path, lambda text: _parse_results(text, records, images, declared, numbering), MAX_LARGE_FILE_BYTES
        )
    else:
        found, names = read_devkit(path, images, records.classes)
    if not len(found):
        notes.append(f"{path} holds no detections.")
    classes = merged_classes(records.classes, list(dict.fromkeys(names)))
    if unknown := list(classes[len(records.classes) :]):
        notes.append(f"Left out of the means, as the data has no such classes: {', '.join(unknown)}")
    found = dataclasses.replace(found, label=positions(names, classes)[found.label])
    return {**detection_metrics(found, records.with_classes(classes)), "left_out_classes": unknown, "notes": notes}


def _parse_results(
    text: str, records: Records, images: ImageIndex, declared: dict[str, int], numbering: Numbering
) -> tuple[Detections, list[str], list[str]]:
    """The detections, the class name of each label, and notes. Classes go by name where a row has one, else by id."""
    try:
        # msgspec's own parser rejects the escapes of file names that are not UTF-8.
        rows = msgspec.convert(json.loads(text), list[_Result], strict=False)
    except json.JSONDecodeError as error:
        raise ValueError(f"it is not valid JSON: {error}") from None
    image_of, table = _image_finder(rows, records, images), []
    for number, row in enumerate(rows, 1):
        try:
            table.append((image_of(row), row.score, *_box_of(row)))
        except ValueError as error:
            raise ValueError(f"row {number}: {error}") from None
    columns = np.array(table).reshape(-1, 6)
    ids = np.array([row.category_id or 0 for row in rows], np.int64)
    found = Detections(columns[:, 0].astype(np.int64), columns[:, 2:], columns[:, 1], ids)
    is_nameless = np.array([not (row.label or row.category) for row in rows], bool)
    name_of, notes = class_names(found[is_nameless], records, declared, numbering)
    label_of: dict[str, int] = {}
    labels = [
        label_of.setdefault(row.label or row.category or name_of[row.category_id or 0], len(label_of)) for row in rows
    ]
    # Spaces around a name make no class of its own.
    return dataclasses.replace(found, label=np.array(labels, np.int64)), [name.strip() for name in label_of], notes


def _box_of(row: _Result) -> tuple[float, ...]:
    box = row.box or (row.bbox and (*row.bbox[:2], row.bbox[0] + row.bbox[2], row.bbox[1] + row.bbox[3]))
    if not box or not math.isfinite(row.score + sum(box)):
        raise ValueError("it needs a `bbox` and a `score` that are numbers")
    if not (row.label or row.category) and not (row.category_id is not None and abs(row.category_id) < 2**63):
        raise ValueError("it needs a `category_id`, or a class name as `label`")
    return box


def _image_finder(rows: list[_Result], records: Records, images: ImageIndex) -> Callable[[_Result], int]:
    """Whether `image_id` is the data's id or comes from the file's name is settled once, for all rows."""
    by_id, by_digits = defaultdict(list), defaultdict(list)
    for image, (number, name) in enumerate(zip(records.numbers.tolist(), records.ids.tolist(), strict=True)):
        by_id[number].append(image)
        by_digits[name.lstrip("0")].append(image)
    keys = {(row.image or row.file_name, row.image_id) for row in rows}
    named = [(name, str(number)) for name, number in keys if name]
    are_ids = (
        all(str(number) in by_id for _, number in keys)
        and all(set(by_id[number]).intersection(images.candidates(name)) for name, number in named)
        # Ultralytics repeats a file's name as its id, which then tells no namesakes apart.
        and not (named and all(image_stem(name).lstrip("0") == number.lstrip("0") for name, number in named))
    )

    def image_of(row: _Result) -> int:
        name, number = row.image or row.file_name, row.image_id
        if are_ids and (len(by_id[str(number)]) == 1 or not name):
            return images.only(by_id[str(number)], number)
        if name or (isinstance(number, str) and not number.isdecimal()):
            return images.find(name or str(number))
        same_digits = by_digits.get(str(number).lstrip("0"), [])
        return images.only([at for at in same_digits if records.ids[at] == number] or same_digits, number)

    # Blame an id that is wrong however it is read, not a sound one in an earlier row.
    numbers = [number for name, number in keys if not name and isinstance(number, int)]
    if strays := [each for each in numbers if str(each) not in by_id and str(each).lstrip("0") not in by_digits]:
        raise images.absent(min(strays))
    return image_of
