"""What is in a data set, in figures."""

import dataclasses
from collections import Counter, defaultdict
from pathlib import Path
from typing import Any

import numpy as np

from detector.data.dataset import Dataset
from detector.data.formats.annotations import Problem
from detector.data.records import Records, areas
from detector.data.splits import hold_out

_PERCENTILES = {"least": 0, "tenth": 10, "median": 50, "ninetieth": 90, "most": 100}


def with_validation(dataset: Dataset) -> Dataset:
    """As `train` will see it: where no validation split is declared, one is taken out of `train`."""
    if "val" in dataset.splits or len(dataset.splits.get("train", ())) < 2:
        return dataset
    train, val = hold_out(dataset.splits["train"])
    if not len(val):
        return dataset
    return dataclasses.replace(
        dataset,
        splits={"train": train, "val": val} | {key: each for key, each in dataset.splits.items() if key != "train"},
    )


def class_counts(records: Records) -> np.ndarray:
    return np.bincount(records.objects.label, minlength=len(records.classes))


def survey(dataset: Dataset, cache: Path) -> dict[str, Any]:
    """The JSON of `detector inspect`. Every image is decoded, once: the cache remembers those that were whole."""
    digests, undecodable = dataset.decode_images(cache)
    problems = dict.fromkeys([*dataset.problems, *undecodable, *_repeats(dataset, digests)])
    reasons = Counter(filter(None, dataset.files.values()))
    examples = {reason: path for path, reason in reversed(dataset.files.items())}
    return {
        "format": dataset.format,
        "classes": list(dataset.classes),
        "splits": {name: _split(records) for name, records in dataset.splits.items()},
        "files": {
            "used": len(dataset.files) - reasons.total(),
            "passed_over": reasons.total(),
            "reasons": [
                {"reason": reason, "count": count, "example": examples[reason]}
                for reason, count in reasons.most_common()
            ],
        },
        "problems": [
            dataclasses.asdict(problem) for problem in sorted(problems, key=lambda problem: not problem.fatal)
        ],
    }


def listing(dataset: Dataset) -> dict[str, Any]:
    """What `inspect --list` adds: every image with its objects, and every file that was passed over."""
    splits = dataset.splits
    elsewhere = {path for name in splits.keys() - {"trainval"} for path in splits[name].paths.tolist()}
    images = [
        {"image": path, "split": name, "objects": _objects(records, index)}
        for name, records in splits.items()
        for index, path in enumerate(records.paths.tolist())
        if path and not (name == "trainval" and path in elsewhere)
    ]
    passed_over = [{"file": path, "reason": reason} for path, reason in dataset.files.items() if reason]
    return {"images": images, "passed_over": passed_over}


def _objects(records: Records, index: int) -> list[dict[str, Any]]:
    objects = records.objects.of_image(index)
    rows = zip(objects.label.tolist(), objects.xyxy.tolist(), strict=True)
    return [{"label": records.classes[label], "box": box} for label, box in rows]


def _split(records: Records) -> dict[str, Any]:
    objects, sides = records.objects, np.sqrt(areas(records.objects.xyxy))
    return {
        "images": len(records),
        "objects": len(objects),
        "ignored_objects": int(objects.ignored.sum()),
        "empty_images": len(records) - len(np.unique(objects.image)),
        "regions": len(records.regions),
        "box_side": {
            name: round(float(np.percentile(sides, at)), 1) for name, at in _PERCENTILES.items() if len(sides)
        },
        "per_class": dict(zip(records.classes, class_counts(records).tolist(), strict=True)),
    }


def _repeats(dataset: Dataset, digest_of: dict[str, str]) -> list[Problem]:
    """Pictures that are in two splits. `trainval` is meant to repeat two others."""
    places: dict[str, dict[str, str]] = defaultdict(dict)
    for name, records in dataset.splits.items():
        for path in records.paths.tolist() if name != "trainval" else ():
            if digest_of.get(path):
                places[digest_of[path]].setdefault(name, path)
    return [
        Problem(path, f"this {name} image is also in {first}, as {original}")
        for (first, original), *others in (each.items() for each in places.values())
        for name, path in others
    ]
