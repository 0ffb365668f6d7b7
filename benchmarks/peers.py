"""Accuracy against training time, beside other detectors on the same data, ResNet-18 weights and machine.

tests/tools/loopback-only python benchmarks/peers.py VOC_FOLDER FOLDER [--minutes 25] [--only NAME ...]

Each contender's figures are kept in FOLDER, so they can be measured one at a time. Scoring is never timed.
"""

import argparse
import importlib
import json
from pathlib import Path

import torch
from contenders import Contest
from matplotlib.figure import Figure

from detector.config.settings import Compute
from detector.config.source import Source
from detector.data.dataset import open_dataset
from detector.data.splits import training_splits
from detector.model.weights import find_weights
from detector.runtime.context import RankContext
from detector.runtime.hardware import set_up

TITLES = {
    "ours": "detector",
    "faster_rcnn": "torchvision Faster R-CNN",
    "yolo": "Ultralytics",
    "crops": "classic per-crop loop",
}


def show(folder: Path) -> None:
    figure = Figure(figsize=(6.4, 3.8), layout="constrained")
    axes = figure.subplots()
    print("| Contender | Minutes | mAP07 |\n|---|---|---|")
    for name, title in TITLES.items():
        if (path := folder / f"{name}.json").exists():
            minutes, scores = zip(*json.loads(path.read_text()), strict=True)
            print("\n".join(f"| {title} | {at:.1f} | {score:.3f} |" for at, score in zip(minutes, scores, strict=True)))
            axes.plot(minutes, scores, "o-", label=title)
    axes.set(xlabel="minutes of training", ylabel="test mAP07", xlim=0, ylim=0)
    axes.grid(alpha=0.3)
    axes.legend()
    figure.savefig(folder / "peers.png", dpi=120)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data")
    parser.add_argument("folder", type=Path)
    parser.add_argument("--minutes", type=float, default=25, help="each peer's budget")
    parser.add_argument("--every", type=int, default=10, help="score every Nth test image")
    parser.add_argument("--only", nargs="*", choices=TITLES, default=list(TITLES))
    options = parser.parse_args()
    dataset = open_dataset(Source(data=(options.data,)), options.folder)
    train, test = training_splits(dataset, "trainval").train, dataset.splits["test"][:: options.every]
    for name in options.only:
        (folder := options.folder.absolute() / name).mkdir(parents=True)
        contest = Contest(options.data, train, test, find_weights("resnet18", None), 60 * options.minutes, folder)
        set_up(Compute(device="cpu"), RankContext())  # all get the threads and the allocator that we have
        torch.manual_seed(0)
        points = []
        for seconds, score in importlib.import_module(f"contenders.{name}").compete(contest):
            points.append((seconds / 60, score))
            folder.with_suffix(".json").write_text(json.dumps(points))
    show(options.folder)


if __name__ == "__main__":
    main()
