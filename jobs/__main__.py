"""`python -m jobs` is `detector`, for launchers such as torchrun that take a module."""

import sys

from jobs.cli import main

if __name__ == "__main__":
    sys.exit(main())
