"""Which images train a model and which choose it. No picture may do both."""

import hashlib
import os
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from detector.data.dataset import Dataset
from detector.data.formats.layout import split_name
from detector.data.records import Records
from detector.utils.errors import UserError

_HELD_OUT_SHARE, _HELD_OUT_MOST = 0.15, 250


@dataclass(frozen=True)
class TrainingSplits:
    train: Records
    val: Records
    note: str = ""  # set when they are not the declared ones


def picture_ids(paths: Iterable[str]) -> dict[str, str]:
    """For each path a name that it shares with exactly its byte-for-byte copies. Reads only files of equal size."""
    by_size = defaultdict(list)
    for path in sorted(set(paths)):
        by_size[os.path.getsize(path) if path else -1].append(path)
    ids = {}
    for group in by_size.values():
        for candidates in _equal(group, 4096):
            for copies in _equal(candidates, None):
                ids.update(dict.fromkeys(copies, min(copies, key=os.path.basename)))
    return ids


def _equal(paths: list[str], last_bytes: int | None) -> Iterable[list[str]]:
    """Files of one size, grouped by their last bytes or by all of them."""
    if len(paths) == 1:
        return [paths]
    groups = defaultdict(list)
    for path in paths:
        with open(path, "rb") as file:
            file.seek(max(0, os.path.getsize(path) - last_bytes) if last_bytes else 0)
            groups[hashlib.file_digest(file, "sha256").digest()].append(path)
    return groups.values()


def hold_out(records: Records) -> tuple[Records, Records]:
    """Training and validation images. The choice follows file names alone: no seed, order or folder changes it."""
    ids = picture_ids(records.paths.tolist())
    pictures = [ids[path] for path in records.paths.tolist()]
    order = sorted(set(pictures), key=lambda path: (hashlib.sha256(os.fsencode(os.path.basename(path))).digest(), path))
    held = set(order[: min(max(1, round(len(order) * _HELD_OUT_SHARE)), _HELD_OUT_MOST, len(order) - 1)])
    is_held = np.array([picture in held for picture in pictures], bool)
    return records[~is_held], records[is_held]


def training_splits(dataset: Dataset, train_split: str, val_split: str = "val") -> TrainingSplits:
    if train_split == "train" and "train" not in dataset.splits and "trainval" in dataset.splits:
        train_split = "trainval"
    if train_split == "trainval" and "trainval" not in dataset.splits and {"train", "val"} <= dataset.splits.keys():
        train = Records.joined([dataset.splits["train"], dataset.splits["val"]])
    else:
        train = dataset.split(train_split, "--train-split")
    val = dataset.splits.get("val") if split_name(val_split) == "val" else dataset.split(val_split, "--val-split")
    if val is None or not len(val):
        reason = "The data has no validation split"
    elif len(train.objects) and not (len(val.objects) or len(val.regions)):
        reason = "The validation images have no object"
    else:
        ids = picture_ids([*train.paths.tolist(), *val.paths.tolist()])
        trained = {ids[path] for path in train.paths.tolist()}
        if not (shared := sum(ids[path] in trained for path in val.paths.tolist())):
            return TrainingSplits(train, val)
        reason = f"{shared} of the {len(val)} validation images are also in {train_split!r}"
    train, val = hold_out(train)
    if not len(val):
        raise UserError(f"{reason}, and {train_split!r} has too few images to hold one out. At least two are needed.")
    return TrainingSplits(train, val, f"{reason}, so {len(val)} images of {train_split!r} are held out for validation.")
