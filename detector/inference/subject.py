"""Which images a model is scored on: never those that it learned from, unless they are asked for."""

import dataclasses
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from detector.config.settings import Compute, TrainConfig, cache_folder, part
from detector.config.source import Source
from detector.data.dataset import Dataset, absolute, open_dataset
from detector.data.formats.layout import split_name
from detector.data.records import Records
from detector.evaluation.category_ids import split_ids
from detector.inference.provenance import Fingerprints, Provenance, provenance_of
from detector.runs.folder import MODEL, RunFolder
from detector.runs.model_config import ModelConfig
from detector.utils.errors import UserError
from detector.utils.files import beginning


@dataclass(frozen=True)
class Subject:
    split: str
    records: Records
    category_ids: dict[str, int]
    copies: np.ndarray  # (N,) which images are the model's training images where none should be
    notes: list[str]  # on the choice of images
    data_notes: list[str]
    left_out_images: tuple[str, ...] = ()

    def to_score(self, keep_copies: bool = False) -> "Subject":
        count = int(self.copies.sum())
        if not count:
            return self
        said = f"{count} of the {len(self.records)} {self.split} images are copies of the model's training images"
        if keep_copies:
            return dataclasses.replace(self, notes=[*self.notes, f"{said}, which flatters its score."])
        if self.copies.all():
            raise UserError(f"{said}. Choose another --split or --data, or score them anyway with --keep-copies.")
        return dataclasses.replace(
            self,
            records=self.records[~self.copies],
            copies=self.copies[~self.copies],
            notes=[*self.notes, f"{said}, and are left out."],
            left_out_images=tuple(self.records.paths[self.copies].tolist()),
        )


def default_split(dataset: Dataset) -> str:
    """`test`, or `val` where there is none; a set that is all one split is scored whole."""
    return next((name for name in ("test", "val") if name in dataset.splits), next(iter(dataset.splits), "test"))


def data_notes(dataset: Dataset) -> list[str]:
    return [f"{problem.file}: {problem.message}" for problem in dataset.problems]


def run_around(model: Path) -> RunFolder | None:
    """The run whose model this file is, if it still lies there."""
    run = RunFolder(model.parent)
    return run if model.name == MODEL and beginning(run.config).startswith(b"format_version") else None


def subject_of(model: Path, given: Source, split: str | None, compute: Compute) -> Subject:
    """On the run's own data, wherever it lies, `val` is what the run validated on and never what it trained on."""
    config, run, cache = ModelConfig.read(model, compute.trust_code), run_around(model), cache_folder(compute.cache)
    config.settings.require_trust()
    source, settings, fingerprints = (
        _source(model, run, given, compute.trust_code),
        config.settings,
        Fingerprints(cache),
    )
    dataset = open_dataset(source, cache).usable(cache, check_images=False)
    provenance, trained_on = provenance_of(config, run, source, fingerprints), split_name(settings.train_split)
    asked = split and split_name(split)
    training_names = {"train", "trainval"} if trained_on in ("train", "trainval") else {trained_on}
    wants_test = asked is None and "test" in dataset.splits and trained_on != "test"
    if not wants_test and (asked in (None, "val") or asked in training_names):
        dataset = _as_in_training(dataset, settings, provenance, fingerprints)
    is_test_trained_on = trained_on == "test" and "val" in dataset.splits
    name = asked or ("val" if is_test_trained_on else default_split(dataset))
    records, notes = dataset.split(name, "--split"), list(provenance.notes)
    if not len(records):
        raise UserError(f"--split: the {name} split has no usable image. `detector inspect` lists what is wrong.")
    copies = fingerprints.among(records, provenance.train)
    if name != "val" and asked in training_names:
        if copies.any():
            notes.append(f"The model trained on {copies.sum()} of these {len(records)} images.")
        copies[:] = False
    chose = (fingerprints.among(records, provenance.val) & ~copies).sum()
    if chose and name not in ("val", split_name(settings.val_split)):
        notes.append(f"{chose} of the {len(records)} {name} images are also validation images that chose the model.")
    ids = split_ids(dataset.category_ids.get(name, {}), dataset.classes)
    return Subject(name, records, ids, copies, notes, data_notes(dataset))


def _source(model: Path, run: RunFolder | None, given: Source, trust_code: bool) -> Source:
    """For the run's own data, the run's way of reading it, under any flag that was given."""
    own = part(Source, run.settings(trust_code)) if run else None
    if own and (not given.data or absolute(given.data) == own.data):
        flags = {name: value for name, value in vars(given).items() if value != getattr(Source(), name)}
        return dataclasses.replace(dataclasses.replace(own, **flags), data=own.data, code=own.code | given.code)
    if not given.data:
        raise UserError(f"--data is missing, and {model} is not in a run folder that would say what to score.")
    return given


def _as_in_training(
    dataset: Dataset, settings: TrainConfig, provenance: Provenance, fingerprints: Fingerprints
) -> Dataset:
    """With the run's validation images as `val`. If it held them out, the split that they came from loses them."""
    splits, val_name, train_name = dataset.splits, split_name(settings.val_split), split_name(settings.train_split)
    if "val" not in splits and val_name in splits:
        dataset = _with_val(dataset, splits[val_name], val_name)
    val = dataset.splits.get("val")
    if train_name in ("train", "trainval") and train_name not in splits:
        train_name = "trainval" if "trainval" in splits else "train"
    if train_name not in splits or not provenance.val:
        return dataset
    in_val = set(fingerprints.of(val)) if val is not None else set()
    if in_val >= provenance.val and not in_val & provenance.train:
        return dataset
    pool = splits[train_name]
    is_joined = val is not None and split_name(settings.train_split) == "trainval" and train_name == "train"
    if val is not None and is_joined:
        pool = Records.joined([pool, val])
    in_pool = set(fingerprints.of(pool))
    # Another data set may share some pictures with the run's, and keeps its own splits.
    if (in_val and not in_val & in_pool) or len(in_pool & provenance.val) * 2 < len(provenance.val):
        return dataset
    is_held = fingerprints.among(pool, provenance.val)
    dataset, rest = _with_val(dataset, pool[is_held], train_name), "trainval" if is_joined else train_name
    return dataclasses.replace(dataset, splits=dataset.splits | {rest: pool[~is_held]})


def _with_val(dataset: Dataset, val: Records, origin: str) -> Dataset:
    ids = dataset.category_ids | {"val": dataset.category_ids.get(origin, {})}
    return dataclasses.replace(dataset, splits=dataset.splits | {"val": val}, category_ids=ids)
