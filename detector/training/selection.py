"""Which epoch's model a run keeps."""

from collections.abc import Sequence


def chosen_epoch(scores: Sequence[float], margin: float) -> int:
    """From 1. A later epoch has learned more, so an earlier one must beat it by more than chance would."""
    least = max(scores) - margin
    return max(epoch for epoch, score in enumerate(scores, 1) if score >= least)
