"""Each command on a small set of generated images, and on one ten times its size.

tests/tools/loopback-only python benchmarks/sizes.py [--images 100]
"""

import argparse
import tempfile
from collections.abc import Iterator
from pathlib import Path

from measure import Measured, detector

from detector.data.demo import write_shapes


def each_command(folder: Path, images: int) -> Iterator[tuple[str, Measured]]:
    data, run = folder / "data", folder / "run"
    write_shapes(data, {"train": images, "val": images // 5, "test": images // 2})
    model = ("--data", data, "--cache", folder / "cache", "--backbone", "resnet18", "--image-size", 160, "--epochs", 2)
    commands = {
        "inspect": ("--data", data, "--cache", folder / "inspected", "--out", folder / "pictures"),
        "train": (*model, "--out", run),
        "evaluate": (run, "--cache", folder / "cache"),
        "report": (run, "--cache", folder / "cache"),
        "predict": (run, data / "JPEGImages", "--out", folder / "predictions"),
        "features": (*model, "--out", folder / "features.pt"),
        "sweep": (*model, "--space", "lr=0.001,0.002", "--out", folder / "sweep"),
        "submit": (*model, "--partition", "gpu", "--dry-run", "--out", folder / "job"),
        "status": (run,),
    }
    for name, arguments in commands.items():
        yield name, detector(name, *arguments)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--images", type=int, default=100)
    images = parser.parse_args().images
    print(f"| Command | {images:,} training images | {10 * images:,} |\n|---|---|---|")
    with tempfile.TemporaryDirectory() as small, tempfile.TemporaryDirectory() as large:
        for (name, first), (_, second) in zip(
            each_command(Path(small), images), each_command(Path(large), 10 * images), strict=True
        ):
            print(f"| `{name}` | {first} | {second} |", flush=True)


if __name__ == "__main__":
    main()
