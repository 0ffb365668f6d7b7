"""Train, score and use object detectors. docs/python.md shows how."""

import importlib
from typing import TYPE_CHECKING, Any

from detector.utils.version import __version__ as __version__

if TYPE_CHECKING:
    from detector.api import evaluate, train
    from detector.inference.predictor import Detector, Found, Prediction
    from detector.utils.errors import TrainingError, UserError

__all__ = ["Detector", "Found", "Prediction", "TrainingError", "UserError", "evaluate", "train"]

_HOMES = {"train": "api", "evaluate": "api", "UserError": "utils.errors", "TrainingError": "utils.errors"}


def __getattr__(name: str) -> Any:
    """Imported on first use, so that the command line starts without torch."""
    if name not in __all__:
        raise AttributeError(f"module 'detector' has no attribute {name!r}")
    return getattr(importlib.import_module(f"detector.{_HOMES.get(name, 'inference.predictor')}"), name)
