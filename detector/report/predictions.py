"""Predictions as files, written as they come."""

import dataclasses
import json
import os
from collections.abc import Iterable
from contextlib import ExitStack
from typing import Any, Self, TextIO

from detector.data.formats.layout import stem
from detector.data.images import PixelRange, read_image
from detector.evaluation.devkit import devkit_file_names
from detector.inference.predictor import Found, Prediction
from detector.report.drawing import Mark, class_colour, draw_marks, label_text
from detector.report.prediction_plan import CLASS_LIST, JSON_FILES, PredictionPlan
from detector.utils.files import as_text
from detector.utils.outputs import OutputFolder
from detector.utils.progress import say

SCORING_FORMATS = ("coco", "voc")  # AP needs the whole ranking, low scores included


def above(prediction: Prediction, min_score: float) -> Prediction:
    return dataclasses.replace(prediction, found=[found for found in prediction.found if found.score >= min_score])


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
    """All that is added goes into the formats for scoring. The others, and drawn copies, start at `min_score`."""

    def __init__(self, plan: PredictionPlan, min_score: float, pixel_range: PixelRange | None) -> None:
        super().__init__()
        self.plan, self.min_score, self.pixel_range = plan, min_score, pixel_range
        self._outputs = OutputFolder(plan.folder, plan.role)
        self._earlier_roles = self._outputs.roles()
        self._stale = {*plan.earlier_results(self._outputs), *plan.earlier_pictures(self._outputs)}
        self._label_of = {name: label for label, name in enumerate(plan.classes)}
        self.push(self._remove_stale)
        if plan.format in JSON_FILES:
            self._rows = self.enter_context(JsonList(self._open(JSON_FILES[plan.format])))
        elif plan.format == "voc":
            self._lists = {label: self._open(name) for label, name in devkit_file_names(plan.classes).items()}
        else:
            self._write(CLASS_LIST, "".join(f"{name}\n" for name in plan.classes))

    def add(self, prediction: Prediction) -> None:
        assert prediction.image
        path, plan, sure = prediction.image, self.plan, above(prediction, self.min_score)
        if plan.format == "json":
            self._rows.extend(json_rows(sure))
        elif plan.format == "coco":
            self._rows.extend(self._coco_rows(path, prediction))
        elif plan.format == "voc":
            for found, x0, y0, x1, y1 in _boxes(prediction):
                self._lists[found.label].write(
                    f"{as_text(plan.names[path])} {found.score:.6f} {x0 + 1:.2f} {y0 + 1:.2f} {x1:.2f} {y1:.2f}\n"
                )
        else:
            self._write(plan.labels[path], self._yolo_text(sure))
        if plan.drawn:
            self._draw(path, sure)

    def _coco_rows(self, path: str, prediction: Prediction) -> list[dict[str, Any]]:
        plan, name = self.plan, self.plan.names[path]
        return [
            {
                "image_id": plan.image_ids[path],
                "file_name": os.path.basename(path) if name == stem(path) else name,
                "category_id": plan.category_ids[found.label],
                "category": found.label,
                "bbox": [x0, y0, x1 - x0, y1 - y0],
                "score": found.score,
            }
            for found, x0, y0, x1, y1 in _boxes(prediction)
            if found.label in plan.category_ids
        ]

    def _yolo_text(self, prediction: Prediction) -> str:
        width, height = prediction.size
        return "".join(
            f"{self._label_of[found.label]} {(x0 + x1) / 2 / width:.6f} {(y0 + y1) / 2 / height:.6f} "
            f"{(x1 - x0) / width:.6f} {(y1 - y0) / height:.6f} {found.score:.6f}\n"
            for found, x0, y0, x1, y1 in _boxes(prediction)
        )

    def _draw(self, path: str, prediction: Prediction) -> None:
        marks = [
            Mark(found.box, label_text(found.label, found.score), class_colour(self._label_of[found.label]))
            for found in prediction.found
        ]
        picture = draw_marks(read_image(path, pixel_range=self.pixel_range), prediction.size, marks)
        name = self.plan.drawn[path]
        # A copy that is the image of earlier YOLO predictions stays so.
        with self._outputs.replacing(name, None if self.plan.labels else self._earlier_roles.get(name)) as partial:
            picture.save(partial, "JPEG", quality=90)
        self._stale.discard(name)

    def _open(self, name: str) -> TextIO:
        self._stale.discard(name)
        return self.enter_context(self.enter_context(self._outputs.replacing(name)).open("w", encoding="utf-8"))

    def _write(self, name: str, text: str) -> None:
        self._outputs.write(name, text)
        self._stale.discard(name)

    def _remove_stale(self, failure: type[BaseException] | None, *_: object) -> None:
        if not failure and (removed := self._outputs.remove(sorted(self._stale))):
            say(f"Removed {removed} files of an earlier prediction, which would have passed for part of this one.")


def _boxes(prediction: Prediction) -> list[tuple[Found, float, float, float, float]]:
    return [(found, *found.box) for found in prediction.found if found.box]
