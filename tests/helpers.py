"""Running the product as its users do."""

import io
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader

from detector.data.records import Boxes, Records
from detector.evaluation.detections import Detections
from detector.runs.folder import RunFolder
from jobs.cli import main

ROOT = Path(__file__).parent.parent
DETECTOR = [sys.executable, "-P", "-m", "jobs"]
# One thread: sums then come out the same in this process, in a child and in a job.
TINY = ("--backbone", "resnet18", "--image-size", "64", "--epochs", "2", "--device", "cpu", "--threads", "1")


@dataclass
class Result:
    code: int
    out: str
    err: str

    def json(self):
        assert self.code == 0, self.err
        return json.loads(self.out)


def cli(*arguments) -> Result:
    """In this process, which saves importing torch again."""
    out, err = (io.TextIOWrapper(io.BytesIO(), "utf-8", write_through=True) for _ in range(2))
    with redirect_stdout(out), redirect_stderr(err):
        try:
            code = main([str(argument) for argument in arguments])
        except SystemExit as ending:
            code = ending.code
    return Result(code, out.buffer.getvalue().decode(), err.buffer.getvalue().decode())


def ok(*arguments) -> Result:
    result = cli(*arguments)
    assert result.code == 0, result.err
    return result


def refused(*arguments) -> str:
    result = cli(*arguments)
    assert result.code == 2, result
    assert "Traceback" not in result.err
    return result.err


def spawn(*arguments, before=(), **options) -> subprocess.Popen:
    command = [*map(str, before), *DETECTOR, *map(str, arguments)]
    return subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, start_new_session=True, **options
    )


@contextmanager
def local_slurm(before=()):
    """Start a real cluster, and yield its SLURM_CONF."""
    if os.geteuid() != 0 or not all(
        shutil.which(tool, path="/usr/sbin:/usr/bin") for tool in ("slurmctld", "slurmdbd")
    ):
        pytest.skip("needs root and Slurm's daemons: see tests/tools/local-slurm")
    with tempfile.TemporaryDirectory(prefix="slurm", dir="/tmp") as folder:
        subprocess.run([*before, ROOT / "tests/tools/local-slurm", "up", folder], check=True, stdout=subprocess.DEVNULL)
        try:
            yield f"{folder}/slurm.conf"
        finally:
            subprocess.run([*before, ROOT / "tests/tools/local-slurm", "down", folder], check=True)


def profile_with_distinct_addresses():
    """Both test nodes are 127.0.0.1, which would hide a hard-coded address. Under this profile a job sees two."""
    hosts, profile = Path("hosts").absolute(), Path("distinct.toml")
    hosts.write_text("127.0.0.1 localhost\n127.0.0.11 node1\n127.0.0.12 node2\n")
    python = f"""unshare --mount sh -c 'mount --bind {hosts} /etc/hosts && exec "$@"' sh {sys.executable}"""
    profile.write_text(f"python = {json.dumps(python)}")
    return "--profile", profile


def until(condition, seconds=240):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "waited too long"
        time.sleep(0.05)
    return value


def until_step(run, step):
    until(lambda: (status := RunFolder(run).status()).state == "running" and status.step >= step)


def status(run):
    return cli("status", run, "--json").json()


def metrics(run):
    return json.loads(Path(run, "metrics.json").read_text())


def last_weights(run):
    """Of the last step, where model.safetensors has the best epoch's."""
    return torch.load(max(Path(run, "checkpoints").glob("*.pt")), weights_only=True)["learner"]["weights"]


def assert_identical(first, second):
    assert Path(first, "model.safetensors").read_bytes() == Path(second, "model.safetensors").read_bytes()
    torch.testing.assert_close(last_weights(first), last_weights(second), rtol=0, atol=0)
    assert metrics(first)["last_loss"] == metrics(second)["last_loss"]


def assert_same_up_to_rounding(first, second):
    assert abs(metrics(first)["last_loss"] - metrics(second)["last_loss"]) < 1e-3
    torch.testing.assert_close(last_weights(first), last_weights(second), rtol=0, atol=1e-3)


def model_weights(run):
    return load_file(Path(run, "model.safetensors"))


def event_steps(folder):
    """Each tag's steps in the order written, with nothing purged by the reader."""
    steps = {}
    for path in sorted(Path(folder).glob("events.out.tfevents.*")):
        for event in LegacyEventFileLoader(str(path)).Load():
            for value in event.summary.value:
                steps.setdefault(value.tag, []).append(event.step)
    return steps


def records_of(rows, images, classes=("a", "b", "c"), size=(100, 100)):
    """From (image, box, label, difficult) rows."""
    rows = sorted(rows, key=lambda row: row[0])
    image, boxes, labels, ignored = (np.array([row[column] for row in rows]) for column in range(4))
    objects = Boxes(**vars(Boxes.of(image, boxes, labels)) | {"ignored": ignored.astype(bool)})
    names = np.array([str(index) for index in range(images)])
    return Records(tuple(classes), names, names, names, np.tile(size, (images, 1)), objects, objects[:0])


def detections_of(rows):
    """From (image, box, label, score) rows."""
    image, boxes, labels, scores = (np.array([row[column] for row in rows]) for column in range(4))
    return Detections(image.astype(int), boxes.astype(float).reshape(-1, 4), scores.astype(float), labels.astype(int))


def plain_iou(a, b):
    shared = max(0, min(a[2], b[2]) - max(a[0], b[0])) * max(0, min(a[3], b[3]) - max(a[1], b[1]))
    return shared / ((a[2] - a[0]) * (a[3] - a[1]) + (b[2] - b[0]) * (b[3] - b[1]) - shared)
