"""What a model, or another tool, found in a list of images."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class Detections:
    image: np.ndarray  # (D,) index of the image
    xyxy: np.ndarray  # (D, 4) in the upright original image
    score: np.ndarray  # (D,)
    label: np.ndarray  # (D,)

    @classmethod
    def joined(cls, parts: Sequence["Detections"]) -> "Detections":
        empty = cls(np.zeros(0, np.int64), np.zeros((0, 4)), np.zeros(0), np.zeros(0, np.int64))
        return cls(**{name: np.concatenate([vars(part)[name] for part in (empty, *parts)]) for name in vars(empty)})

    def __len__(self) -> int:
        return len(self.image)

    def __getitem__(self, rows: np.ndarray) -> "Detections":
        return Detections(**{name: column[rows] for name, column in vars(self).items()})

    def ranks(self) -> np.ndarray:
        """(D,) each detection's place by score within its image, from 0."""
        order = np.lexsort((-self.score, self.image))
        ranks = np.empty(len(self), np.int64)
        ranks[order] = np.arange(len(self)) - np.searchsorted(self.image[order], self.image[order])
        return ranks
