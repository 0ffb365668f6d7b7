"""Which files `predict` will write, settled and checked before any image is read. Needs no torch."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatch
from pathlib import Path
from typing import Literal

from detector.data.formats.layout import stem
from detector.data.images import is_image
from detector.data.records import positions
from detector.data.walk import walk_files
from detector.evaluation.category_ids import split_ids
from detector.evaluation.devkit import devkit_file_names, devkit_files
from detector.evaluation.image_index import distinct_names
from detector.inference.subject import Subject
from detector.runs.model_config import ModelConfig
from detector.utils.errors import UserError
from detector.utils.files import parse_file
from detector.utils.outputs import OutputFolder, Role

ResultFormat = Literal["json", "coco", "voc", "yolo"]

JSON_FILES = {"json": "predictions.json", "coco": "coco_results.json"}
CLASS_LIST = "classes.txt"
_ANNOTATION_SUFFIXES = (".xml", ".json", ".csv", ".yaml", ".yml")


@dataclass(frozen=True)
class PredictionPlan:
    """The dictionaries go by an image's path, but for `category_ids`."""

    folder: Path
    format: ResultFormat
    classes: tuple[str, ...]
    role: Role  # of YOLO's files
    names: dict[str, str]  # as results name the images
    labels: dict[str, str] = field(default_factory=dict)  # file names
    drawn: dict[str, str] = field(default_factory=dict)
    image_ids: dict[str, int | str] = field(default_factory=dict)
    category_ids: dict[str, int] = field(default_factory=dict)  # a class that the data lacks has none

    def files(self) -> list[str]:
        if self.format == "voc":
            results = list(devkit_file_names(self.classes).values())
        else:
            results = [JSON_FILES.get(self.format, CLASS_LIST)]
        return [*results, *self.labels.values(), *self.drawn.values()]

    def earlier_results(self, outputs: OutputFolder) -> list[str]:
        """Recorded files that a reader would take for part of this run's results."""
        if self.format == "voc":
            return [name for name in outputs.roles() if fnmatch(name, "comp4_det_test_*.txt")]
        if self.format == "yolo" and self.role != "labels":  # labels of the user's own images add up over runs
            return [name for name, role in outputs.roles().items() if name.startswith("labels/") and role != "labels"]
        return []

    def earlier_pictures(self, outputs: OutputFolder) -> list[str]:
        """Drawn copies that this run replaces. Those of a YOLO data set go only with its labels."""
        is_new_set = self.format == "yolo" and self.role != "labels"
        return [
            name
            for name, role in outputs.roles().items()
            if name.startswith("images/") and (is_new_set or (self.drawn and role == "result"))
        ]


def plan_predictions(
    folder: Path, kind: ResultFormat, draw: bool, paths: Sequence[str], model: ModelConfig, subject: Subject | None
) -> PredictionPlan:
    """Raises UserError if a file of the user's is in the way."""
    if kind != "json" and model.settings.task == "multilabel":
        raise UserError(f"--format {kind} holds boxes, and a multilabel model gives none. Use json.")
    outputs, names = OutputFolder(folder), distinct_names(paths)
    outputs.check(())
    if draw or kind == "yolo":
        _refuse_converted_data(outputs)
    in_place = _names_within(folder / "images", paths)
    if draw and (in_place or _holds_photographs(outputs)):
        raise UserError(
            f"--out: drawn copies would go among the images in {folder / 'images'}. Choose another --out, or --no-draw."
        )
    are_own_labels = len(set(in_place.values())) == len(paths)
    stems = in_place if are_own_labels else _file_stems(names)
    plan = PredictionPlan(
        folder,
        kind,
        model.classes,
        _yolo_role(outputs, are_own_labels) if kind == "yolo" else "result",
        names,
        {path: f"labels/{name}.txt" for path, name in stems.items()} if kind == "yolo" else {},
        {path: f"images/{name}.jpg" for path, name in stems.items()} if draw else {},
        _image_ids(names, subject) if kind == "coco" else {},
        _category_ids(model, subject) if kind == "coco" else {},
    )
    files = dict.fromkeys(plan.files())
    outputs.check(files)
    in_the_way = [file.name for file in devkit_files(folder)] if kind == "voc" else plan.earlier_results(outputs)
    if strays := [name for name in in_the_way if name not in files and not outputs.may_write(name)]:
        raise UserError(
            f"--out: {folder / strays[0]} is not as detector wrote it, so it stays, and it would be read as one of "
            "the new results. Move it away, or choose another --out."
        )
    if plan.role == "labels" and any(name.startswith("labels/") and name not in files for name in outputs.roles()):
        _refuse_other_classes(folder / CLASS_LIST, model.classes)
    return plan


def _refuse_other_classes(listing: Path, classes: tuple[str, ...]) -> None:
    if listing.exists() and tuple(parse_file(listing, str.splitlines)) != classes:
        raise UserError(f"--out: {listing} names other classes for labels that would stay. Choose another --out.")


def _refuse_converted_data(outputs: OutputFolder) -> None:
    """Its images and true labels are recorded as ours too, and are not for predictions to replace."""
    if "dataset" in outputs.roles().values():
        raise UserError(
            f"--out: {outputs.path} holds a data set that `detector convert` wrote. Choose another --out, "
            "or --no-draw with a --format other than yolo."
        )


def _names_within(folder: Path, paths: Sequence[str]) -> dict[str, str]:
    """For those of the images that lie under `folder`, the rest of the path without its extension."""
    start = os.path.realpath(folder) + os.sep
    real = {parent: os.path.realpath(parent) for parent in set(map(os.path.dirname, paths))}
    places = {path: os.path.join(real[os.path.dirname(path)], stem(path)) for path in paths}
    return {path: place.removeprefix(start) for path, place in places.items() if place.startswith(start)}


def _holds_photographs(outputs: OutputFolder) -> bool:
    folder, recorded = outputs.path / "images", outputs.roles()
    names = (f"images{path.removeprefix(str(folder))}" for path in (walk_files(folder) if folder.is_dir() else ()))
    return any(is_image(name) and name not in recorded for name in names)


def _file_stems(names: dict[str, str]) -> dict[str, str]:
    """Namesakes keep their extensions, and the folders below the one that all images share."""
    root = os.path.commonpath([os.path.dirname(os.path.abspath(path)) for path in names])
    return {path: name if name == stem(path) else os.path.relpath(path, root) for path, name in names.items()}


def _yolo_role(outputs: OutputFolder, are_own_labels: bool) -> Role:
    """YOLO predictions are data, unless they would change how the user's data in the same folder reads."""
    recorded, start = outputs.roles(), len(os.path.join(outputs.path, ""))
    for path in walk_files(outputs.path) if outputs.path.is_dir() else ():
        is_data = path.lower().endswith(_ANNOTATION_SUFFIXES) or (is_image(path) and not are_own_labels)
        if is_data and path[start:] not in recorded:
            return "result"
    return "labels" if are_own_labels else "predictions"


def _image_ids(names: dict[str, str], subject: Subject | None) -> dict[str, int | str]:
    """The split's own ids. Without them a file's number, as COCO's files are named by their ids; else its name."""
    if subject:
        declared = dict(zip(subject.records.paths.tolist(), subject.records.numbers.tolist(), strict=True))
        if all(declared.values()) and len(set(declared.values())) == len(declared):
            return {path: int(own) if re.fullmatch("0|-?[1-9][0-9]*", own) else own for path, own in declared.items()}
    digits = {path: re.fullmatch(r"(?:COCO_\w+_)?([0-9]+)", name) for path, name in names.items()}
    ids = {path: int(found[1]) if found else names[path] for path, found in digits.items()}
    return ids if len(set(ids.values())) == len(ids) else dict(names)


def _category_ids(model: ModelConfig, subject: Subject | None) -> dict[str, int]:
    declared = subject.category_ids if subject else split_ids(model.class_ids, model.classes)
    ids, found = list(declared.values()), positions(model.classes, list(declared)).tolist()
    return {name: ids[at] for name, at in zip(model.classes, found, strict=True) if at >= 0}
