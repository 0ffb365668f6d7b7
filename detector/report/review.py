"""A model's detections on a split, set against the truth, as pictures and curves."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from PIL import Image

from detector.data.formats.layout import image_stem
from detector.data.images import read_image
from detector.data.records import Records, areas
from detector.evaluation.detections import Detections
from detector.evaluation.image_index import ImageIndex, distinct_names
from detector.evaluation.matching import match_in_turn, match_voc
from detector.evaluation.metrics import CURVE_RECALLS, TOP, image_aps, precision_at_recalls
from detector.report.drawing import CORRECT, IGNORED, MISSED, WRONG, Mark, draw_marks, label_text
from detector.tasks.model import Model
from detector.utils.errors import UserError
from detector.utils.files import as_text

_SIDE = 480
_MOST_MARKS = 60


class Picture(NamedTuple):
    name: str
    image: Image.Image
    caption: str


@dataclass(frozen=True)
class Review:
    model: Model
    records: Records
    detections: Detections
    min_score: float

    def rankings(self) -> dict[str, tuple[np.ndarray, np.ndarray, int]]:
        """For each class that is there: its detections' scores, which are correct, and how many objects it has."""
        truth, matches = self.model.task.judge(self.detections, self.records, self.model.resize_policy, match_voc)
        positives = np.bincount(truth.label[~truth.ignored], minlength=len(self.records.classes))
        rankings = {}
        for label in np.flatnonzero(positives):
            mine = (self.detections.label == label) & ~matches.ignored
            rankings[self.records.classes[label]] = (
                self.detections.score[mine],
                matches.correct[mine],
                int(positives[label]),
            )
        return rankings

    def curves(self) -> dict[str, np.ndarray]:
        return {name: precision_at_recalls(*ranking, CURVE_RECALLS) for name, ranking in self.rankings().items()}

    def named(self, names: Sequence[str]) -> list[int]:
        """The images with these file names, or whose paths end so."""
        index, paths = ImageIndex(self.records, "scored"), self.records.paths.tolist()
        if missing := [name for name in names if not index.candidates(name)]:
            raise UserError(
                f"--images: this split has no {', '.join(missing)}. Its images have names like {image_stem(paths[0])}."
            )
        try:
            return [index.find(name) for name in names]
        except ValueError as error:
            raise UserError(f"--images: {error}.") from None

    @cached_property
    def _names(self) -> dict[str, str]:
        return distinct_names(self.records.paths.tolist())

    def samples(self, count: int) -> list[int]:
        """Evenly spread images, of which at most a quarter hold no object."""
        has_object = self.records.object_counts() > 0
        empty = min(count // 4, round(count * (1 - has_object.mean())))
        groups = ((np.flatnonzero(has_object), count - empty), (np.flatnonzero(~has_object), empty))
        return [at for rows, size in groups if len(rows) for at in rows[self.records[rows].spread(size)].tolist()]

    def worst(self, count: int) -> list[int]:
        """Half for the surest wrong detections, half for the largest missed objects."""
        kept = self.detections[self.detections.score >= self.min_score]
        truth, matches = self.model.task.judge(kept, self.records, self.model.resize_policy, match_in_turn)
        wrong, missed = kept[matches.wrong], truth[~matches.found & ~truth.ignored]
        surest = list(dict.fromkeys(wrong.image[np.argsort(-wrong.score, kind="stable")].tolist()))
        shares = areas(missed.xyxy) / self.records.sizes[missed.image].prod(axis=1)
        largest = missed.image[np.argsort(-shares, kind="stable")].tolist()
        return list(dict.fromkeys([*surest[: count // 2], *largest, *surest]))[:count]

    def picture(self, index: int) -> Picture:
        records, task, resize_policy = self.records[np.array([index])], self.model.task, self.model.resize_policy
        mine = self.detections[self.detections.image == index]
        mine = Detections(np.zeros(len(mine), np.int64), mine.xyxy, mine.score, mine.label)[
            np.argsort(-mine.score, kind="stable")
        ]
        kept = mine[mine.score >= self.min_score]
        truth, matches = task.judge(kept, records, resize_policy, match_in_turn)

        def mark(box: np.ndarray, label: int, score: float | None, colour: tuple[int, int, int]) -> Mark:
            return Mark(tuple(box) if task.has_boxes else None, label_text(records.classes[label], score), colour)

        marks = [
            mark(box, label, score, CORRECT if correct else IGNORED if ignored else WRONG)
            for box, label, score, correct, ignored in zip(kept.xyxy, kept.label, kept.score, *matches[:2], strict=True)
        ]
        missed = truth[~matches.found & ~truth.ignored]
        marks = marks[:_MOST_MARKS] + [
            mark(box, label, None, MISSED) for box, label in zip(missed.xyxy, missed.label, strict=True)
        ]
        _, all_matches = task.judge(mine, records, resize_policy, match_in_turn)
        objects = int((~truth.ignored).sum())
        ap = image_aps(np.pad(all_matches.correct[~all_matches.ignored], (0, TOP))[None, :TOP], np.array([objects]))[0]
        (width, height), path = records.sizes[0].tolist(), str(records.paths[0])
        pixels = read_image(path, max(width, height) / _SIDE, resize_policy.pixel_range)
        image = draw_marks(pixels, (width, height), marks, _SIDE)
        counts = f"{matches.correct.sum()} correct, {matches.wrong.sum()} wrong, {len(missed)} missed"
        caption = f"AP@10 {ap:.2f}; {counts}" if objects else f"no true object; {counts}"
        return Picture(as_text(self._names[path]), image, caption)
