"""TensorBoard events."""

import os
from collections.abc import Mapping
from pathlib import Path

import numpy as np
from PIL import Image
from torch.utils.tensorboard import SummaryWriter


class EventWriter:
    def __init__(self, folder: Path, step: int, sizes: Mapping[str, int]) -> None:
        """Continue after `step`. Events beyond `sizes`, the files' lengths at that checkpoint, are cut off."""
        self.folder = folder
        for path in folder.glob("events.out.tfevents.*"):
            if path.name not in sizes:
                path.unlink()
            elif path.stat().st_size > sizes[path.name]:
                os.truncate(path, sizes[path.name])
        # A TensorBoard that is open has read those events already; purge_step makes it forget them.
        self._writer = SummaryWriter(str(folder), purge_step=step + 1 if step else None, flush_secs=10)

    def scalars(self, group: str, values: Mapping[str, object], step: int) -> None:
        for name, value in values.items():
            if isinstance(value, int | float):
                self._writer.add_scalar(f"{group}/{name}", value, step)

    def picture(self, tag: str, picture: Image.Image, step: int) -> None:
        self._writer.add_image(tag, np.asarray(picture), step, dataformats="HWC")

    def precision_recall(self, tag: str, scores: np.ndarray, correct: np.ndarray, positives: int, step: int) -> None:
        """From raw counts: TensorBoard's own curve would not know of the objects that were never detected."""
        thresholds = np.linspace(0, 1, 127)
        right, wrong = (mask.sum() - np.searchsorted(np.sort(scores[mask]), thresholds) for mask in (correct, ~correct))
        counts = (right, wrong, (~correct).sum() - wrong, positives - right)
        self._writer.add_pr_curve_raw(tag, *counts, right / (right + wrong).clip(1), right / positives, step)

    def sizes(self) -> dict[str, int]:
        self._writer.flush()
        return {path.name: path.stat().st_size for path in self.folder.glob("events.out.tfevents.*")}

    def close(self) -> None:
        self._writer.close()
