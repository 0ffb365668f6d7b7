"""`detector predict` beside the backbone's bare forward passes, and its memory as the number of images grows.

python benchmarks/predict.py RUN IMAGE_FOLDER [--images 1000] [--memory]
"""

import argparse
import itertools
import os
import tempfile
from pathlib import Path

from bare import bare_seconds
from measure import Measured, detector

from detector import Detector
from detector.data.images import read_header


def predict(run: str, paths: list[Path], count: int, precision: str) -> Measured:
    with tempfile.TemporaryDirectory() as folder:
        for index, path in zip(range(count), itertools.cycle(paths)):
            os.symlink(path, f"{folder}/{index}{path.suffix}")
        return detector("predict", run, folder, "--json", "--precision", precision)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run")
    parser.add_argument("folder", type=Path)
    parser.add_argument("--images", type=int, default=1000)
    parser.add_argument("--precision", default="fp32")
    parser.add_argument("--memory", action="store_true", help="instead, the peak memory for 100 to 10,000 images")
    options = parser.parse_args()
    paths = sorted(options.folder.absolute().iterdir())[: options.images]
    if options.memory:
        for count in (100, 1000, 10_000):
            print(count, "images:", predict(options.run, paths, count, options.precision), flush=True)
        return
    loaded = Detector.load(options.run, "cpu", options.precision)
    shapes = [loaded.model.resize_policy.shape(*read_header(str(path))[:2]) for path in paths]
    # A tenth of the images before and another after, since a machine's speed drifts.
    before = bare_seconds(loaded.model, shapes[::10], loaded.hardware.backbone_dtype)
    ours = predict(options.run, paths, len(paths), options.precision)
    bare = 5 * (before + bare_seconds(loaded.model, shapes[5::10], loaded.hardware.backbone_dtype))
    print(f"{len(paths)} images: predict {ours}; bare backbone {bare:.1f} s; ratio {ours.seconds / bare:.2f}")


if __name__ == "__main__":
    main()
