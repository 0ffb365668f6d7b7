"""What an Ultralytics YAML file or a darknet `.data` file says: the classes, and where each split's images are."""

import os
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml

from detector.data.formats.classes import name_lists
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

    def places(self, keys: list[str]) -> tuple[Path, dict[str, Path | None]]:
        """The folder that the entries under these keys start at, and where each is, if anywhere.

        As in Ultralytics, entries start at `path`, which is relative to the project or to its folder of data sets.
        That is mostly on another computer, so the file's own folder stands in for one that is not here.
        """
        folder, entries = Path(self.file).parent, [entry for key in keys for entry in self.entries(key)]
        above, bases = list(folder.parents[:2]), []
        for path in self.entries("path")[:1]:
            projects = [folder, *above, *([Path.cwd()] if _parts(path) else [])]
            bases += [each / inner / os.path.expanduser(path) for inner in ("", "datasets") for each in projects]
            if (named := _first(bases[:1])) and not folder.is_relative_to(named):
                folder, above = named, []  # it is here, so nothing stands in for it
            else:
                bases += [folder.joinpath(*_parts(path)[start:]) for start in range(len(_parts(path)))]
        if found := _from_base(bases, entries):
            return found
        shared = shared_start(*map(_parts, entries))
        places = {entry: _moved(entry, folder, shared) for entry in entries}
        if not any(places.values()) and (found := _from_base(above, entries)):  # as from cfg/ in a project
            return found
        return folder, _apart(folder, places)


def _from_base(bases: list[Path], entries: list[str]) -> tuple[Path, dict[str, Path | None]] | None:
    for base in bases:
        places = {entry: _first([base / entry, base / entry.removeprefix("../")]) for entry in entries}
        if any(place for entry, place in places.items() if not os.path.isabs(entry)):
            return Path(os.path.normpath(base)), _apart(base, places)
    return None


def _apart(base: Path, places: dict[str, Path | None]) -> dict[str, Path | None]:
    """An entry that is not where it says is never taken for a folder around the others."""
    around = {parent for place in places.values() if place for parent in place.parents}
    return {
        entry: None if place in around and place != _first([base / entry]) else place for entry, place in places.items()
    }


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


def _is_yaml_description(path: str) -> bool:
    start = beginning(path) if path.lower().endswith((".yaml", ".yml")) else b""
    keys = set(re.findall(rb"\b(names|nc|train)\W? *:", start.lower()))
    return b"names" in keys or keys == {b"nc", b"train"}


def description_files(layout: Layout) -> list[str]:
    """Those nearest to the root."""
    found = list(filter(_is_yaml_description, layout.ending(".yaml", ".yml")))
    if not found or (layout.only or "").lower().endswith(".data"):
        found = [path for path in layout.ending(".data") if re.search(rb"(?m)(^|\r)\W*train\s*=", beginning(path))]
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


def names_above(layout: Layout) -> tuple[str, dict[int, str]]:
    """The classes of a set of which one split was named, as in `--data set/train/images`, and the file with them."""
    folder = Path(layout.root)
    while folder != folder.parent and (plain_split(folder.name) or folder.name == "images"):
        folder = folder.parent
        files = sorted(str(path) for path in folder.iterdir() if path.is_file())
        found = {path: parse_file(path, _parse_yaml)[0] for path in files if _is_yaml_description(path)}
        found = found or {path: dict(enumerate(names)) for path, names in name_lists(files).items()}
        if found and all(names == next(iter(found.values())) for names in found.values()):
            return next(iter(found.items()))
    return "", {}


def _parse_darknet(text: str) -> dict[str, Any]:
    content = dict(re.findall(r"(?m)^\s*(\w+)\s*=[ \t]*(\S.*?)\s*$", text.replace("\r", "\n")))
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
