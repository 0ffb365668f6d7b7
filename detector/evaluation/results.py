"""Detections in other tools' files."""

import math
import re
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from detector.data.formats.layout import image_stem, loose
from detector.data.formats.voc import from_devkit
from detector.data.records import Records, merged_classes, positions
from detector.evaluation.detections import Detections
from detector.utils.errors import UserError
from detector.utils.files import MAX_LARGE_FILE_BYTES, parse_file
from detector.utils.garbage import no_garbage_collection


@no_garbage_collection()
def read_devkit(path: Path, records: Records, split: str) -> tuple[Detections, Records]:
    """One `comp4_det_test_CLASS.txt` or a folder of them.

    The records come back with any class that only the files name.
    """
    files = (
        sorted(file for file in path.iterdir() if file.suffix.lower() == ".txt" and file.name[0] != ".")
        if path.is_dir()
        else [path]
    )
    named = [file for file in files if re.match(r"comp\d", file.name.lower())] or files
    if not named:
        raise UserError(f"--detections: {path} holds no files like comp4_det_test_CLASS.txt.")
    image_of = {loose(name): index for index, name in enumerate(records.ids.tolist())}
    classes, parts, seen = list(records.classes), [], dict[int, Path]()
    for file in named:
        label = _label_of(file, classes)
        if seen.setdefault(label, file) != file:
            raise UserError(f"{seen[label]} and {file} both hold detections of {classes[label]!r}. Keep one.")
        rows = np.array(parse_file(file, lambda text: _rows(text, image_of, split), MAX_LARGE_FILE_BYTES)).reshape(
            -1, 6
        )
        parts.append(Detections(rows[:, 0].astype(np.int64), rows[:, 2:], rows[:, 1], np.full(len(rows), label)))
    return Detections.joined(parts), records.with_classes(classes)


def _label_of(file: Path, classes: list[str]) -> int:
    """The class that the file's name ends with. A devkit-style name of another class adds that to `classes`."""
    stated = re.fullmatch(r"comp\d.*?_det_[^_]+_(.+)", file.stem, re.IGNORECASE)
    words = file.stem.split("_")
    for ending in [stated[1]] if stated else ["_".join(words[start:]) for start in range(len(words))]:
        if (label := positions([ending], classes)[0]) >= 0:
            return int(label)
    if not stated:
        raise UserError(f"{file}: its name does not end with a class. The data's classes are: {', '.join(classes)}.")
    classes.append(stated[1])
    return len(classes) - 1


def _rows(text: str, image_of: dict[str, int], split: str) -> list[tuple[float, ...]]:
    rows: list[tuple[float, ...]] = []
    for number, line in enumerate(text.splitlines(), 1):
        if not line.strip():
            continue
        name, *fields = line.strip().rsplit(maxsplit=5)
        try:
            score, *corners = values = [float(field) for field in fields]
            box = from_devkit(*corners)
        except (ValueError, TypeError):
            values = [math.nan]
        if not math.isfinite(sum(values)):
            raise ValueError(f"line {number} is not `IMAGE SCORE XMIN YMIN XMAX YMAX`: {line[:80]!r}")
        image = image_of[name] if name in image_of else image_of.get(loose(image_stem(name)))
        if image is None:
            raise ValueError(f"line {number}: image {name!r} is not in the {split} split; check --split and --data")
        rows.append((image, score, *box))
    return rows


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


def read_results(path: Path, records: Records, split: str, class_ids: dict[str, int]) -> tuple[Detections, Records]:
    """A JSON list. Images go by file name where a row has one, else by id; classes by name, else by id."""
    by_name = {loose(name): index for index, name in enumerate(records.ids.tolist())}
    by_number = {
        number or name.lstrip("0") or "0": index
        for index, (number, name) in enumerate(zip(records.numbers.tolist(), records.ids.tolist(), strict=True))
    }
    name_of = {number: name for name, number in class_ids.items()} or dict(enumerate(records.classes, 1))

    def parse(text: str) -> list[tuple[Any, ...]]:
        rows = []
        for number, row in enumerate(msgspec.json.decode(text, type=list[_Result], strict=False), 1):
            named, name = row.image or row.file_name, row.label or row.category or name_of.get(row.category_id)  # type: ignore[arg-type]
            image = None if named else by_number.get(str(row.image_id))
            image = by_name.get(loose(image_stem(named or str(row.image_id)))) if image is None else image
            if image is None:
                raise ValueError(
                    f"row {number}: image {named or row.image_id!r} is not in the {split} split; "
                    "check --split and --data"
                )
            if name is None:
                raise ValueError(f"row {number}: the data has no category with id {row.category_id}")
            box = row.box or (row.bbox and (*row.bbox[:2], row.bbox[0] + row.bbox[2], row.bbox[1] + row.bbox[3]))
            if not box or not math.isfinite(row.score + sum(box)):
                raise ValueError(f"row {number} needs a `bbox` and a `score` that are numbers")
            rows.append((name, image, row.score, *box))
        return rows

    rows = parse_file(path, parse, MAX_LARGE_FILE_BYTES)
    names = list(dict.fromkeys(row[0] for row in rows))
    classes = merged_classes(records.classes, names)
    label_of, table = (
        dict(zip(names, positions(names, classes), strict=True)),
        np.array([row[1:] for row in rows]).reshape(-1, 6),
    )
    labels = np.array([label_of[row[0]] for row in rows], np.int64)
    return Detections(table[:, 0].astype(np.int64), table[:, 2:], table[:, 1], labels), records.with_classes(classes)
