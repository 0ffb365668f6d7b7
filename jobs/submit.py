"""`python jobs/submit.py ...` is `detector submit ...`."""

import os
import sys
from importlib.util import find_spec
from pathlib import Path


def run(command: str) -> int:
    root = Path(__file__).resolve().parent.parent
    environment = root / ".venv"
    if not find_spec("submitit"):
        if not environment.is_dir() or Path(sys.prefix) == environment:
            sys.exit(f"error: detector's libraries are not installed. Run `make install` or `pip install .` in {root}.")
        python = str(environment / "bin" / "python")  # which `make` set up, though it was not activated
        os.execv(python, [python, *sys.argv])
    sys.path[0] = str(root)
    from detector_cli import main

    return main([command, *sys.argv[1:]])


if __name__ == "__main__":
    sys.exit(run("submit"))
