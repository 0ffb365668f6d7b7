"""The records that a run learns from and validates on."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from detector.config.settings import suggestion
from detector.config.source import Source
from detector.data.dataset import Dataset, open_dataset
from detector.data.records import Records, positions
from detector.data.splits import training_splits
from detector.utils.errors import UserError


@dataclass(frozen=True)
class TrainingData:
    train: Records
    val: Records
    class_ids: dict[str, int]
    notes: list[str]
    scored_paths: list[str]  # of the images in any split that are not learned from


def training_data(
    source: Source, cache: Path, train_split: str, val_split: str, classes: tuple[str, ...], check_images: bool
) -> TrainingData:
    """`check_images` decodes each image too. It can add errors, but never changes the records."""
    dataset = open_dataset(source, cache).usable(cache, check_images)
    splits, classes = training_splits(dataset, train_split, val_split), chosen_classes(dataset, classes)
    notes = [splits.note] if splits.note else []
    notes += [f"{problem.file}: {problem.message}" for problem in dataset.problems]
    paths = {path for records in dataset.splits.values() for path in records.paths.tolist()}
    train, val = (each.with_classes(classes) for each in (splits.train, splits.val))
    return TrainingData(train, val, dataset.class_ids, notes, sorted(paths - set(train.paths.tolist())))


def chosen_classes(dataset: Dataset, wanted: tuple[str, ...]) -> tuple[str, ...]:
    found = positions(wanted, dataset.classes)
    if unknown := np.array(wanted, str)[found < 0].tolist():
        name = unknown[0]
        raise UserError(
            f"--classes: the data has no class {name!r}.{suggestion(name, dataset.classes)} "
            f"Its classes are: {', '.join(dataset.classes)}."
        )
    return tuple(dataset.classes[index] for index in dict.fromkeys(found.tolist())) or dataset.classes
