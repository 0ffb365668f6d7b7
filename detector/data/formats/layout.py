"""The files of a data folder, and what their names say."""

import functools
import os
import re
import unicodedata
from collections.abc import Sequence
from itertools import takewhile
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
    "训练集": "train",
    "验证集": "val",
    "测试集": "test",
}
LABEL_WORDS = "annotations?|annots?|annos?|anns?|labels?"
# Words that say what kind of file a folder holds, and nothing about which pictures.
_GENERIC = (
    f"{LABEL_WORDS}|images?|imgs?|jpe?gs?|pngs?|photos?|pictures?|pics?|xmls?|jsons?|txts?|csvs?|files?|lists?"
    "|data|sets?|splits?|main|instances|coco|voc|yolo"
)
_ALL_GENERIC = re.compile(f"(?:{_GENERIC})+")
_GLUED_SPLIT = re.compile(f"(?:{_GENERIC})*({'|'.join(sorted(_SPLITS, key=len, reverse=True))})(?:{_GENERIC})*")


def split_name(name: str) -> str:
    return _SPLITS.get(name.lower(), name)


@functools.lru_cache(1 << 16)
def words(name: str) -> tuple[str, ...]:
    """The words and numbers that set a name apart: `ValidImages2` and `instances_val2` both give (val, 2)."""
    found = re.findall(r"\d+|[^\W\d_]+", loose(re.sub("(?<=[a-z])(?=[A-Z])", " ", name)))
    return tuple(
        _SPLITS[glued[1]] if (glued := _GLUED_SPLIT.fullmatch(word)) else word
        for word in found
        if not _ALL_GENERIC.fullmatch(word)
    )


def split_in(name: str) -> str | None:
    """The one split that a file or folder name mentions. `train_test_split` mentions none."""
    found = {word for word in words(name) if word in _SPLITS}
    return "trainval" if found == {"train", "val"} else found.pop() if len(found) == 1 else None


def glued_split(name: str) -> tuple[str, str] | None:
    """The split that a name starts or ends with, and the rest. Only a neighbour tells `testcats` from `testament`."""
    said = "".join(words(name))
    for word in sorted(_SPLITS, key=len, reverse=True):
        if said.startswith(word) or said.endswith(word):
            return _SPLITS[word], said.replace(word, "", 1)
    return None


def other_words(name: str) -> tuple[str, ...]:
    """What a name says besides a split and a number."""
    return tuple(word for word in words(name) if word not in _SPLITS and not word.isdecimal())


def plain_split(name: str) -> str | None:
    """The split of a name that says nothing else, as `test_images` does and `test_tube` does not."""
    return None if other_words(name) else split_in(name)


def shared_start(*paths: Sequence[str]) -> int:
    """How many of their first parts some paths have in common."""
    return len(list(takewhile(lambda parts: len(set(parts)) == 1, zip(*paths, strict=False))))


def folder_of(path: str) -> str:
    return path.rpartition(os.sep)[0]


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
        root = path.parent if self.only else path
        self.root = str(root.parent if self.only and root.name.lower() == "annotations" else root)
        self.unlisted: dict[str, str] = {}  # what the walk left out, and why
        self.files = list(walk_files(Path(self.root), self.unlisted.__setitem__))
        self._by_suffix: dict[tuple[str, ...], list[str]] = {}

    def ending(self, *suffixes: str) -> list[str]:
        if self.only and self.only.lower().endswith(suffixes):
            return [self.only]
        if suffixes not in self._by_suffix:
            self._by_suffix[suffixes] = [path for path in self.files if path.lower().endswith(suffixes)]
        return self._by_suffix[suffixes]

    @functools.cached_property
    def images(self) -> list[str]:
        return [path for path in self.files if is_image(path)]

    def holds(self, path: str) -> bool:
        return (path + os.sep).startswith(self.root.rstrip(os.sep) + os.sep)

    def parts(self, folder: str) -> tuple[str, ...]:
        """The names that lead from the root to a folder."""
        relative = folder[len(self.root) :] if self.holds(folder) else os.path.relpath(folder or os.sep, self.root)
        return tuple(filter(None, relative.split(os.sep)))
