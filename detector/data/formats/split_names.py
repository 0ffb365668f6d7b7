"""Which split a folder or file stands for. A name is judged together with its neighbours'."""

import re
import shlex
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable
from typing import NamedTuple

from detector.data.formats.layout import (
    glued_split,
    loose,
    other_words,
    plain_split,
    shared_start,
    split_in,
    split_name,
    stem,
    words,
)
from detector.utils.errors import UserError

SKIP = "skip"
_SPLIT_LIKE = re.compile(
    r"eval(uation|uate|set)?|validate|dev(set|el)?|h[eo]ldout|unseen|mini(val|test)|tst|te|va|fold|test[a-z]"
)


def looks_like_split(name: str) -> bool:
    return bool(_SPLIT_LIKE.fullmatch("".join(other_words(name))) or {"eval", "holdout"} & set(words(name)))


def question(path: str, name: str) -> UserError:
    return UserError(
        f"{path}: {name!r} may be a split, but it is not clear which. "
        f"Say so with --split-map {shlex.quote(name + '=val')}, or =train, =test or ={SKIP}."
    )


class Verdict(NamedTuple):
    split: str | None = None
    is_firm: bool = False  # it was told from its neighbours; a lone folder may merely wrap the real splits
    doubt: tuple[str, ...] = ()  # the path to a name that has to be asked about


class SplitNames:
    def __init__(self, split_map: Iterable[str], classes: Iterable[str] = ()) -> None:
        self._stated = {}
        for entry in split_map:
            name, _, split = entry.rpartition("=")
            if not (name and split):
                raise UserError(f"--split-map: {entry!r} must be written NAME=SPLIT, as in eval=val.")
            self._stated[loose(name.rstrip("/"))] = split_name(split)
        self._stated = {stem(name): split for name, split in self._stated.items() if _is_file(name)} | self._stated
        self._classes = set(map(words, classes))

    def stated(self, name: str) -> str | None:
        return self._stated.get(loose(name))

    def of(self, name: str) -> str | None:
        """For the name of a table, a list or a subset."""
        return self.stated(name) or split_in(name)

    def of_folders(self, paths: Collection[tuple[str, ...]]) -> dict[tuple[str, ...], Verdict]:
        children = defaultdict(set)
        for path in paths:
            for depth, name in enumerate(path):
                children[path[:depth]].add(name)
        verdicts: dict[tuple[str, ...], Verdict] = {(): Verdict()}
        shared = shared_start(*paths)
        for parent in sorted(children, key=len):
            splits = self.among(children[parent])
            has_train = bool({"train", "trainval"} & {split for name, split in splits.items() if not self.stated(name)})
            is_alone = len(children[parent]) == 1
            for name in children[parent]:
                path, above = (*parent, name), verdicts[parent]
                # Only a folder around all the data is surely a wrapper.
                if is_alone and len(path) > shared and above == Verdict() and looks_like_split(name):
                    above = Verdict(doubt=path)
                verdicts[path] = self._below(above, path, splits.get(name), has_train, is_alone)
        return verdicts

    def among(self, names: Collection[str]) -> dict[str, str]:
        """The neighbours that are splits: `cats_test` is one beside `cats_train` or `train`, but not alone."""
        mentions = {name: split for name in names if (split := split_in(name))}
        alike = defaultdict(set)
        for name, split in mentions.items():
            alike[other_words(name)].add(split)
        are_splits = any(len(splits) > 1 for splits in alike.values()) or any(
            plain_split(name) and not self._is_class(name) for name in names
        )
        stated = {name: split for name in names if (split := self.stated(name))}
        return self._glued(names) | (mentions if are_splits else {}) | stated

    def _glued(self, names: Collection[str]) -> dict[str, str]:
        """Names that differ in nothing but a split's word, as `traincats` and `testcats` do."""
        glued = {name: found for name in names if (found := glued_split(name)) and not self._is_class(name)}
        splits = Counter(rest for _, rest in set(glued.values()))
        return {name: split for name, (split, rest) in glued.items() if splits[rest] > 1}

    def _is_class(self, name: str) -> bool:
        return words(name) in self._classes

    def _below(
        self, above: Verdict, path: tuple[str, ...], split: str | None, has_train: bool, is_alone: bool
    ) -> Verdict:
        name = path[-1]
        if above.split == SKIP:
            return above
        if self.stated(name):
            return Verdict(split, True)
        if above.is_firm:
            is_carved_out = above.split in ("train", "trainval") and split and plain_split(name)
            if above.split in ("train", "trainval") and has_train and looks_like_split(name):
                return Verdict(doubt=path)
            return Verdict(split, True) if is_carved_out else above
        if split:
            return Verdict(split, not is_alone)
        if self._is_class(name) and not has_train:
            return above
        if is_alone:
            return above if above.split else above._replace(split=split_in(name))
        is_held_back = (split_in(name) in ("val", "test") or loose(name).startswith("test")) and not above.split
        return Verdict(doubt=path) if has_train or is_held_back or looks_like_split(name) else above


def _is_file(name: str) -> bool:
    return name.endswith((".txt", ".json", ".csv", ".tsv", ".xml"))
