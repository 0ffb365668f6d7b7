"""The `detector` command's entry point.

`jobs` and `slurm` are common names for a user's own files, which come first on the path under PYTHONPATH=. So ours are
imported from beside this file, whatever the path holds.
"""

import importlib.util
import sys
from importlib.machinery import PathFinder
from pathlib import Path

for _name in ("detector", "slurm", "jobs"):
    _spec = PathFinder.find_spec(_name, [str(Path(__file__).parent)])
    if _name not in sys.modules and _spec and _spec.loader:
        sys.modules[_name] = importlib.util.module_from_spec(_spec)
        _spec.loader.exec_module(sys.modules[_name])

from jobs.cli import main  # noqa: E402

__all__ = ["main"]
