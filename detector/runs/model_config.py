"""What a model file says about itself. Reading it needs no torch, and runs none of its code."""

import dataclasses
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import msgspec
from safetensors import SafetensorError, safe_open

from detector.config.code import Code
from detector.config.fields import fields_of, traits
from detector.config.settings import TrainConfig
from detector.config.tasks import task_settings
from detector.config.values import restored, stored_values
from detector.runs.folder import RunFolder
from detector.runs.formats import FORMAT_VERSION, migrated
from detector.utils.errors import UserError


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
        """The settings that decide which layers it has."""
        typed = task_settings(self.settings)
        return {name: getattr(typed, name) for name, each in fields_of(typed).items() if traits(each).architecture}

    def metadata(self) -> dict[str, str]:
        settings = self.settings
        code = [each for spec, each in sorted(settings.code.items()) if spec in (settings.task, settings.backbone)]
        description = vars(self) | {
            "settings": stored_values(settings),
            "code": [dataclasses.replace(each, is_trusted=False) for each in code],
            "format_version": FORMAT_VERSION,
        }
        # One key: safetensors writes several in no fixed order, and equal models should be equal files.
        return {"detector": msgspec.json.encode(description).decode()}

    @classmethod
    def read(cls, path: Path, trust_code: bool = False) -> "ModelConfig":
        try:
            with safe_open(path, "np") as file:
                description = msgspec.json.decode((file.metadata() or {})["detector"], type=dict)
            values = migrated({**description["settings"], "format_version": description.get("format_version")}, path)
            copies = msgspec.convert(description.get("code", []), list[Code])
            config = msgspec.convert(description | {"settings": {}}, cls)
        except (SafetensorError, KeyError, TypeError, msgspec.MsgspecError) as error:
            raise not_a_model(path, error) from None
        code = {each.spec: dataclasses.replace(each, is_trusted=trust_code) for each in copies}
        if trust_code and code:
            _refuse_unseen_code(path, code)
        return dataclasses.replace(config, settings=restored(TrainConfig, values, code, path))


def _refuse_unseen_code(model: Path, code: dict[str, Code]) -> None:
    """What the user has read and trusts is the code/ folder of the run around the model."""
    run = RunFolder(model.parent)
    if run.code.is_dir() and run.config.is_file():
        shown = run.settings().code
        if any(spec not in shown or shown[spec].files != each.files for spec, each in code.items()):
            raise UserError(f"{model} holds other code than {run.code} shows. It is not that run's model.")


def fingerprint(image_digest: str) -> str:
    return image_digest[:12]


def not_a_model(path: Path, error: Exception) -> UserError:
    return UserError(f"{path} is damaged or not a model that `detector train` wrote ({str(error)[:200]}).")
