"""Classic R-CNN on a folder in the course's format, made from VOC images and selective search.

python benchmarks/classic_rcnn.py VOC_FOLDER FOLDER
"""

import json
import os
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import timm
import torch
from measure import detector
from PIL import Image
from torchvision.transforms.v2 import functional

from detector.config.source import Source
from detector.data.dataset import open_dataset
from detector.data.formats.course import SMALL_SET
from detector.data.images import read_image
from detector.data.proposals import selective_search
from detector.evaluation.matching import overlaps

IMAGES = {"train": 200, "val": 30, "test": 80}
POSITIVES, NEGATIVES, CANDIDATES = 10, 16, 100  # regions an image


def entry(path: str, size: tuple[int, int], boxes: np.ndarray, labels: np.ndarray, is_test: bool) -> object:
    regions = selective_search(read_image(path), size)
    if is_test:  # the first candidates, chosen with no look at the truth
        truth = [{"bbox": box, "class": label + 1} for box, label in zip(boxes.tolist(), labels.tolist(), strict=True)]
        return {"candidate_bboxes": regions[:CANDIDATES].tolist(), "gt_bboxes": truth}
    ious = overlaps(regions[:, None], boxes[None])
    best, owner = ious.max(1), ious.argmax(1)
    shown = [
        {"bbox": regions[row].tolist(), "gt_bbox": boxes[owner[row]].tolist(), "class": int(labels[owner[row]]) + 1}
        for row in np.flatnonzero(best >= 0.5)[:POSITIVES]
    ]
    return shown + [
        {"bbox": box, "gt_bbox": [0, 0, 0, 0], "class": 0} for box in regions[best < 0.4][:NEGATIVES].tolist()
    ]


def make_course_folder(voc: str, folder: Path) -> None:
    dataset = open_dataset(Source(data=(voc,)), folder)
    for split, count in IMAGES.items():
        records, name = dataset.splits[split].with_classes(SMALL_SET), split.replace("val", "valid")
        records, jobs = records[records.object_counts() > 0][:count], {}
        (folder / name).mkdir(parents=True)
        with ProcessPoolExecutor() as pool:
            for index, path in enumerate(records.paths.tolist()):
                os.symlink(path, folder / name / f"{index}.jpg")
                objects = records.objects.of_image(index)
                objects = objects[~objects.ignored]
                jobs[f"{index}.jpg"] = pool.submit(
                    entry, path, records.sizes[index], objects.xyxy, objects.label, split == "test"
                )
        (folder / f"{name}.json").write_text(json.dumps({key: job.result() for key, job in jobs.items()}))


def usual_epoch_seconds(folder: Path) -> float:
    """The loop that is usually written: every crop goes through the frozen backbone in every epoch."""
    regions = [
        (name, each) for name, entries in json.loads((folder / "train.json").read_text()).items() for each in entries
    ]
    backbone, head = (
        timm.create_model("resnet18.tv_in1k", pretrained=True, num_classes=0).eval(),
        torch.nn.Linear(512, 5),
    )
    optimiser, started = torch.optim.Adam(head.parameters()), time.monotonic()
    for rows in torch.randperm(len(regions)).split(32):
        batch = [regions[row] for row in rows]
        crops = [Image.open(folder / "train" / name).crop(each["bbox"]).resize((224, 224)) for name, each in batch]
        pixels = functional.normalize(
            torch.stack(list(map(functional.pil_to_tensor, crops))) / 255, [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]
        )
        with torch.no_grad():
            features = backbone(pixels)
        optimiser.zero_grad()
        torch.nn.functional.cross_entropy(head(features), torch.tensor([each["class"] for _, each in batch])).backward()
        optimiser.step()
    return time.monotonic() - started


def main(voc: str, name: str) -> None:
    folder = Path(name).absolute()
    if not (folder / "course").exists():
        make_course_folder(voc, folder / "course")
    roi = ("--features", "roi", "--image-size", 320, "--hidden-layers", 1, "--epochs", 10)
    best = (*roi, "--backbone", "dinov2-small", "--no-one-class-per-region", "--flip")
    for run, flags in (("crop", ()), ("roi", roi), ("roi-dinov2", best)):
        places = ("--data", folder / "course", "--cache", folder / "cache", "--out", folder / run)
        training = detector("train", "--recipe", "classic-rcnn", *places, *flags)
        scores = detector("evaluate", folder / run, "--json").json()
        print(
            run,
            training,
            {key: round(scores[key], 3) for key in ("image_map_at_10", "mean_iou", "proposal_recall")},
            flush=True,
        )
    print(f"one epoch of the usual loop: {usual_epoch_seconds(folder / 'course'):.0f} s")


if __name__ == "__main__":
    main(*sys.argv[1:])
