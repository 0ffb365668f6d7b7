"""How quickly the cluster commands answer, and a job that meets a real time limit.

eval "$(tests/tools/local-slurm up /tmp/slurm)"
python benchmarks/cluster.py DATA
"""

import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from measure import detector

from detector.runs.folder import RunFolder

JOB = ("--partition", "gpu", "--nodes", 2, "--device", "cpu", "--cpus", 1)


def until(condition: Callable[[], object]) -> None:
    while not condition():
        time.sleep(0.02)


def main(data: str) -> None:
    with tempfile.TemporaryDirectory() as folder:
        run = RunFolder(Path(folder, "latency"))
        print("submit:", detector("submit", *JOB, "--data", data, "--backbone", "resnet18", "--out", run.path))
        until(lambda: run.status().step > 3)
        status = detector("status", run.path, "--json")
        print("status:", status, "\n--help:", detector("--help"), "\ntrain --help:", detector("train", "--help"))
        started = time.monotonic()
        subprocess.run(["scancel", "-s", "USR2", status.json()["job_id"]], check=True)
        until(lambda: run.status().state == "interrupted")
        print(f"signal to saved: {time.monotonic() - started:.1f} s")
        detector("cancel", run.path)

        settings = ("--data", "demo", "--backbone", "resnet18", "--image-size", 96, "--epochs", 50, "--wait")
        calm, limited = RunFolder(Path(folder, "calm")), RunFolder(Path(folder, "limited"))
        detector("submit", *JOB, *settings, "--out", calm.path)
        detector("submit", *JOB, *settings, "--out", limited.path, "--time", 1)
        same = (
            calm.model.read_bytes() == limited.model.read_bytes()
            and calm.read_metrics()["last_loss"] == limited.read_metrics()["last_loss"]
        )
        print(
            f"one-minute limit: {detector('status', limited.path, '--json').json()['restarts']} requeues, "
            f"identical: {same}"
        )


if __name__ == "__main__":
    main(*sys.argv[1:])
