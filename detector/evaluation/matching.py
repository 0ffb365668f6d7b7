"""Which detections are correct. Two rules: the VOC devkit's, and the per-image one behind AP@10."""

from typing import NamedTuple

import numpy as np

from detector.data.records import Boxes, areas, expand_ranges
from detector.evaluation.detections import Detections

MATCH_IOU = 0.5
_PAIRS_AT_ONCE = 2_000_000


class Matches(NamedTuple):
    correct: np.ndarray  # (D,)
    ignored: np.ndarray  # (D,) it lies on a difficult object or a crowd, so it is neither correct nor wrong
    found: np.ndarray  # (M,) for each true box

    @property
    def wrong(self) -> np.ndarray:
        return ~self.correct & ~self.ignored


def overlaps(boxes: np.ndarray, true: np.ndarray, crowd: np.ndarray | bool = False) -> np.ndarray:
    """IoU of boxes in matching rows. Against a crowd it is the share of the box that the crowd covers."""
    sides = np.minimum(boxes[..., 2:], true[..., 2:]) - np.maximum(boxes[..., :2], true[..., :2])
    shared = sides.clip(0).prod(-1)
    return shared / np.maximum(np.where(crowd, areas(boxes), areas(boxes) + areas(true) - shared), 1e-12)


def close_pairs(detections: Detections, truth: Boxes) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Detection, true box and IoU of the pairs that could match; each detection's best first."""
    classes = max(detections.label.max(initial=0), truth.label.max(initial=0)) + 1
    true_groups, groups = truth.image * classes + truth.label, detections.image * classes + detections.label
    order = np.argsort(true_groups, kind="stable")
    starts = np.searchsorted(true_groups[order], groups)
    counts = np.searchsorted(true_groups[order], groups, side="right") - starts
    parts = []
    for rows in np.array_split(np.arange(len(detections)), counts.sum() // _PAIRS_AT_ONCE + 1):
        detection, true = np.repeat(rows, counts[rows]), order[expand_ranges(starts[rows], counts[rows])]
        iou = overlaps(detections.xyxy[detection], truth.xyxy[true], truth.crowd[true])
        parts.append([column[iou >= MATCH_IOU] for column in (detection, true, iou)])
    detection, true, iou = map(np.concatenate, zip(*parts, strict=True))
    order = np.lexsort((-iou, truth.crowd[true], detection))
    return detection[order], true[order], iou[order]


def _firsts(values: np.ndarray) -> np.ndarray:
    return np.unique(values, return_index=True)[1]


def match_voc(detections: Detections, truth: Boxes) -> Matches:
    """Each detection goes for the true box that it overlaps most.

    Of those that want one box, the best scored gets it.
    """
    detection, true, _ = close_pairs(detections, truth)
    best = _firsts(detection)
    detection, true = detection[best], true[best]
    correct, ignored, found = (
        np.zeros(len(detections), bool),
        np.zeros(len(detections), bool),
        np.zeros(len(truth), bool),
    )
    ignored[detection] = truth.ignored[true]
    by_score = np.argsort(-detections.score[detection], kind="stable")
    winners = by_score[_firsts(true[by_score])]
    correct[detection[winners]] = found[true[winners]] = ~truth.ignored[true[winners]]
    return Matches(correct, ignored, found)


def match_in_turn(detections: Detections, truth: Boxes) -> Matches:
    """In order of score, each detection takes the still unmatched true box that it overlaps most."""
    detection, true, _ = close_pairs(detections, truth)
    correct, ignored, found = (
        np.zeros(len(detections), bool),
        np.zeros(len(detections), bool),
        np.zeros(len(truth), bool),
    )
    ignored[detection[truth.ignored[true]]] = True
    involved, place = np.unique(detection, return_inverse=True)
    ranks = detections[involved].ranks()[place]
    for rank in np.unique(ranks):  # all images at once
        free = np.flatnonzero((ranks == rank) & ~found[true] & ~truth.ignored[true])
        chosen = free[_firsts(detection[free])]
        correct[detection[chosen]] = found[true[chosen]] = True
    return Matches(correct, ignored & ~correct, found)
