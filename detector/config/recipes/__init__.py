"""Settings as TOML files. The built-in ones are in this folder."""

import tomllib
from pathlib import Path
from typing import Any

from detector.utils.errors import UserError
from detector.utils.files import parse_file


def read_recipe(name: str) -> tuple[dict[str, Any], Path]:
    """The values that a built-in recipe or a file sets, and its path."""
    built_in = {path.stem: path for path in sorted(Path(__file__).parent.glob("*.toml"))}
    path = built_in.get(name) or Path(name).expanduser()
    if not path.is_file():
        raise UserError(f"--recipe {name}: no such file, and not one of {', '.join(built_in)}.")
    return parse_file(path, tomllib.loads), path
