"""Which pictures a model learned from and was chosen on, known by their content."""

import os
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from detector.config.settings import part
from detector.config.source import Source
from detector.data.dataset import absolute
from detector.data.digests import image_digests
from detector.data.records import Records
from detector.data.training import training_data
from detector.runs.folder import RunFolder
from detector.runs.model_config import ModelConfig, fingerprint
from detector.utils.errors import UserError


@dataclass(frozen=True)
class Provenance:
    train: frozenset[str]  # fingerprints
    val: frozenset[str]
    notes: tuple[str, ...] = ()


class Fingerprints:
    """Reads each image at most once."""

    def __init__(self, cache: Path) -> None:
        self.cache, self._known = cache, dict[str, str]()

    def of(self, records: Records) -> list[str]:
        """Empty for an image that cannot be read, which is reported when it is used."""
        paths = records.paths.tolist()
        new = [path for path in dict.fromkeys(paths) if path not in self._known]
        digests = image_digests(new, self.cache, min(os.cpu_count() or 1, 8))[0]
        self._known.update(zip(new, map(fingerprint, digests), strict=True))
        return [self._known[path] for path in paths]

    def among(self, records: Records, wanted: Collection[str]) -> np.ndarray:
        """(N,) which images are one of these pictures."""
        return np.array([each in wanted for each in self.of(records)], bool) if wanted else np.zeros(len(records), bool)


def provenance_of(config: ModelConfig, run: RunFolder | None, source: Source, fingerprints: Fingerprints) -> Provenance:
    """As the model lists it. For one of format 1, from its run's data: where that lay, or else in `source`."""
    if config.train_images:
        return Provenance(frozenset(config.train_images), frozenset(config.val_images))
    return (run and _from_data(run, source, fingerprints)) or Provenance(
        frozenset(),
        frozenset(),
        (
            (
                "This model does not list its training images, and its run's data was not found unchanged. "
                "Images that it trained on may be among those scored. Train it again to be sure."
            ),
        ),
    )


def _from_data(run: RunFolder, source: Source, fingerprints: Fingerprints) -> Provenance | None:
    settings, digest = run.settings(), run.annotations_digest() or ""
    notes = ["The images that its --init model trained on are not known."] if settings.init else []

    def listed(splits: Iterable[Records], *more_notes: str) -> Provenance:
        train, val = (frozenset(fingerprints.of(records)) - {""} for records in splits)
        return Provenance(train, val, (*more_notes, *notes))

    changed, own = None, part(Source, settings)
    for place in [own] if own == source else [own, source]:
        try:
            data = training_data(
                place, fingerprints.cache, settings.train_split, settings.val_split, settings.classes, False
            )
        except UserError:
            continue
        matches = (digest.startswith(data.train.digest()[:16]), digest.endswith(data.val.digest()[:16]))
        if all(matches):
            return listed((data.train, data.val))
        if any(matches) or absolute(place.data) == settings.data:  # the run's data, edited or read with new repairs
            changed = (data.train, data.val)
    return changed and listed(
        changed,
        "This model does not list its training images, and its run's data no longer reads as it did. "
        "They are taken to be those that it would train on today. Train it again to be sure.",
    )
