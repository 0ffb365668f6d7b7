"""Train, score and use object detectors. docs/python.md shows how, and docs/extending.md how to bring your own code."""

import importlib
from typing import TYPE_CHECKING, Any

from detector.utils.version import __version__ as __version__

_HOMES = {
    "api": ("evaluate", "train"),
    "config.fields": ("setting",),
    "config.settings": ("TrainConfig",),
    "data.loading.batch": ("Batch",),
    "inference.predictor": ("Detector", "Found", "Prediction"),
    "model.layers": ("Maps", "OutputLayer"),
    "tasks.base": ("Candidates", "InputSpec", "LossNormalizers", "Task"),
    "tasks.cascade": ("CascadeTask",),
    "tasks.grid": ("GridTask",),
    "tasks.localize": ("LocalizeTask",),
    "tasks.multilabel": ("MultilabelTask",),
    "tasks.region": ("RegionTask",),
    "utils.errors": ("TrainingError", "UserError"),
}
__all__ = [name for names in _HOMES.values() for name in names]

if TYPE_CHECKING:
    from detector.api import evaluate as evaluate
    from detector.api import train as train
    from detector.inference.predictor import Detector as Detector


def __getattr__(name: str) -> Any:
    """Imported on first use, so that the command line starts without torch."""
    for home, names in _HOMES.items():
        if name in names:
            return getattr(importlib.import_module(f"detector.{home}"), name)
    raise AttributeError(f"module 'detector' has no attribute {name!r}")
