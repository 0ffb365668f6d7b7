"""From settings and annotations to a run with nothing left on `auto`. Light enough for a login node."""

import dataclasses
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np

from detector.config.code import is_code
from detector.config.settings import Settings, cache_folder, part
from detector.config.source import Source
from detector.config.values import check, with_absolute_paths
from detector.data.dataset import absolute
from detector.data.formats.packing import REPEAT_NOTE
from detector.data.images import PixelRange, measure_pixel_range
from detector.data.records import Records
from detector.data.training import training_data
from detector.model.weights import find_weights
from detector.runs.folder import model_file
from detector.runs.lifecycle import RunSpec
from detector.runs.model_config import ModelConfig
from detector.training.auto import as_begun, resolved, with_unfreeze
from detector.training.head_choice import with_pretrained_head
from detector.utils.errors import UserError

_DEBUG_IMAGES = 16
_UNFREEZE_REASONS = {
    "all": "--unfreeze auto: the run has GPUs, so the whole backbone is fine-tuned. `none` is quicker.",
    "none": "--unfreeze auto: the backbone stays frozen, which is quick on CPUs. `--recipe finetune` trains it.",
}


@dataclass(frozen=True)
class Plan:
    settings: Settings
    train: Records
    val: Records
    class_ids: dict[str, int]
    weights: Path | None  # the backbone's; None when --init or an own backbone brings them
    notes: list[str]
    pixel_range: PixelRange | None
    reasons: list[str]  # for what `auto` chose

    @cached_property
    def spec(self) -> RunSpec:
        has_repeats = any(note.endswith(REPEAT_NOTE) for note in self.notes)
        return RunSpec(self.settings, self.train.digest()[:16] + self.val.digest()[:16], has_repeats=has_repeats)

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
            *(f"  {reason}" for reason in self.reasons),
        ]
        return "\n".join(lines)


def make_plan(settings: Settings, check_images: bool = False, has_gpus: bool | None = None) -> Plan:
    """Read the data, make sure of the weights and resolve every setting. Raises UserError; writes nothing to the run.

    `check_images` decodes each image too, which is no work for a login node. A job does it as it starts.
    `has_gpus` is for a run on other machines than this.
    """
    check(settings)
    settings = located(as_begun(settings))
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
    was_auto, reasons = settings.unfreeze == "auto", []
    settings = resolved(with_unfreeze(settings, has_gpus), train, len(val))
    if was_auto:
        reasons.append(_UNFREEZE_REASONS[str(settings.unfreeze)])
    settings, reason = with_pretrained_head(settings, data.scored_paths)
    return Plan(settings, train, val, data.class_ids, weights, data.notes, pixel_range, reasons + reason)


def located(settings: Settings) -> Settings:
    """The same settings, however the working folder changes."""
    return dataclasses.replace(with_absolute_paths(settings), data=absolute(settings.data))


def _with_objects_first(records: Records) -> Records:
    return records[np.argsort(records.object_counts() == 0, kind="stable")]
