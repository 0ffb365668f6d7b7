"""Predictions as files, written as they come."""

import json
import os
import re
from collections import Counter
from collections.abc import Iterable
from contextlib import ExitStack
from pathlib import Path
from typing import Any, Self, TextIO

from detector.data.images import read_image
from detector.inference.predictor import Prediction
from detector.report.drawing import Mark, class_colour, draw_marks, label_text
from detector.tasks.model import Model
from detector.utils.errors import UserError
from detector.utils.files import OUTPUT_MARKER, make_output_folder, replacing, write_file


def json_rows(prediction: Prediction) -> list[dict[str, Any]]:
    return [
        {"image": prediction.image, "label": found.label, "score": found.score}
        | ({"box": found.box} if found.box else {})
        for found in prediction.found
    ]


class JsonList:
    """One JSON list, never held whole."""

    def __init__(self, file: TextIO) -> None:
        self.file, self._before_next = file, "["

    def __enter__(self) -> Self:
        return self

    def extend(self, rows: Iterable[Any]) -> None:
        for row in rows:
            self.file.write(f"{self._before_next}\n{json.dumps(row)}")
            self._before_next = ","

    def __exit__(self, *_: object) -> None:
        self.file.write("[]\n" if self._before_next == "[" else "\n]\n")


class PredictionFolder(ExitStack):
    def __init__(self, folder: Path, kind: str, draw: bool, paths: list[str], model: Model) -> None:
        super().__init__()
        if kind != "json" and not model.task.has_boxes:
            raise UserError(
                f"--format {kind} holds boxes, and a {model.config.settings.task} model gives none. Use json."
            )
        self.folder, self.kind, self.draw, self.classes = folder, kind, draw, model.classes
        self.names = _distinct_names(paths)
        self.class_ids = model.config.class_ids or {
            name: label + (kind == "coco") for label, name in enumerate(model.classes)
        }
        self._claim()
        self._lists: dict[str, TextIO] = {}
        if kind in ("json", "coco"):
            self._rows = self.enter_context(
                JsonList(self._open("predictions.json" if kind == "json" else "coco_results.json"))
            )
        elif kind == "voc":
            self._lists = {
                name: self._open(f"comp4_det_test_{re.sub(r'[/:]', '_', name)}.txt") for name in self.classes
            }
        else:
            names = {number: name for name, number in self.class_ids.items()}
            write_file(
                folder / "classes.txt", "".join(f"{names.get(number, number)}\n" for number in range(max(names) + 1))
            )

    def _claim(self) -> None:
        """Results replace earlier results, but never a data set's own images or labels."""
        make_output_folder(self.folder)
        if not (self.folder / OUTPUT_MARKER).exists():
            for name in (
                "images",
                "labels",
                "classes.txt",
                "predictions.json",
                "coco_results.json",
                "comp4_det_test_*",
            ):
                for path in self.folder.glob(name):
                    raise UserError(
                        f"--out: {path} is not from `detector predict`, and could be overwritten. "
                        "Choose another folder."
                    )

    def _open(self, name: str) -> TextIO:
        return self.enter_context(self.enter_context(replacing(self.folder / name)).open("w", encoding="utf-8"))

    def add(self, prediction: Prediction) -> None:
        assert prediction.image
        name, (width, height) = self.names[prediction.image], prediction.size
        boxes = [(found, *found.box) for found in prediction.found if found.box]
        if self.kind == "json":
            self._rows.extend(json_rows(prediction))
        elif self.kind == "coco":
            # COCO's own files are named by their ids. For others, `evaluate` finds the image by its file name.
            number = re.fullmatch(r"(?:COCO_\w+_)?([0-9]+)", Path(prediction.image).stem)
            image = {"image_id": int(number[1]) if number else name, "file_name": os.path.basename(prediction.image)}
            self._rows.extend(
                image
                | {
                    "category_id": self.class_ids[found.label],
                    "category": found.label,
                    "bbox": [x0, y0, x1 - x0, y1 - y0],
                    "score": found.score,
                }
                for found, x0, y0, x1, y1 in boxes
            )
        elif self.kind == "voc":
            for found, x0, y0, x1, y1 in boxes:
                self._lists[found.label].write(
                    f"{name} {found.score:.6f} {x0 + 1:.2f} {y0 + 1:.2f} {x1:.2f} {y1:.2f}\n"
                )
        else:
            rows = (
                f"{self.class_ids[found.label]} {(x0 + x1) / 2 / width:.6f} {(y0 + y1) / 2 / height:.6f} "
                f"{(x1 - x0) / width:.6f} {(y1 - y0) / height:.6f} {found.score:.6f}\n"
                for found, x0, y0, x1, y1 in boxes
            )
            write_file(self.folder / "labels" / f"{name}.txt", "".join(rows))
        if self.draw:
            marks = [
                Mark(each.box, label_text(each.label, each.score), class_colour(self.classes.index(each.label)))
                for each in prediction.found
            ]
            with replacing(self.folder / "images" / f"{name}.jpg") as partial:
                draw_marks(read_image(prediction.image), prediction.size, marks).save(partial, "JPEG", quality=90)


def _distinct_names(paths: list[str]) -> dict[str, str]:
    """Each image's name without its extension; with its folders and extension where that is not its own."""
    counts = Counter(Path(path).stem.casefold() for path in paths)
    root = os.path.commonpath([os.path.dirname(os.path.abspath(path)) for path in paths])
    return {
        path: Path(path).stem if counts[Path(path).stem.casefold()] == 1 else os.path.relpath(path, root)
        for path in paths
    }
