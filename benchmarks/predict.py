"""Prediction beside the backbone's bare forward passes, and its memory as the number of images grows.

python benchmarks/predict.py RUN IMAGE_FOLDER [--images 1000] [--memory]
"""

import argparse
import itertools
import os
import tempfile
import time
from pathlib import Path

import torch
from measure import detector

from detector import Detector
from detector.data.images import read_header


def bare_seconds(model: Detector, paths: list[Path], dtype: torch.dtype) -> float:
    """The backbone alone, on pixels that are already in memory, in batches of one shape."""
    backbone = model.model.backbone.for_inference(model.model.depth, dtype)
    shapes = sorted(model.model.framing.shape(*read_header(str(path))[:2]) for path in paths)
    started = time.monotonic()
    for shape, group in itertools.groupby(shapes):
        count = len(list(group))
        for start in range(0, count, 4):
            with torch.no_grad():
                backbone([torch.zeros(min(4, count - start), 3, *shape, dtype=torch.uint8)], 0, model.model.depth)
    return time.monotonic() - started


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run")
    parser.add_argument("folder", type=Path)
    parser.add_argument("--images", type=int, default=1000)
    parser.add_argument("--precision", default="fp32")
    parser.add_argument("--memory", action="store_true", help="instead, the peak memory for 100 and 10,000 images")
    options = parser.parse_args()
    paths = sorted(options.folder.absolute().iterdir())
    if options.memory:
        for count in (100, 10_000):
            with tempfile.TemporaryDirectory() as folder:
                for index, path in zip(range(count), itertools.cycle(paths)):
                    os.symlink(path, f"{folder}/{index}{path.suffix}")
                print(
                    count,
                    "images:",
                    detector("predict", options.run, folder, "--json", "--precision", options.precision),
                )
        return
    model, paths = Detector.load(options.run, "cpu", options.precision), paths[: options.images]
    model.predict(paths[:8])
    started = time.monotonic()
    model.predict(paths)
    ours, bare = time.monotonic() - started, bare_seconds(model, paths, model.hardware.backbone_dtype)
    print(f"{len(paths)} images: predict {ours:.1f} s, bare backbone {bare:.1f} s, ratio {ours / bare:.2f}")


if __name__ == "__main__":
    main()
