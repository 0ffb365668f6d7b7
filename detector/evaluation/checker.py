"""The file that the course's checker reads: one image's detections and true boxes."""

import json
from pathlib import Path
from typing import Any

import numpy as np

from detector.data.formats.course import box_of, class_of, field, listed
from detector.data.records import Boxes, Records
from detector.evaluation.detections import Detections
from detector.evaluation.metrics import detection_metrics, top_of_each_image
from detector.utils.files import parse_file


def check_one_image(path: Path) -> dict[str, Any]:
    """The usual metrics, and the correct, wrong and missed boxes among the ten best."""
    found, true = parse_file(path, _parse)
    numbers = sorted({item["class"] for item in found + true})

    def columns(items: list[dict[str, Any]]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        boxes = np.array([item["rectangle"] for item in items], float).reshape(-1, 4)
        return (
            np.zeros(len(items), np.int64),
            boxes,
            np.array([numbers.index(item["class"]) for item in items], np.int64),
        )

    truth, (image, boxes, labels) = Boxes.of(*columns(true)), columns(found)
    detections, name = (
        Detections(image, boxes, np.array([item["a"] for item in found], float), labels),
        np.array([path.stem]),
    )
    records = Records(tuple(map(str, numbers)), name, name, name, np.zeros((1, 2), int), truth, truth[:0])
    _, matches = top_of_each_image(detections, truth)
    return detection_metrics(detections, records) | {
        "correct": [item for item, right in zip(found, matches.correct, strict=False) if right],
        "wrong": [item for item, right in zip(found, matches.correct, strict=False) if not right],
        "missed": [item for item, is_found in zip(true, matches.found, strict=True) if not is_found],
    }


def _parse(text: str) -> tuple[list[dict[str, Any]], list[dict[str, Any]]]:
    """The detections, best first, and the true boxes. Class 0 is nothing, so it is no detection."""
    content = json.loads(text)

    def entries(key: str) -> list[Any]:
        return [item for item in listed(field(content, key)) if class_of(item)]

    def entry(item: Any) -> dict[str, Any]:
        return {"class": class_of(item), "rectangle": list(box_of(field(item, "rectangle")))}

    for item in entries("region_predictions"):
        if not isinstance(field(item, "a"), int | float) or not np.isfinite(item["a"]):
            raise ValueError(f"the score `a` is {item['a']!r}; it must be a number")
    found = sorted(
        (entry(item) | {"a": item["a"]} for item in entries("region_predictions")), key=lambda item: -item["a"]
    )
    return found, [entry(item) for item in entries("gt_detections")]
