"""Settings as TOML files."""

import tomllib
from pathlib import Path
from typing import Any, TypeVar

from detector.config.settings import TrainConfig, updated
from detector.runs.folder import RECORD_KEYS, model_file
from detector.runs.model_config import ModelConfig
from detector.utils.errors import UserError
from detector.utils.files import parse_file

L = TypeVar("L", bound=TrainConfig)

_BUILT_IN = Path(__file__).parent.parent / "config" / "recipes"


def read_recipe(name: str) -> tuple[dict[str, Any], str]:
    """The values that a built-in recipe or a file sets, and its path. A run's config.toml is a recipe too."""
    built_in = {path.stem: path for path in sorted(_BUILT_IN.glob("*.toml"))}
    path = built_in.get(name) or Path(name).expanduser()
    if not path.is_file():
        raise UserError(f"--recipe {name}: no such file, and not one of {', '.join(built_in)}.")
    return {key: value for key, value in parse_file(path, tomllib.loads).items() if key not in RECORD_KEYS}, str(path)


def laid_over_defaults(defaults: L, values: dict[str, Any], origin: str, init: str | Path | None) -> L:
    """A recipe's values over the defaults. A run that starts from a model has that model's layers by default."""
    if init := init or updated(defaults, values, origin).init:
        defaults = updated(defaults, ModelConfig.read(model_file(init)).architecture(), str(init))
    return updated(defaults, values, origin)
