"""From settings and annotations to a run with nothing left on `auto`. Light enough for a login node."""

import dataclasses
import math
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from detector.config.code import is_code
from detector.config.settings import Settings, cache_folder, part
from detector.config.source import Source
from detector.config.values import all_values, check, for_its_task, with_absolute_paths, with_values
from detector.data.dataset import absolute
from detector.data.images import PixelRange, measure_pixel_range
from detector.data.records import Records, areas
from detector.data.training import training_data
from detector.model.weights import find_weights
from detector.runs.folder import model_file
from detector.runs.lifecycle import RunSpec
from detector.runs.model_config import ModelConfig
from detector.utils.errors import UserError

_SMALL_BOX_PIXELS = 32  # what the smallest tenth of the boxes should measure after resizing: two cells
_SIZE_RANGE = (224, 640)
_DEBUG_IMAGES, _DEBUG_SIZE = 16, 128


@dataclass(frozen=True)
class Plan:
    settings: Settings
    train: Records
    val: Records
    class_ids: dict[str, int]
    weights: Path | None  # the backbone's; None when --init or an own backbone brings them
    notes: list[str]
    pixel_range: PixelRange | None

    @cached_property
    def spec(self) -> RunSpec:
        return RunSpec(self.settings, self.train.digest()[:16] + self.val.digest()[:16])

    def description(self, most_notes: int | None = 6) -> str:
        settings, notes = self.settings, self.notes[:most_notes]
        if rest := len(self.notes) - len(notes):
            notes.append(f"and {rest} more, which log.txt and the report will list")
        lines = [
            f"Data: {len(self.train)} training and {len(self.val)} validation images, "
            f"{len(self.train.classes)} classes",
            *(f"  Note: {note}" for note in notes),
            f"Model: {settings.task} on {settings.backbone}, unfreeze {settings.unfreeze}, {settings.image_size} px, "
            f"{settings.epochs} epochs in batches of {settings.batch_size}",
        ]
        return "\n".join(lines)


def make_plan(settings: Settings, check_images: bool = False) -> Plan:
    """Read the data, make sure of the weights and resolve every setting. Raises UserError; writes nothing to the run.

    `check_images` decodes each image too, which is no work for a login node. A job does it as it starts.
    """
    check(settings)
    settings = located(settings)
    if settings.augment and not is_code(settings.augment):
        raise UserError(f"--augment is {settings.augment!r}; name a function as FILE.py:name.")
    settings.require_trust()
    for code in settings.code.values():  # what does not import is refused before anything begins
        code.load()
    data = training_data(
        part(Source, settings),
        cache_folder(settings.cache),
        settings.train_split,
        settings.val_split,
        settings.classes,
        check_images and not settings.debug,
    )
    train, val, classes = data.train, data.val, data.train.classes
    if settings.debug:
        train, val = (_with_objects_first(each)[:_DEBUG_IMAGES] for each in (train, val))
    for name, records in ((settings.train_split, train), ("validation", val)):
        if not records.object_counts().any():
            raise UserError(f"--data: the {name} images hold no object of {', '.join(classes) or 'any class'}.")
    earlier = ModelConfig.read(model_file(settings.init)) if settings.init else None
    pixel_range = measure_pixel_range(train.paths.tolist()) or (earlier.pixel_range if earlier else None)
    if settings.pixel_range == "each":
        pixel_range = None
    weights = None if settings.init else find_weights(settings.backbone, settings.weights)
    return Plan(resolved(settings, train), train, val, data.class_ids, weights, data.notes, pixel_range)


def located(settings: Settings) -> Settings:
    """The same settings, however the working folder changes."""
    return dataclasses.replace(with_absolute_paths(settings), data=absolute(settings.data))


def _with_objects_first(records: Records) -> Records:
    return records[np.argsort(records.object_counts() == 0, kind="stable")]


def resolved(settings: Settings, train: Records) -> Settings:
    objects = train.objects[~train.objects.ignored]
    image_sides = np.sqrt(train.sizes.prod(axis=1))
    shares = np.sqrt(areas(objects.xyxy)) / image_sides[objects.image]
    # A class of small objects counts as much as any other in mAP, however few boxes it has.
    class_shares = [
        np.median(shares[objects.label == label]) for label in np.flatnonzero(np.bincount(objects.label) >= 10)
    ]
    small_share = float(min([np.quantile(shares, 0.1), *(1.25 * share for share in class_shares)]))
    # Enlarging far past an image's own size adds cost and no detail.
    size = max(_SIZE_RANGE[0], min(_SMALL_BOX_PIXELS / small_share, 1.25 * np.median(image_sides), _SIZE_RANGE[1]))
    size = settings.image_size if isinstance(settings.image_size, int) else 32 * math.ceil(size / 32)
    automatic = {
        "image_size": _DEBUG_SIZE if settings.debug else size,
        "epochs": 2 if settings.debug else max(8, min(round(12 * (800 / len(train)) ** 0.4), 60)),
        "batch_size": 8 if len(train) < 2000 else 16,
        "grid_stride": 8 if small_share * size < _SMALL_BOX_PIXELS * 0.6 else 16,
        "max_detections": max(100, min(2 * int(np.quantile(train.object_counts(), 0.99)), 1000)),
    }
    changes: dict[str, Any] = {
        name: value for name, value in automatic.items() if all_values(settings).get(name) == "auto"
    }
    changes |= {"procs": 1, "workers": 0} if settings.debug else {}
    changes |= {"unfreeze": "none"} if settings.unfreeze == 0 else {}
    return for_its_task(with_values(settings, changes))
