"""`python jobs/sweep.py ...` is `detector sweep ...`."""

import runpy
import sys
from pathlib import Path

if __name__ == "__main__":
    sys.exit(runpy.run_path(str(Path(__file__).with_name("submit.py")))["run"]("sweep"))
