"""Kill a run with SIGKILL again and again, and check that it ends with the weights of a run that was left alone.

    python benchmarks/kills.py --kills 50

A quarter of the kills each aim at a write to the store and at a write of a checkpoint; the rest fall at random.
"""

import argparse
import os
import random
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import torch

from detector.data.demo import write_shapes
from detector.runs.folder import RunFolder


def command(folder: Path, name: str, kills: int) -> list[str]:
    settings = f"--backbone resnet18 --image-size 64 --epochs {max(4, 2 + kills // 10)} --threads 1 --device cpu"
    places = ["--data", str(folder / "data"), "--cache", str(folder / f"{name}-cache"), "--out", str(folder / name)]
    return [sys.executable, "-P", "-m", "jobs", "train", *settings.split(), *places]


def kill_once(arguments: list[str], run: RunFolder, cache: Path, aim: str, generator: random.Random) -> str:
    """Start the run, kill it, and say what it was doing."""
    folder, pattern = (cache, "features/*/.*.partial") if aim == "store" else (run.checkpoints, ".*.partial")
    leases, stale = len(list(run.leases.glob("[0-9]*"))), set(folder.glob(pattern))
    process = subprocess.Popen(
        [*arguments, "--checkpoint-seconds", "0.2"], stderr=subprocess.PIPE, start_new_session=True
    )
    while len(list(run.leases.glob("[0-9]*"))) == leases and process.poll() is None:
        time.sleep(0.01)
    deadline = time.monotonic() + (generator.uniform(0, 1.5) if aim == "random" else 60)
    hit = False
    while not hit and time.monotonic() < deadline and process.poll() is None:
        # A small temporary file in the store is its label, not a shard.
        is_due = aim == "checkpoint" or (aim == "store" and run.status().phase != "starting")
        hit = is_due and any(_size(path) > 1000 for path in set(folder.glob(pattern)) - stale)
        if aim == "store" and run.status().step:
            break  # every write was missed
    if process.poll() is not None:
        sys.exit(f"The run ended by itself with {process.returncode}:\n{process.communicate()[1].decode()}")
    os.killpg(process.pid, signal.SIGKILL)
    process.communicate()
    return f"writing to the {aim}" if hit else run.status().phase.split()[0]


def _size(path: Path) -> int:
    try:
        return path.stat().st_size
    except FileNotFoundError:
        return 0


def last_weights(run: RunFolder) -> dict[str, torch.Tensor]:
    return torch.load(max(run.checkpoints.glob("*.pt")), weights_only=True)["learner"]["weights"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=50)
    kills, generator = parser.parse_args().kills, random.Random(0)
    later = ["checkpoint"] * (kills // 4) + ["random"] * (kills - 2 * (kills // 4))
    aims = ["store"] * (kills // 4) + generator.sample(later, len(later))
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        write_shapes(folder / "data", {"train": 80 + 4 * kills, "val": 32})
        calm, rough = RunFolder(folder / "calm"), RunFolder(folder / "rough")
        subprocess.run(command(folder, "calm", kills), check=True, capture_output=True)
        arguments = command(folder, "rough", kills)
        moments = Counter(kill_once(arguments, rough, folder / "rough-cache", aim, generator) for aim in aims)
        print(f"{kills} kills, up to step {rough.status().step} of {rough.status().total_steps}: {dict(moments)}")
        subprocess.run(arguments, check=True, capture_output=True)
        torch.testing.assert_close(last_weights(calm), last_weights(rough), rtol=0, atol=0)
        assert calm.model.read_bytes() == rough.model.read_bytes()
        print("The final weights and the saved model are identical.")


if __name__ == "__main__":
    main()
