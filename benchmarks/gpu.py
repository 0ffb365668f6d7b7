"""Check the CUDA path against the CPU's results, then time it. It needs no network once the weights are downloaded.

python benchmarks/gpu.py [DATA]

The checks use generated shapes, and so do the timings unless DATA is given. `--device cpu` tries this script itself.
"""

import argparse
import dataclasses
import itertools
import sys
import tempfile
import warnings
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import speed
import torch

import detector
from detector.config.settings import Settings
from detector.config.values import with_values
from detector.data.demo import write_shapes
from detector.runs.folder import RunFolder
from detector.training.plan import make_plan
from detector.training.start import start
from detector.utils.errors import Stopped

TASKS = {
    "region": {},
    "grid": {"unfreeze": "all"},
    "localize": {"classes": ("circle",), "unfreeze": 1},
    "multilabel": {"backbone": "dinov2-small"},
}
# Rounding grows over the steps of a run, and cuDNN's fp32 convolutions are really TF32.
LOSS_TOLERANCE, SCORE_TOLERANCE = 0.1, 0.03

Check = tuple[str, float, float]  # what, the difference, the most that it may be


def train(base: Settings, name: str, **changes: Any) -> RunFolder:
    settings = with_values(base, changes | {"out": f"{base.out}/{name}"})
    start(make_plan(settings), quiet=True)
    return RunFolder(settings.out)


def loss_difference(run: RunFolder, reference: RunFolder) -> float:
    ours, theirs = (each.read_history()["epochs"][-1]["train_loss"]["total"] for each in (run, reference))
    return abs(ours / theirs - 1)


def task_checks(base: Settings, task: str) -> Iterator[Check]:
    base = with_values(base, TASKS[task] | {"task": task})
    reference = train(base, task, device="cpu", precision="fp32")
    expected = reference.read_metrics()
    for precision in ("fp32", "bf16", "fp16") if base.device == "cuda" else ("bf16",):
        run = train(base, f"{task}-{precision}", precision=precision)
        yield f"{task}, {precision}: training loss", loss_difference(run, reference), LOSS_TOLERANCE
        scores = detector.evaluate(
            reference.path, split="val", device=base.device, precision=precision, cache=base.cache
        )
        difference = abs(scores[expected["headline"]] - expected[expected["headline"]])
        yield f"{task}, {precision}: the CPU's model's {expected['headline']}", difference, SCORE_TOLERANCE


def launch_checks(base: Settings) -> Iterator[Check]:
    base = dataclasses.replace(base, deterministic=True, unfreeze=1)
    calm, stopped = train(base, "calm"), RunFolder(f"{base.out}/stopped")
    with suppress(Stopped):
        plan = make_plan(dataclasses.replace(base, out=str(stopped.path)))
        start(plan, quiet=True, should_stop=stopped.history.exists)
    assert stopped.status().state == "interrupted"
    yield "resume: bytes of the model", train(base, "stopped").model.read_bytes() != calm.model.read_bytes(), 0
    if base.device == "cuda" and torch.cuda.device_count() < 2:
        print("not checked: NCCL, which needs two GPUs")
    else:
        yield "two ranks: training loss", loss_difference(train(base, "ranks", procs=2), calm), LOSS_TOLERANCE


def waiting_checks(base: Settings) -> Iterator[Check]:
    for task, changes in TASKS.items():
        with speed.training(make_plan(with_values(base, changes | {"task": task}))) as trainer:
            images = np.arange(trainer.batch_size)
            trainer.step(trainer.loader(0)(images))  # the first makes the optimiser's state
            with warnings.catch_warnings(record=True, action="always") as caught:
                torch.cuda.set_sync_debug_mode("warn")
                trainer.step(trainer.loader(0)(images))
                torch.cuda.set_sync_debug_mode("default")
        waits = sum("synchronizing CUDA" in str(each.message) for each in caught)
        yield f"{task}: waits for the GPU in a step", waits, 0


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", nargs="?")
    parser.add_argument("--device", choices=("cuda", "cpu"), default="cuda")
    parser.add_argument("--no-timing", action="store_true")
    options, failures = parser.parse_args(), 0
    with tempfile.TemporaryDirectory() as folder:
        write_shapes(Path(folder, "small"), {"train": 64, "val": 48})
        places = {"data": (f"{folder}/small",), "cache": f"{folder}/cache", "out": f"{folder}/runs"}
        base = Settings(backbone="resnet18", image_size=128, epochs=3, unfreeze="none", device=options.device, **places)
        checks = [*(task_checks(base, task) for task in TASKS), launch_checks(base)]
        checks += [waiting_checks(base)] * (options.device == "cuda")
        for what, difference, most in itertools.chain(*checks):
            failures += not difference <= most
            print(f"{'ok' if difference <= most else 'FAILED':6} {what}: off by {difference:.4f}", flush=True)
        if not options.no_timing:
            torch.use_deterministic_algorithms(False)
            if not options.data:
                write_shapes(Path(folder, "large"), {"train": 800, "val": 16})
            speed.measure_all(options.data or f"{folder}/large", options.device)
    return bool(failures)


if __name__ == "__main__":
    try:
        sys.exit(main())
    except detector.UserError as error:
        sys.exit(str(error))
