"""Train, score and use object detectors. docs/python.md shows how."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from detector.api import evaluate, train
    from detector.errors import TrainingError, UserError
    from detector.prediction import Detector, Found, Prediction

__version__ = "0.1.0"
__all__ = ["Detector", "Found", "Prediction", "TrainingError", "UserError", "evaluate", "train"]

_HOMES = {"train": "api", "evaluate": "api", "UserError": "errors", "TrainingError": "errors"}


def __getattr__(name: str) -> Any:
    """Imported on first use, so that the command line starts without torch."""
    if name not in __all__:
        raise AttributeError(f"module 'detector' has no attribute {name!r}")
    return getattr(importlib.import_module(f"detector.{_HOMES.get(name, 'prediction')}"), name)
