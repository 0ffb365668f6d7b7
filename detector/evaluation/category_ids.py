"""What the numbers in a results file's `category_id` stand for."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Literal

import numpy as np

from detector.data.records import Records
from detector.evaluation.detections import Detections
from detector.evaluation.matching import close_pairs

Numbering = Literal["auto", "declared", "from-0", "from-1"]

_FLAG = "Say how the file numbers the classes with --category-ids declared, from-0 or from-1"


def split_ids(declared: Mapping[str, int], classes: Sequence[str]) -> dict[str, int]:
    """Each class's id. Where the data's format has none, they count from 1 as COCO's do."""
    return dict(declared) or {name: number for number, name in enumerate(classes, 1)}


def class_names(
    found: Detections, records: Records, declared: Mapping[str, int], numbering: Numbering
) -> tuple[dict[int, str], list[str]]:
    """The class of each id among `found.label`, and notes. Raises ValueError where the file does not tell."""
    used = np.unique(found.label).tolist()
    readings = _readings(split_ids(declared, records.classes), records.classes)
    possible = {key: {at: names[at] for at in used} for key, names in readings.items() if names.keys() >= set(used)}
    pairs = _ids_on_objects(found, records)
    agreed = {key: sum(names.get(number) == name for number, name in pairs) for key, names in readings.items()}
    notes = []
    if numbering == "auto":
        numbering = "declared"
        best = max(possible, key=agreed.__getitem__, default=numbering)
        if numbering in possible and agreed[best] > agreed[numbering]:
            raise ValueError(
                f"its category ids seem to count {best.replace('-', ' ')}: read so, {agreed[best]} of the {len(pairs)} "
                f"objects that it finds have the right class, against {agreed[numbering]} by the data's ids. {_FLAG}"
            )
        is_only_reading = all(names == possible[best] for names in possible.values())
        if numbering not in possible and possible and is_only_reading and agreed[best] >= agreed[numbering]:
            numbering = best
            notes.append(f"The detections' category ids are not the data's: they count {best.replace('-', ' ')}.")
    if numbering not in possible:
        unknown = next(number for number in used if number not in readings[numbering])
        raise ValueError(f"the data has no category with id {unknown}. {_FLAG}, or check --data")
    if agreed[numbering] < len(pairs) / 10:
        notes.append(
            f"Only {agreed[numbering]} of the {len(pairs)} objects that were found have the right class. "
            "Check that the detections use this split's category ids."
        )
    return possible[numbering], notes


def _readings(ids: dict[str, int], classes: Sequence[str]) -> dict[Numbering, dict[int, str]]:
    declared = {number: name for name, number in sorted(ids.items(), key=lambda item: item[1])}
    if declared.get(0) in classes:
        from_0 = declared
    else:  # id 0, if it is there, is an export's parent category, which no model counts
        from_0 = dict(enumerate(name for number, name in declared.items() if number))
    return {"declared": declared, "from-0": from_0, "from-1": {number + 1: name for number, name in from_0.items()}}


def _ids_on_objects(found: Detections, records: Records) -> list[tuple[int, str]]:
    """For each true box that is found at all: the id of the best scored detection on it, and its true class."""
    truth = records.objects
    detection, true, _ = close_pairs(
        dataclasses.replace(found, label=np.zeros_like(found.label)),
        dataclasses.replace(truth, label=np.zeros_like(truth.label)),
    )
    order = np.argsort(-found.score[detection], kind="stable")
    best = order[np.unique(true[order], return_index=True)[1]]
    names = [records.classes[label] for label in truth.label[true[best]]]
    return list(zip(found.label[detection[best]].tolist(), names, strict=True))
