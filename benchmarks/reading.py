"""How long annotations take to open, also where names repeat, and whether loader workers' memory stays flat.

python benchmarks/reading.py VOC2007_FOLDER

Without a folder it only compares repeated names with unique ones.
"""

import itertools
import json
import os
import sys
import tempfile
from pathlib import Path

import numpy as np
import psutil
from measure import measure
from PIL import Image

OPEN = """
import sys, time, pathlib
from detector.data.dataset import open_dataset
from detector.config.source import Source
started = time.process_time()
splits = open_dataset(Source(data=(sys.argv[1],)), pathlib.Path()).splits
seconds = time.process_time() - started
print(f"{seconds:.2f} s of CPU to open", {name: (len(each), len(each.objects)) for name, each in splits.items()})
"""
BOX = "<bndbox><xmin>9</xmin><ymin>9</ymin><xmax>20</xmax><ymax>20</ymax></bndbox>"
LABELS = {
    "voc": (".xml", f"<annotation><object><name>car</name>{BOX}</object></annotation>"),
    "yolo": (".txt", "0 0.5 0.5 0.2 0.2"),
}


def write_coco(folder: Path, images: int, boxes: int) -> None:
    (folder / "train").mkdir(parents=True)
    for index in range(images):
        if index % 50_000 == 0:  # a file can have only so many names
            Image.new("RGB", (64, 48)).save(original := folder / "train" / f"{index:012}.jpg")
        else:
            os.link(original, folder / "train" / f"{index:012}.jpg")
    rows = np.random.default_rng(0).integers((0, 1, 0, 0, 4, 4), (images, 81, 30, 20, 30, 20), (boxes, 6)).tolist()
    content = {
        "images": [
            {"id": index, "file_name": f"{index:012}.jpg", "width": 64, "height": 48} for index in range(images)
        ],
        "annotations": [{"image_id": image, "category_id": label, "bbox": box} for image, label, *box in rows],
        "categories": [{"id": label, "name": f"class {label}"} for label in range(1, 81)],
    }
    (folder / "train.json").write_text(json.dumps(content))


def write_frames(folder: Path, kind: str, repeated: bool, videos: int = 1000, frames: int = 100) -> None:
    """A folder of frames for each video, numbered through or from 0 in each."""
    names = []
    for video in range(videos):
        place = folder / f"video{video}"
        place.mkdir(parents=True)
        Image.new("RGB", (64, 48)).save(original := folder / f".{video}.jpg")
        for frame in range(frames):
            os.link(original, image := place / f"{frame if repeated else video * frames + frame:06}.jpg")
            names.append(str(image.relative_to(folder)))
            if kind in LABELS:
                image.with_suffix(LABELS[kind][0]).write_text(LABELS[kind][1])
    if kind == "coco":
        content = {
            "images": [{"id": index, "file_name": name} for index, name in enumerate(names)],
            "annotations": [{"image_id": index, "category_id": 1, "bbox": [9, 9, 8, 8]} for index in range(len(names))],
            "categories": [{"id": 1, "name": "car"}],
        }
        (folder / "frames.json").write_text(json.dumps(content))


def compare_names() -> None:
    for kind, repeated in itertools.product(("coco", "voc", "yolo"), (False, True)):
        with tempfile.TemporaryDirectory() as folder:
            write_frames(Path(folder), kind, repeated)
            result = measure(sys.executable, "-c", OPEN, folder)
            print(f"{kind}, {'repeated' if repeated else 'unique'} names: {result.output.strip()}", flush=True)


def worker_memory(folder: Path) -> list[int]:
    """The larger private memory of two workers, in MB, at five points of an epoch."""
    from detector.config.source import Source
    from detector.data.dataset import open_dataset
    from detector.data.loading.dataset import DetectionDataset
    from detector.data.loading.sampler import epoch_batches
    from detector.data.transforms.views import ResizePolicy
    from detector.runtime.loader import loading

    records = open_dataset(Source(data=(str(folder),)), folder).splits["train"]
    samples = DetectionDataset(records, ResizePolicy("whole", 32, 32), [""] * len(records))
    batches, sizes = epoch_batches(samples.shapes, 64, 0, 0), []
    with loading(samples.batch, batches, workers=2) as loaded:
        for step, _ in enumerate(loaded):
            if step % (len(batches) // 5) == 20:
                sizes.append(max(child.memory_full_info().uss for child in psutil.Process().children()) >> 20)
    return sizes


def main(voc: str) -> None:
    with tempfile.TemporaryDirectory() as name:
        small, large = Path(name, "small"), Path(name, "large")
        for files in ("as they are", "just read, so in memory"):
            result = measure(sys.executable, "-c", OPEN, voc)
            print(f"files {files}: {result.output.strip()} | process: {result}", flush=True)
        for folder, images in ((small, 12_000), (large, 120_000)):
            write_coco(folder, images, images * 15 // 2)
            print(
                (result := measure(sys.executable, "-c", OPEN, folder)).output.strip(), "| process:", result, flush=True
            )
        print("workers' private memory through an epoch, MB:", worker_memory(large))
    compare_names()


if __name__ == "__main__":
    if sys.argv[1:]:
        main(sys.argv[1])
    else:
        compare_names()
