"""Average precision in its several senses, and the figures beside it."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from detector.data.records import Boxes, Records
from detector.evaluation.coco import coco_metrics
from detector.evaluation.detections import Detections
from detector.evaluation.matching import Matches, match_in_turn, match_voc

TOP = 10
# With their rounding errors, as in the scripts behind published figures: a recall of exactly 0.3 falls short of 3 *
# 0.1.
_VOC07_RECALLS = np.arange(11) * 0.1
CURVE_RECALLS = np.arange(101) / 100


def precision_at_recalls(scores: np.ndarray, correct: np.ndarray, positives: int, recalls: np.ndarray) -> np.ndarray:
    """The best precision at each of `recalls` or beyond."""
    found = np.cumsum(correct[np.argsort(-scores, kind="stable")])
    precision = np.append(found / np.arange(1, len(found) + 1), 0)
    return np.maximum.accumulate(precision[::-1])[::-1][np.searchsorted(found / positives, recalls)]


def voc07_ap(scores: np.ndarray, correct: np.ndarray, positives: int) -> float | None:
    """The mean precision at recall 0, 0.1, ... 1."""
    return float(precision_at_recalls(scores, correct, positives, _VOC07_RECALLS).mean()) if positives else None


def all_point_ap(scores: np.ndarray, correct: np.ndarray, positives: int) -> float | None:
    if not positives:
        return None
    return float(precision_at_recalls(scores, correct, positives, np.arange(1, positives + 1) / positives).mean())


def mean(values: Iterable[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return float(np.mean(known)) if known else None


def share(part: float, whole: float) -> float | None:
    return float(part / whole) if whole else None


def best_threshold(scores: np.ndarray, correct: np.ndarray, positives: int) -> float:
    """The least score to keep for the highest F1."""
    if not correct.any():
        return 0.5
    order = np.argsort(-scores, kind="stable")
    best = np.argmax(np.cumsum(correct[order]) / (np.arange(1, len(order) + 1) + positives))
    # Half way to the first one left out, so that it does not hang on one detection's last digit.
    return float(np.append(scores[order], 0)[best : best + 2].mean())


def top_of_each_image(detections: Detections, truth: Boxes) -> tuple[Detections, Matches]:
    """Each image's 10 best detections, best first, and which are correct. Ignored ones take no place."""
    detections = detections[~match_in_turn(detections, truth).ignored] if truth.ignored.any() else detections
    top = detections[detections.ranks() < TOP]
    top = top[np.lexsort((-top.score, top.image))]
    return top, match_in_turn(top, truth)


def image_aps(correct: np.ndarray, objects: np.ndarray) -> np.ndarray:
    """(N,) each image's AP@10, from (N, 10) marks of its best detections; NaN for one with no true box."""
    gains = (correct * correct.cumsum(1) / np.arange(1, TOP + 1)).sum(1)
    return np.where(objects > 0, gains / objects.clip(1, TOP), np.nan)


def detection_metrics(detections: Detections, records: Records, min_score: float | None = None) -> dict[str, Any]:
    """Precision and recall count the detections from `min_score` up; by default the threshold that is best here."""
    truth = records.objects
    matches = match_voc(detections, truth)
    counted, correct = detections[~matches.ignored], matches.correct[~matches.ignored]
    positives = np.bincount(truth.label[~truth.ignored], minlength=len(records.classes))
    if min_score is None:
        min_score = best_threshold(counted.score, correct, positives.sum())
    top, top_matches = top_of_each_image(detections, truth)
    per_class = {}
    for label, name in enumerate(records.classes):
        mine, objects = counted.label == label, int(positives[label])
        scores, hits, top_hits = counted.score[mine], correct[mine], top_matches.correct[top.label == label]
        kept = hits[scores >= min_score]
        per_class[name] = {
            "objects": objects,
            "voc07_ap": voc07_ap(scores, hits, objects),
            "voc_ap": all_point_ap(scores, hits, objects),
            "precision": share(kept.sum(), len(kept)),
            "recall": share(kept.sum(), objects),
            "precision_at_10": share(top_hits.sum(), len(top_hits)),
            "recall_at_10": share(top_hits.sum(), objects),
        }
    marks = np.zeros((len(records), TOP))
    marks[top.image, top.ranks()] = top_matches.correct
    aps = image_aps(marks, records.object_counts())
    return {
        "voc07_map": mean(each["voc07_ap"] for each in per_class.values()),
        "voc_map": mean(each["voc_ap"] for each in per_class.values()),
        **coco_metrics(detections, records),
        "image_map_at_10": mean(aps[~np.isnan(aps)]),
        "min_score": min_score,
        "per_class": per_class,
    }
