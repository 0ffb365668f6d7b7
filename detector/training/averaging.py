"""An exponential moving average of the weights."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor
from torch.optim.swa_utils import get_ema_multi_avg_fn


class WeightAverage:
    """With a decay of 0 it keeps nothing."""

    def __init__(self, parameters: list[Tensor], decay: float) -> None:
        self._parameters, self._decay = [each.detach() for each in parameters] if decay else [], decay
        self._averages = [each.clone() for each in self._parameters]

    def update(self, step: int) -> None:
        if self._averages:
            # A shorter memory at first, so that the untrained weights are soon forgotten.
            get_ema_multi_avg_fn(min(self._decay, step / (step + 9)))(self._averages, self._parameters, None)

    @contextmanager
    def applied(self) -> Iterator[None]:
        """Inside, the model has the averaged weights."""
        current = [each.clone() for each in self._parameters]
        _copy(self._averages, self._parameters)
        try:
            yield
        finally:
            _copy(current, self._parameters)

    def state_dict(self) -> list[Tensor]:
        return [each.to("cpu", copy=True) for each in self._averages]

    def load_state_dict(self, state: list[Tensor]) -> None:
        _copy(state, self._averages)


@torch.no_grad()
def _copy(sources: list[Tensor], targets: list[Tensor]) -> None:
    for source, target in zip(sources, targets, strict=True):
        target.copy_(source)
