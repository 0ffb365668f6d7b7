"""What a data folder's file names say: which image an annotation means, and which split it is in."""

import os
import re
import unicodedata
from collections import defaultdict
from functools import cached_property
from pathlib import Path

from detector.data.images import is_image
from detector.data.walk import walk_files

_SPLITS = {
    "train": "train",
    "training": "train",
    "val": "val",
    "valid": "val",
    "validation": "val",
    "test": "test",
    "testing": "test",
    "trainval": "trainval",
}


def split_name(name: str) -> str:
    return _SPLITS.get(name.lower(), name)


def split_in(text: str) -> str | None:
    """The split that a file or folder name mentions, as `instances_val2017.json` does."""
    return next((_SPLITS[word] for word in re.findall("[a-z]+", text.lower()) if word in _SPLITS), None)


def stem(path: str) -> str:
    """As `Path.stem`, which is ten times too slow for a data set's file names."""
    name = path.rpartition(os.sep)[2]
    return name.rpartition(".")[0] or name


def image_stem(name: str) -> str:
    """An image's name without folders or extension, however a list or an annotation spells it."""
    name = name.replace("\\", "/").rsplit("/", 1)[-1]
    return stem(name) if is_image(name) else name


def loose(name: str) -> str:
    """A file name as a case-blind file system compares it."""
    return unicodedata.normalize("NFC", name).casefold()


class Layout:
    """The files under one folder, listed once."""

    def __init__(self, path: Path) -> None:
        """Of a folder; or of the folder around one annotation file, which is then the only one of its kind."""
        self.only = None if path.is_dir() else str(path)
        self.root = path.parent if self.only else path
        if self.only and self.root.name.lower() == "annotations":
            self.root = self.root.parent
        self.files = list(walk_files(self.root))

    def ending(self, *suffixes: str) -> list[str]:
        if self.only and self.only.lower().endswith(suffixes):
            return [self.only]
        return [path for path in self.files if path.lower().endswith(suffixes)]

    @cached_property
    def images(self) -> list[str]:
        return [path for path in self.files if is_image(path)]

    @cached_property
    def _images_by_stem(self) -> dict[str, list[str]]:
        found = defaultdict(list)
        for path in self.images:
            found[loose(stem(path))].append(path)
        return found

    def folders(self, path: str) -> list[str]:
        """The folders between the root and a file."""
        return path[len(str(self.root)) :].strip(os.sep).split(os.sep)[:-1]

    def split_of(self, path: str) -> str | None:
        return next(filter(None, map(split_in, self.folders(path))), None)

    def find_image(self, name: str, annotation_file: str, split: str | None = None) -> str:
        """The image called `name`, or "" if there is none. Of namesakes, the one that best fits the annotation."""
        candidates = self._images_by_stem.get(loose(image_stem(name)), [])
        if len(candidates) < 2:
            return "".join(candidates)
        name, beside = name.replace("\\", "/").removeprefix("./"), set(self.folders(annotation_file))

        def fit(path: str) -> tuple[bool | int, ...]:
            folders = self.folders(path)
            return (
                "/" in name and path.endswith("/" + name),
                split is not None and self.split_of(path) == split,
                len(beside.intersection(folders)),
                os.path.dirname(path) == os.path.dirname(annotation_file),
                # The devkit keeps masks under the photographs' names.
                not any(re.search("segmentation|mask", folder.lower()) for folder in folders),
                os.path.basename(path) == os.path.basename(name),
                stem(path) == image_stem(name),
            )

        best, second, *_ = sorted(candidates, key=fit, reverse=True)
        if fit(best) == fit(second) and not os.path.samefile(best, second):
            raise ValueError(f"its image could be {best} or {second}; remove or rename one")
        return best
