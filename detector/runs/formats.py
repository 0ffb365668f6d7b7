"""The version of stored runs, models, checkpoints and sweeps, and reading those of earlier releases."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from detector.utils.errors import UserError

FORMAT_VERSION = 2
# Keys of config.toml that describe the run instead of setting anything.
_RECORD_KEYS = ("format_version", "annotations_digest", "code")
# What a run of format 1 did, where that is now a setting with another default.
_AS_IN_FORMAT_1 = {
    "pixel_range": "each",
    "head": "classic",
    "pretrained_head": False,
    "layer_decay": 1.0,
    "ema_decay": 0.0,
    "select_margin": 0.0,
}


def check_format(version: object, path: Path) -> None:
    if version not in range(1, FORMAT_VERSION + 1):
        raise UserError(
            f"{path} has format version {version}, and this release reads 1 to {FORMAT_VERSION}. Upgrade detector."
        )


def migrated(stored: Mapping[str, Any], path: Path) -> dict[str, Any]:
    """Stored settings, which include their `format_version`, in the terms of this release."""
    check_format(stored.get("format_version"), path)
    values = {name: value for name, value in stored.items() if name not in _RECORD_KEYS}
    if stored["format_version"] > 1:
        return values
    is_detector = values.get("task", "region") in ("region", "grid")
    return _AS_IN_FORMAT_1 | {"select_by": "voc07_map" if is_detector else "auto"} | values
