"""Where a run stands, apart from its weights and optimizer. Every rank keeps the same."""

from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from detector.tasks.base import MetricSums


@dataclass
class TrainState:
    step: int = 0
    last_loss: float = 0.0
    seconds: float = 0.0  # over all attempts
    sums: MetricSums = field(default_factory=dict)  # of the epoch under way
    epochs: list[dict[str, Any]] = field(default_factory=list)  # the figures of each finished one
    best_epoch: int = 0  # from 1
    best_weights: dict[str, Tensor] = field(default_factory=dict)
    best_confusions: dict[str, Tensor] = field(default_factory=dict)

    # Checkpoints keep `sums` under the key "tally".
    def state_dict(self) -> dict[str, Any]:
        return {"tally" if name == "sums" else name: value for name, value in vars(self).items()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        vars(self).update({"sums" if name == "tally" else name: value for name, value in state.items()})
