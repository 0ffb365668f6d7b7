"""The user's own code in a run folder: a subfolder for each class or function, named by its digest."""

import json
from functools import partial
from pathlib import Path

import msgspec

from detector.config.code import Code
from detector.utils.errors import UserError
from detector.utils.files import describe, parse_file, read_limited, write_file

_INDEX = "index.json"


class _Index(msgspec.Struct):
    module: str
    files: list[str]
    origins: dict[str, str]


def write_copy(folder: Path, code: Code) -> None:
    index = _Index(code.module, list(code.files), code.origins)
    for name, content in code.files.items():
        if not (path := folder / code.digest / name).exists():
            write_file(path, content)
    write_file(folder / code.digest / _INDEX, json.dumps(msgspec.to_builtins(index)))


def read_copy(folder: Path, spec: str, digest: str, trust_code: bool) -> Code:
    copy = folder / digest
    index = parse_file(copy / _INDEX, partial(msgspec.json.decode, type=_Index))
    try:
        code = Code(
            spec, index.module, {name: read_limited(copy / name) for name in index.files}, index.origins, trust_code
        )
    except (OSError, ValueError) as error:
        raise UserError(f"{copy}: the run's copy of {spec} cannot be read: {describe(error)}.") from None
    if code.digest != digest:
        raise UserError(f"{copy} was edited since the run copied {spec} there. Restore it, or start a new run.")
    return code
