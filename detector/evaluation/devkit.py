"""The VOC devkit's results: a text file of detections for each class."""

import math
import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from urllib.parse import unquote

import numpy as np

from detector.data.formats.layout import loose
from detector.data.formats.voc import from_devkit
from detector.data.records import positions
from detector.evaluation.detections import Detections
from detector.evaluation.image_index import ImageIndex
from detector.utils.errors import UserError
from detector.utils.files import MAX_LARGE_FILE_BYTES, parse_file


def devkit_file_names(classes: Sequence[str]) -> dict[str, str]:
    """What a file name cannot hold is spelled as in a URL, and so are small letters where only case tells two apart."""
    alike = Counter(map(loose, classes))

    def spelled(name: str) -> str:
        return "".join(
            "".join(f"%{byte:02X}" for byte in letter.encode())
            if letter in '%/\\:*?"<>|' or not letter.isprintable() or (letter.islower() and alike[loose(name)] > 1)
            else letter
            for letter in name
        )

    return {name: f"comp4_det_test_{spelled(name)}.txt" for name in classes}


def devkit_files(folder: Path) -> list[Path]:
    """The files of a folder that are named as the devkit names its results."""
    return [file for file in _text_files(folder) if re.match(r"comp\d", file.name.lower())]


def _text_files(folder: Path) -> list[Path]:
    return sorted(file for file in folder.glob("*") if file.suffix.lower() == ".txt" and file.name[0] != ".")


def read_devkit(path: Path, images: ImageIndex, classes: Sequence[str]) -> tuple[Detections, list[str]]:
    """One `comp4_det_test_CLASS.txt` or a folder of them. Also returns the class name of each label."""
    files = (devkit_files(path) or _text_files(path)) if path.is_dir() else [path]
    if not files:
        raise UserError(f"--detections: {path} holds no files like comp4_det_test_CLASS.txt.")
    names, parts, seen = [_class_of(file, classes) for file in files], [], dict[int | str, Path]()
    for label, (file, name, known) in enumerate(zip(files, names, positions(names, classes).tolist(), strict=True)):
        if (first := seen.setdefault(name if known < 0 else known, file)) != file:
            raise UserError(f"{first} and {file} both hold detections of {name!r}. Keep one.")
        rows = np.array(parse_file(file, lambda text: _rows(text, images), MAX_LARGE_FILE_BYTES)).reshape(-1, 6)
        parts.append(Detections(rows[:, 0].astype(np.int64), rows[:, 2:], rows[:, 1], np.full(len(rows), label)))
    return Detections.joined(parts), names


def _class_of(file: Path, classes: Sequence[str]) -> str:
    """The class that the file's name ends with. A devkit-style name may state a class that the data lacks."""
    stated = re.fullmatch(r"comp\d.*?_det_[^_]+_(.+)", file.stem, re.IGNORECASE)
    words = file.stem.split("_")
    for ending in [stated[1]] if stated else ["_".join(words[start:]) for start in range(len(words))]:
        for name in (unquote(ending), ending):
            if positions([name], classes)[0] >= 0:
                return name
        # Other tools write an underscore for what a file name cannot hold.
        meant = [name for name in classes if loose(re.sub("[/: ]", "_", name)) == loose(ending.replace(" ", "_"))]
        if len(meant) > 1:
            rename = devkit_file_names(classes)[meant[0]]
            raise UserError(f"{file} could hold {meant[0]!r} or {meant[1]!r}. For the first, name it {rename}.")
        if meant:
            return meant[0]
    if not stated:
        raise UserError(f"{file}: its name does not end with a class. The data's classes are: {', '.join(classes)}.")
    return unquote(stated[1])


def _rows(text: str, images: ImageIndex) -> list[tuple[float, ...]]:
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
        try:
            rows.append((images.find(name), score, *box))
        except ValueError as error:
            raise ValueError(f"line {number}: {error}") from None
    return rows
