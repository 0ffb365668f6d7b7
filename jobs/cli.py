"""The `detector` command."""

import importlib
import os
import signal
import sys
from collections.abc import Sequence

from detector import __version__
from detector.utils.errors import Stopped, TrainingError, UserError
from detector.utils.garbage import collect_garbage_rarely
from detector.utils.progress import say
from slurm.errors import SlurmError

# Each is a module of jobs/commands, imported only when it is called.
COMMANDS = {
    "train": "train a model on this machine",
    "submit": "train a model as a Slurm job",
    "sweep": "find good settings with Ray Tune, here or on Slurm",
    "evaluate": "score a model, or another tool's detections",
    "predict": "find objects in new images",
    "report": "write a run's report on test images",
    "export": "write a model as ONNX",
    "inspect": "show what is in a data set, and what is wrong with it",
    "convert": "write a data set as COCO, YOLO or VOC",
    "features": "write features, labels and boxes as tensors",
    "resume": "continue a run where it stopped",
    "status": "show how a run is doing, or list recent runs",
    "logs": "print a job's log",
    "cancel": "save a run and stop it",
    "cache": "list or prune stored features",
    "completion": "print the script for tab completion in bash or zsh",
}


def usage() -> str:
    lines = "\n".join(f"  {name:<12}{summary}" for name, summary in COMMANDS.items())
    return (
        "usage: detector COMMAND [OPTIONS]\n\nTrain an object detector, on a laptop or a Slurm cluster.\n\n"
        f"{lines}\n\nTry `detector train --data demo`. `detector COMMAND --help` lists a command's options."
    )


def main(arguments: Sequence[str] | None = None) -> int:
    command, *rest = (sys.argv[1:] if arguments is None else arguments) or ["--help"]
    if command in ("-h", "--help", "help"):
        print(usage())
        return 0
    if command == "--version":
        print(__version__)
        return 0
    if command not in COMMANDS:
        return _fail(f"There is no command {command!r}. Choose one of: {', '.join(COMMANDS)}.", 2)
    # Idle OpenMP threads spin for milliseconds by default, which slows everything severalfold where cores are shared.
    # Read when torch loads; ranks and jobs inherit it.
    os.environ.setdefault("GOMP_SPINCOUNT", "2000")
    os.environ.setdefault("PYTORCH_ENABLE_MPS_FALLBACK", "1")  # for the few operations that Apple's GPUs lack
    if arguments is None:  # the process is ours
        collect_garbage_rarely()
    try:
        return importlib.import_module(f"jobs.commands.{command}").main(rest)
    except (UserError, SlurmError) as error:
        return _fail(error, 2)
    except TrainingError as error:
        return _fail(error, 1)
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        # `logs RUN | head` got what it asked for. Any other command may have been cut short of its work.
        return 0 if command == "logs" else 128 + signal.SIGPIPE
    except OSError as error:
        if not error.filename:
            raise
        return _fail(f"{error.filename}: {error.strerror}.", 2)
    except (Stopped, KeyboardInterrupt):
        return 130


def _fail(message: object, code: int) -> int:
    say(f"error: {message}")
    return code
