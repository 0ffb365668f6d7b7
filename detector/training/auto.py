"""What `auto` comes to."""

import math
from typing import Any

import numpy as np

from detector.config.settings import Settings
from detector.config.tasks import RegionSettings, task_settings
from detector.config.values import all_values, for_its_task, stored_values, with_values
from detector.data.records import Records, areas
from detector.runs.folder import RunFolder

_SMALL_BOX_PIXELS = 32  # what the smallest tenth of the boxes should measure after resizing: two cells
_SIZE_RANGE = (224, 640)
_DEBUG_SIZE = 128
_FINE_TUNING_EPOCHS = 3  # times a frozen run's: augmentation pays only on a long schedule
_AVERAGED_SHARE = 0.1  # of all steps
_SCORE_NOISE = 0.2  # about how far one image's score moves by chance between two good epochs


def chosen(settings: Settings, **choices: Any) -> Settings:
    """With each of these values whose setting is on `auto`."""
    values = all_values(settings)
    return with_values(settings, {name: value for name, value in choices.items() if values.get(name) == "auto"})


def begun_settings(settings: Settings) -> Settings | None:
    """Those of the run in `out`, if it is one to go on with."""
    if not settings.out or not (run := RunFolder(settings.out)).config.is_file() or run.came_to_nothing():
        return None
    return run.settings()


def as_begun(settings: Settings) -> Settings:
    """A run that goes on keeps what `auto` came to when it began, on any machine and in any release."""
    before = begun_settings(settings)
    return chosen(settings, **stored_values(before)) if before else settings


def with_unfreeze(settings: Settings, has_gpus: bool | None) -> Settings:
    """`has_gpus` is None for a run on this machine."""
    if settings.unfreeze != "auto":
        return settings
    if settings.device in ("cpu", "mps") or task_settings(settings, RegionSettings).features == "crop":
        has_gpus = False
    if has_gpus is None:
        from detector.runtime.hardware import usable_gpus

        has_gpus = usable_gpus() > 0
    return chosen(settings, unfreeze="all" if has_gpus else "none")


def resolved(settings: Settings, train: Records, val_images: int = 1) -> Settings:
    """With what follows from the data and the other settings. What depends on the backbone stays on `auto`."""
    size, small_share = _image_size(train)
    is_fine_tuning = settings.unfreeze == "all"
    epochs = max(8, min(round(12 * (800 / len(train)) ** 0.4), 60)) * (_FINE_TUNING_EPOCHS if is_fine_tuning else 1)
    settings = chosen(
        settings,
        unfreeze="none",
        image_size=_DEBUG_SIZE if settings.debug else size,
        epochs=2 if settings.debug else epochs,
        batch_size=8 if len(train) < 2000 else 16,
        max_detections=max(100, min(2 * int(np.quantile(train.object_counts(), 0.99)), 1000)),
        head="refined" if task_settings(settings, RegionSettings).proposals == "learned" else "classic",
        layer_decay=0.8,
        select_margin=round(_SCORE_NOISE / math.sqrt(val_images), 4),
    )
    typed = task_settings(settings, RegionSettings)
    steps = typed.epochs * math.ceil(len(train) / typed.batch_size)
    # --conflict and --grid-box-loss are about the fixed assignments.
    is_aligned = (typed.head, typed.conflict, typed.grid_box_loss) == ("refined", "smallest", "giou")
    settings = chosen(
        settings,
        grid_stride=8 if small_share * typed.image_size < _SMALL_BOX_PIXELS * 0.6 else 16,
        cells="aligned" if is_aligned else "nearby",
        ema_decay=round(max(0, min(1 - 1 / (_AVERAGED_SHARE * steps), 0.9999)), 6) if is_fine_tuning else 0.0,
    )
    changes: dict[str, Any] = {"procs": 1, "workers": 0} if settings.debug else {}
    changes |= {"unfreeze": "none"} if settings.unfreeze == 0 else {}
    return for_its_task(with_values(settings, changes))


def _image_size(train: Records) -> tuple[int, float]:
    """The size that suits the boxes, and a small box's side as a share of its image's."""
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
    return 32 * math.ceil(size / 32), small_share
