"""The tasks. Each is one module with one subclass of `base.Task`, listed here."""

import pkgutil
from typing import TYPE_CHECKING

from detector.config.tasks import TASKS

if TYPE_CHECKING:
    from detector.tasks.base import Task


def task_class(name: str) -> "type[Task]":
    """Imported on demand: a task needs torch, and the command line must start without it."""
    return pkgutil.resolve_name(TASKS[name])
