"""How long a folder of devkit detections takes to load, and to score with every metric.

python benchmarks/scoring.py VOC_FOLDER DETECTIONS
"""

import sys
import time
from pathlib import Path

from detector.config.source import Source
from detector.data.dataset import open_dataset
from detector.evaluation.metrics import detection_metrics
from detector.evaluation.results import read_devkit


def main(data: str, folder: str) -> None:
    started = time.monotonic()
    records = open_dataset(Source(data=(data,)), Path(), with_images=False).splits["test"]
    detections, records = read_devkit(Path(folder), records, "test")
    loaded = time.monotonic()
    score = detection_metrics(detections, records)["voc07_map"]
    seconds = time.monotonic() - loaded
    print(f"{len(detections):,} detections: loaded in {loaded - started:.2f} s, {score:.6f} in {seconds:.2f} s")


if __name__ == "__main__":
    main(*sys.argv[1:])
