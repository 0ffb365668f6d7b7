"""What a model file says about itself. Reading it needs no torch."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import msgspec
from safetensors import SafetensorError, safe_open

from detector.config.settings import TrainConfig, check
from detector.runs.folder import FORMAT_VERSION, check_format
from detector.utils.errors import UserError

# The settings that decide which layers a model has.
_ARCHITECTURE = (
    *("task", "backbone", "feature_maps", "pooling", "hidden_layers", "box_hidden_layers"),
    *("features", "proposals", "center_crop", "loss"),
)


@dataclass(frozen=True)
class ModelConfig:
    """All that it takes to build a model again, but for its weights."""

    settings: TrainConfig
    classes: tuple[str, ...]
    class_ids: dict[str, int] = field(default_factory=dict)
    min_score: float = 0.5  # the threshold that was best on validation data
    pixel_range: tuple[float, float] | None = None  # what becomes black and white in images of more than 8 bits
    # The `fingerprint` of each image that it learned from, by way of --init too, and of each that chose it.
    # Models of format 1 list none.
    train_images: tuple[str, ...] = ()
    val_images: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()  # what was repaired in or left out of its training data
    format_version: int = FORMAT_VERSION

    def architecture(self) -> dict[str, Any]:
        return {name: getattr(self.settings, name) for name in _ARCHITECTURE}

    def metadata(self) -> dict[str, str]:
        # One key: safetensors writes several in no fixed order, and equal models should be equal files.
        return {"detector": msgspec.json.encode(self).decode()}

    @classmethod
    def read(cls, path: Path) -> "ModelConfig":
        try:
            with safe_open(path, "np") as file:
                description = msgspec.json.decode((file.metadata() or {})["detector"], type=dict)
            check_format(description.get("format_version"), path)
            config = msgspec.convert(description, cls)
        except (SafetensorError, KeyError, msgspec.MsgspecError) as error:
            raise not_a_model(path, error) from None
        check(config.settings)
        return config


def fingerprint(image_digest: str) -> str:
    return image_digest[:12]


def not_a_model(path: Path, error: Exception) -> UserError:
    return UserError(f"{path} is damaged or not a model that `detector train` wrote ({str(error)[:200]}).")
