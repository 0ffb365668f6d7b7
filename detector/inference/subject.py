"""Which images a model or a detections file is scored on."""

import dataclasses
from pathlib import Path

from detector.config.settings import part
from detector.config.source import Source
from detector.data.dataset import Dataset, absolute, open_dataset
from detector.data.formats.annotations import refuse
from detector.data.formats.layout import split_name
from detector.data.records import Records
from detector.data.splits import training_splits
from detector.runs.folder import RunFolder
from detector.utils.errors import UserError


def default_split(dataset: Dataset) -> str:
    """`test`, or `val` where there is none; a set that is all one split is scored whole."""
    return next((name for name in ("test", "val") if name in dataset.splits), next(iter(dataset.splits), "test"))


def run_records(run: RunFolder, source: Source, split: str | None, cache: Path) -> tuple[str, Records]:
    """The split's name and records.

    On the run's own data, `val` is what the run validated on, never what it trained on.
    """
    trained = run.settings() if run.config.is_file() else None
    if not source.data:
        if trained is None:
            raise UserError(f"--data is missing, and {run.path} is not a run folder that would say what to score.")
        source = part(Source, trained)
    dataset = open_dataset(source, cache)
    refuse(dataset.problems)
    if trained and absolute(source.data) == trained.data:
        splits = training_splits(dataset, trained.train_split)
        dataset = dataclasses.replace(
            dataset, splits=dataset.splits | {"val": splits.val, split_name(trained.train_split): splits.train}
        )
    name = split_name(split or default_split(dataset))
    return name, dataset.split(name, "--split")
