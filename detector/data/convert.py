"""Writing a data set in another format."""

import os
import shutil
from pathlib import Path

import numpy as np

from detector.data.dataset import Dataset
from detector.data.formats.layout import plain_split
from detector.data.formats.writers import WRITERS, file_names
from detector.data.records import Records
from detector.utils.errors import UserError
from detector.utils.outputs import OutputFolder


def convert(dataset: Dataset, to: str, out: Path) -> list[str]:
    """Copy the images and write the annotations. Returns notes on what the format cannot hold."""
    if not any(map(len, dataset.splits.values())):
        raise UserError("--data: there is no image to write.")
    if odd := [name for name in dataset.splits if not name.isprintable() or "/" in name or name.startswith(".")]:
        raise UserError(f"The split {odd[0]!r} cannot name a file. Give it another name with --split-map.")
    files = dict(WRITERS[to](dataset.splits, dataset.classes))
    folder, place = OutputFolder(out, "dataset"), str(out.resolve()) + os.sep
    if inside := [path for path, reason in dataset.files.items() if not reason and path.startswith(place)]:
        raise UserError(f"--out: {out} holds the data itself, such as {inside[0]}. Choose another folder.")
    # What an earlier conversion left would be read as part of this one.
    stale = [name for name, role in folder.roles().items() if role == "dataset" and name not in files]
    folder.check([*files, *stale])
    folder.remove(stale)
    for name, content in files.items():
        if isinstance(content, str):
            folder.write(name, content)
        else:
            with folder.replacing(name) as partial:
                shutil.copyfile(content, partial)
    return _losses(dataset, to)


def _losses(dataset: Dataset, to: str) -> list[str]:
    records = Records.joined(list(dataset.splits.values()))
    records = records[np.unique(records.paths, return_index=True)[1]]  # trainval repeats other splits
    crowds = int(records.objects.crowd.sum())
    difficult = int(records.objects.ignored.sum()) - crowds
    renamed = sum(name != os.path.basename(path) for path, name in file_names(dataset.splits).items())
    counts = {
        f"{to} cannot mark objects as difficult, so these are ordinary ones": 0 if to == "voc" else difficult,
        "yolo cannot hold crowds, so these are left out": crowds if to == "yolo" else 0,
        "voc cannot hold crowds, so these are marked difficult": crowds if to == "voc" else 0,
        f"{to} cannot hold proposed regions, so these are left out": len(records.regions),
        "images that are renamed, as their names repeat or cannot be written": renamed,
    }
    notes = [f"{message}: {count}" for message, count in counts.items() if count]
    others = [name for name in dataset.splits if not plain_split(name) and to != "voc"]
    return notes + [f"to read the split {name!r} back, pass --split-map {name}={name}" for name in others]
