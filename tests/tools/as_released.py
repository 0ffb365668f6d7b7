"""With the first release on PYTHONPATH, write finished and interrupted runs and sweeps here, from ./data.

The arguments are flags of `train`. test_released.py runs this, on loopback only.
"""

import multiprocessing
import os
import signal
import sys
import threading
import time
from contextlib import redirect_stdout
from pathlib import Path

from jobs.cli import main

COMMON = ("--data", "data", *sys.argv[1:])
TASKS = {"region": ("--epochs", "4"), "grid": (), "localize": ("--classes", "circle"), "multilabel": ()}
SWEEP = ("sweep", *COMMON, "--epochs", "4", "--space", "seed=0,1", "--no-early-stop", "--concurrent", "1")


def finish(*arguments):
    assert main(arguments) == 0


def interrupt(once_written, *arguments):
    def watch():
        while not any(Path().glob(once_written)):
            time.sleep(0.005)
        os.kill(os.getpid(), signal.SIGINT)

    threading.Thread(target=watch, daemon=True).start()
    assert main(arguments) == 130


def in_child(work, *arguments):
    """Ray starts once in a process. A fork saves importing torch again."""
    child = multiprocessing.get_context("fork").Process(target=work, args=arguments)
    child.start()
    child.join()
    assert child.exitcode == 0


if __name__ == "__main__":
    for task, flags in TASKS.items():
        finish("train", *COMMON, "--task", task, *flags, "--out", task)
    interrupt("stopped/checkpoints/*.pt", "train", *COMMON, *TASKS["region"], "--out", "stopped")
    in_child(finish, *SWEEP, "--out", "sweep")
    in_child(interrupt, "stopped-sweep/trials/000/checkpoints/*.pt", *SWEEP, "--out", "stopped-sweep")
    image = os.path.abspath("data/JPEGImages/test0001.jpg")
    for name in (*TASKS, "sweep"):
        with open(f"{name}.json", "w") as file, redirect_stdout(file):
            finish("predict", name, image, "--min-score", "0", "--json", "--device", "cpu")
