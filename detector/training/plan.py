"""From settings and annotations to a run with nothing left on `auto`. Light enough for a login node."""

import dataclasses
import math
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from detector.config.settings import Settings, cache_folder, check, part
from detector.config.source import Source
from detector.data.dataset import absolute
from detector.data.images import PixelRange, measure_pixel_range
from detector.data.records import Records, areas
from detector.data.training import training_data
from detector.model.weights import find_weights
from detector.runs.folder import model_file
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
    weights: Path | None  # the backbone's; None when --init brings them
    notes: list[str]
    pixel_range: PixelRange | None

    @property
    def annotations_digest(self) -> str:
        return self.train.digest()[:16] + self.val.digest()[:16]

    def description(self) -> str:
        settings = self.settings
        return "\n".join(
            [
                (
                    f"Data: {len(self.train)} training and {len(self.val)} validation images, "
                    f"{len(self.train.classes)} classes"
                ),
                *(f"  Note: {note}" for note in self.notes),
                f"Model: {settings.task} on {settings.backbone}, unfreeze {settings.unfreeze}, "
                f"{settings.image_size} px, "
                f"{settings.epochs} epochs in batches of {settings.batch_size}",
            ]
        )


def make_plan(settings: Settings, check_images: bool = False) -> Plan:
    """Read the data, make sure of the weights and resolve every setting. Raises UserError; writes nothing to the run.

    `check_images` decodes each image too, which is no work for a login node. A job does it as it starts.
    """
    check(settings)
    settings = with_absolute_paths(settings)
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
    if settings.init:
        ModelConfig.read(model_file(settings.init))
    pixel_range = measure_pixel_range(train.paths.tolist())
    weights = None if settings.init else find_weights(settings.backbone, settings.weights)
    return Plan(resolved(settings, train), train, val, data.class_ids, weights, data.notes, pixel_range)


def with_absolute_paths(settings: Settings) -> Settings:
    files = {name: getattr(settings, name) for name in ("weights", "init")}
    files["cache"] = settings.cache if settings.cache != "none" else None
    if settings.proposals not in ("learned", "given", "selective-search"):
        files["proposals"] = settings.proposals
    paths = {name: str(Path(path).expanduser().absolute()) for name, path in files.items() if path}
    return dataclasses.replace(settings, data=absolute(settings.data), **paths)  # type: ignore[arg-type]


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
    changes = {name: value for name, value in automatic.items() if getattr(settings, name) == "auto"}
    changes |= {"procs": 1, "workers": 0} if settings.debug else {}
    changes |= {"unfreeze": "none"} if settings.unfreeze == 0 else {}
    return dataclasses.replace(settings, **changes)  # type: ignore[arg-type]
