"""What an Ultralytics YAML file or a darknet `.data` file says: the classes, and where each split's images are."""

import os
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml

from detector.data.formats.layout import Layout, folder_of, plain_split, shared_start, words
from detector.utils.errors import UserError
from detector.utils.files import beginning, parse_file

_MOST_CLASSES = 100_000


@dataclass(frozen=True)
class Description:
    file: str = ""
    names: dict[int, str] = field(default_factory=dict)
    content: dict[str, Any] = field(default_factory=dict)

    @property
    def is_darknet(self) -> bool:
        return self.file.lower().endswith(".data")

    def entries(self, key: str) -> list[str]:
        value = self.content.get(key)
        values = value if isinstance(value, list) else [value]
        return [each.replace("\\", "/") for each in values if isinstance(each, str) and each not in ("", "null", "~")]

    def places(self, keys: list[str]) -> dict[str, Path | None]:
        """Where each entry under these keys is, if anywhere.

        As in Ultralytics, entries start at `path`. That is mostly relative to a folder of data sets on another
        computer, so the file's own folder stands in for one that is not here.
        """
        folder, entries = Path(self.file).parent, [entry for key in keys for entry in self.entries(key)]
        bases = []
        for path in self.entries("path")[:1]:
            bases += [each / path for each in (folder, folder.parent, folder / "datasets", folder.parent / "datasets")]
            bases += [folder.joinpath(*_parts(path)[start:]) for start in range(len(_parts(path)))]
        for base in bases:
            places = {entry: _first([base / entry, base / entry.removeprefix("../")]) for entry in entries}
            if any(place for entry, place in places.items() if not os.path.isabs(entry)):
                return places
        shared = shared_start(*map(_parts, entries))
        return {entry: _moved(entry, folder, shared) for entry in entries}


def _first(places: list[Path]) -> Path | None:
    return next((Path(os.path.normpath(place)) for place in places if os.path.exists(place)), None)


def _parts(entry: str) -> list[str]:
    return [part for part in Path(entry).parts if part not in ("/", "..")]


def _moved(entry: str, folder: Path, shared: int) -> Path | None:
    """Such files travel, and their paths stay behind. An end of the path will do if it still tells the split apart."""
    parts = _parts(entry)
    ends = [
        folder.joinpath(*parts[start:])
        for start in range(len(parts))
        if (start <= shared or any(map(words, parts[start:])))
        and (any(map(plain_split, parts[start:])) or not any(map(plain_split, parts[:start])))
    ]
    # Roboflow writes ../train/images for a folder beside the file, so what lies inside the data set comes first.
    return _first([*([] if os.path.isabs(entry) else ends[:1]), folder / entry, *ends])


def description_files(layout: Layout) -> list[str]:
    """Those nearest to the root."""
    found = [
        path
        for path in layout.ending(".yaml", ".yml")
        if re.search(rb"(?i)\bnames\W? *:", start := beginning(path))
        or all(re.search(rb"(?i)\b%s\W? *:" % key, start) for key in (b"nc", b"train"))
    ]
    if not found or (layout.only or "").lower().endswith(".data"):
        found = [path for path in layout.ending(".data") if re.search(rb"(?m)^\s*train\s*=", beginning(path))]
    depths = {path: len(layout.parts(folder_of(path))) for path in found}
    return [path for path in found if depths[path] == min(depths.values())]


def read_description(layout: Layout) -> Description:
    files = description_files(layout)
    if not files:
        return Description()
    if files[0].lower().endswith(".data"):
        # A project often has one for each network. Their lists are then found by name.
        return Description(files[0], {}, parse_file(files[0], _parse_darknet)) if len(files) == 1 else Description()
    if len(files) > 1:
        raise UserError(f"--data: {' and '.join(files)} each describe a data set. Name the one that you mean.")
    return Description(files[0], *parse_file(files[0], _parse_yaml))


def _parse_darknet(text: str) -> dict[str, Any]:
    content = dict(re.findall(r"(?m)^\s*(\w+)\s*=[ \t]*(\S.*?)\s*$", text))
    return {key: value for key, value in content.items() if key != "eval"}  # that one names a metric


def _parse_yaml(text: str) -> tuple[dict[int, str], dict[str, Any]]:
    try:
        # Everything as text: a class called `no` or `01` stays what it is.
        content = yaml.load(text, yaml.BaseLoader)
    except yaml.YAMLError as error:
        raise ValueError(f"it is not valid YAML: {' '.join(str(error).split())}") from None
    content = {str(key).lower(): value for key, value in content.items()} if isinstance(content, dict) else {}
    names, count = content.get("names"), content.get("nc")
    if names is None and isinstance(count, str) and count.isdecimal() and int(count) <= _MOST_CLASSES:
        return {}, content
    names = dict(enumerate(names)) if isinstance(names, list) else names
    if not (
        isinstance(names, dict)
        and all(str(key).isdecimal() and isinstance(name, str) and name.strip() for key, name in names.items())
    ):
        raise ValueError("`names` must be a list of class names, or a map from numbers to names")
    return dict(sorted((int(key), name) for key, name in names.items())), content
