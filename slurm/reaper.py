"""Runs a command, and ends it with all that it started as soon as standard input closes.

The pipe closes however the parent ends, `kill -9` included. Usage: reaper.py FOLDER_TO_REMOVE COMMAND...
"""

import ctypes
import os
import select
import shutil
import subprocess
import sys
from contextlib import suppress

import psutil

_PR_SET_CHILD_SUBREAPER = 36


def main(folder: str, *command: str) -> None:
    if sys.platform == "linux":  # so that orphans stay our descendants
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    child = subprocess.Popen(command, stdin=subprocess.DEVNULL)
    while child.poll() is None and not select.select([sys.stdin], [], [], 0.2)[0]:
        pass
    while descendants := psutil.Process(os.getpid()).children(recursive=True):
        for process in descendants:
            with suppress(psutil.NoSuchProcess):
                process.kill()
        psutil.wait_procs(descendants, timeout=1)
    shutil.rmtree(folder, ignore_errors=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
