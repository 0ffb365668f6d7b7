"""Which file a name in an annotation or a list means.

Names that are written alike, in one place, are looked up together, and all get the same folders. So a missing image
stays missing, whatever namesakes lie elsewhere, and the time does not grow with how often names repeat.
"""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Sequence
from contextlib import suppress
from typing import NamedTuple

from detector.data.formats.annotations import Annotation
from detector.data.formats.layout import (
    LABEL_WORDS,
    Layout,
    folder_of,
    image_stem,
    loose,
    other_words,
    plain_split,
    shared_start,
    split_in,
    stem,
    words,
)
from detector.data.images import is_image

_MASK_WORDS = re.compile(r"(masks?|seg|segmentations?|panoptic|semantic|stuff|pixelmaps|class|object|gt|depth)+")
_MOST_FOLDERS = 32  # a name that more folders hold says nothing about which one is meant


class Wanted(NamedTuple):
    name: str  # as written, with any folders and extension
    folder: str  # of the file that it is written in
    table: str = ""  # the name of that file or of its subset, if it speaks of many images


class _Group(NamedTuple):
    folder: str
    table: str
    written: str  # the folders in front of the names


Names = list[tuple[int, str, str]]  # the index among the wanted, the file name and the loose stem


def is_mask(path: str, layout: Layout) -> bool:
    """Whether a picture lies where label maps are kept under their photographs' names."""
    return _could_be_mask(path) and _is_for_masks(layout.parts(folder_of(path)))


def _is_for_masks(parts: Iterable[str]) -> bool:
    return any(_MASK_WORDS.fullmatch("".join(other_words(part))) for part in parts)


def _could_be_mask(path: str) -> bool:
    return path.lower().endswith((".png", ".bmp", ".gif", ".tif", ".tiff"))


def _outline(parts: Iterable[str]) -> tuple[str, ...]:
    """What `labels/valid/cam1` and `val_images/cam1` have in common."""
    return tuple(" ".join(said) for part in parts if (said := words(part)))


class Finder:
    def __init__(self, layout: Layout, paths: Iterable[str]) -> None:
        self.layout = layout
        self._files: dict[str, dict[str, list[str]]] = {}  # by folder, then by stem
        self._holding: dict[str, list[str]] = defaultdict(list)  # the folders that have a stem
        self._twins: set[str] = set()  # folders in which the extension tells files apart
        self._by_outline: dict[tuple[str, ...], list[str]] = defaultdict(list)
        self._by_part: dict[str, list[str]] = defaultdict(list)
        self._add(paths)
        for folder in self._files:
            self._by_outline[outline := _outline(layout.parts(folder))].append(folder)
            for part in set(outline):
                self._by_part[part].append(folder)

    def _add(self, paths: Iterable[str]) -> None:
        for path in paths:
            folder, key = folder_of(path), loose(stem(path))
            if namesakes := self._files.setdefault(folder, {}).setdefault(key, []):
                self._twins.add(folder)
            else:
                self._holding[key].append(folder)
            namesakes.append(path)

    def find(self, wanted: Sequence[Wanted], taken: Collection[str] = ()) -> list[list[str]]:
        """For each name the files that it could mean: one, if all is well. Those `taken` are spoken for."""
        groups: dict[tuple[str, str, str], Names] = defaultdict(list)
        for index, (name, folder, table) in enumerate(wanted):
            written, _, name = name.replace("\\", "/").removeprefix("./").rpartition("/")
            groups[folder, table, written].append((index, name, loose(image_stem(name))))
        found: list[list[str]] = [[] for _ in wanted]
        homes = {_Group(*group): self._homes(_Group(*group), names) for group, names in groups.items()}
        for group, folders in homes.items():
            self._fill(found, groups[group], folders, taken)
        # A table whose other paths are right means these too, so their folder is gone.
        exact = {group[:2] for group, folders in homes.items() if folders and group.written}
        claimed, owned = {*taken}, {folder for folders in homes.values() for folder in folders}
        for group in homes:
            if not _may_repeat(group):
                claimed.update(path for index, *_ in groups[group] for path in found[index])
        for group, folders in homes.items():
            is_relative = group.written and not re.match(r"/|\w+:", group.written)
            is_gone = is_relative and group.table and group[:2] in exact
            if not (is_gone or all(found[index] for index, *_ in groups[group])):
                self._search(found, group, groups[group], folders, taken if _may_repeat(group) else claimed, owned)
        return found

    def _homes(self, group: _Group, names: Names) -> list[str]:
        """The folders that the path as written, or the folder's own name, points to."""
        own, written = self.layout.parts(group.folder), group.written.split("/")
        tiers = []
        if group.written:
            above = [os.path.join(self.layout.root, *own[:depth]) for depth in reversed(range(len(own)))]
            places = [os.path.normpath(os.path.join(base, group.written)) for base in (group.folder, *above)]
            if not os.path.isabs(group.written):
                self._list(places[0])
            if written[0] == os.path.basename(self.layout.root):  # from the folder above, as darknet's lists are
                places.append(os.path.join(self.layout.root, *written[1:]))
            tiers = [[place] for place in places]
        if words(group.table):
            tiers.append(self._by_outline.get(_outline((*own, group.table, *written)), []))
        tiers.append(self._by_outline.get(_outline((*own, *written)), []))
        return next(filter(None, (self._best(tier, group, names) for tier in tiers)), [])

    def _list(self, folder: str) -> None:
        """Take in a folder outside the data that a path names."""
        if folder not in self._files and not self.layout.holds(folder):
            with suppress(OSError, ValueError):
                self._add(os.path.join(folder, name) for name in sorted(os.listdir(folder)) if is_image(name))

    def _best(self, folders: Iterable[str], group: _Group, names: Names) -> list[str]:
        """Of equally near folders, those that hold the images and not their masks."""
        ranks = {}
        for folder in folders:
            files = self._files.get(folder, {})
            if hits := [(name, path) for _, name, key in names for path in files.get(key, ())]:
                is_named = any(loose(path).endswith(os.sep + loose(name)) for name, path in hits)
                kinds = [part for part in self.layout.parts(folder) if not plain_split(part) or _is_for_labels(part)]
                with_labels = _could_be_mask(hits[0][1]) and any(map(_is_for_labels, kinds[-1:]))
                if is_named or folder == group.folder or not with_labels:
                    with_masks = _is_for_masks(self.layout.parts(folder))
                    ranks[folder] = (is_named, not with_labels, folder == group.folder, not with_masks)
        best = max(ranks.values(), default=None)
        return [folder for folder, rank in ranks.items() if rank == best]

    def _search(
        self,
        found: list[list[str]],
        group: _Group,
        names: Names,
        homes: list[str],
        taken: Collection[str],
        owned: set[str],
    ) -> None:
        """Look further afield, as for paths from another computer or folders of any name.

        Folders that are `owned` have annotations of their own: `day` is no place to look for the images of `night`.
        """
        own = _outline(self.layout.parts(group.folder))
        place = (*own, *_outline(group.written.split("/")))
        split = split_in(group.table) or _split_along(place)
        related = (self._by_part[part] for part in (*place, *_outline([group.table])) if part in self._by_part)
        lists = [min(related, key=len, default=[]), *(self._holding.get(key, []) for *_, key in names)]
        ranks = {}
        for folder in {folder for each in lists if len(each) <= _MOST_FOLDERS for folder in each} - set(homes):
            other, sample = _outline(self.layout.parts(folder)), next(iter(self._files[folder].values()))[0]
            is_other_split = not group.table and split and _split_along(other) not in (split, None)
            is_rival = _are_numbered_apart(place, other) and (group.written or not group.table)
            is_rival = is_rival or (folder in owned and not ({*own} <= {*other} or {*other} <= {*place}))
            if not (is_other_split or is_rival or is_mask(sample, self.layout)):
                is_same_split = split is not None and _split_along(other) == split
                ranks[folder] = (shared_start(place[::-1], other[::-1]), is_same_split, shared_start(own, other))
        for rank in sorted(set(ranks.values()), reverse=True):
            folders = self._best(sorted(folder for folder in ranks if ranks[folder] == rank), group, names)
            if homes:
                folders = [folder for folder in folders if self._continues(folder, homes, names, found)]
            self._fill(found, names, folders, taken)
            homes = homes + folders
        if not homes and os.path.isabs(group.written):
            self._list(group.written)
            self._fill(found, names, self._best([group.written], group, names), taken)

    def _continues(self, folder: str, homes: list[str], names: Names, found: list[list[str]]) -> bool:
        """Whether a folder holds the rest of the images, and not namesakes of some."""
        held = [index for index, _, key in names if key in self._files[folder]]
        is_inside = folder.startswith(tuple(home + os.sep for home in homes if home != self.layout.root))
        return (len(held) > 1 or is_inside) and not any(found[index] for index in held)

    def _fill(self, found: list[list[str]], names: Names, folders: list[str], taken: Collection[str]) -> None:
        spelled = {loose(name) for _, name, _ in names}
        for index, name, key in names:
            if found[index]:
                continue
            paths = [path for folder in folders for path in self._files[folder].get(key, ())]
            if is_image(name) and not (len(paths) == 1 and paths[0].endswith(name)):
                # Images get converted, so another extension will do where it cannot be another picture's.
                paths = [path for path in paths if loose(os.path.basename(path)) == loose(name)] or [
                    path
                    for path in paths
                    if folder_of(path) not in self._twins and loose(os.path.basename(path)) not in spelled
                ]
            if len(paths) > 1:
                paths = [path for path in paths if stem(path) == image_stem(name)] or paths
                paths = list({os.path.realpath(path): path for path in reversed(paths)}.values())[::-1]
            found[index] = [path for path in paths if path not in taken]


def _may_repeat(group: _Group) -> bool:
    """A table of all the images, or of two splits, names the same ones as the others do."""
    return bool(group.table) and split_in(group.table) in (None, "trainval")


def _is_for_labels(name: str) -> bool:
    return not other_words(name) and bool(re.search(LABEL_WORDS, name.lower())) and "image" not in name.lower()


def _split_along(outline: Sequence[str]) -> str | None:
    return next(filter(None, map(plain_split, reversed(outline))), None)


def _are_numbered_apart(first: Sequence[str], second: Sequence[str]) -> bool:
    """As `cam0` and `cam1` are."""
    only_first, only_second = (
        {re.sub(r"\d+", "0", part) for part in one if part not in other}
        for one, other in ((first, second), (second, first))
    )
    return bool(only_first & only_second)


def find_images(layout: Layout, annotations: Sequence[Annotation], second_names: Sequence[str] = ()) -> None:
    """Give each annotation the image that it names. A file for one image may have a second name to go by."""
    finder = Finder(layout, layout.images)
    found = finder.find([Wanted(each.name, folder_of(each.source), each.table) for each in annotations])
    if second_names and not all(found):
        differing = [
            index for index, name in enumerate(second_names) if image_stem(name) != image_stem(annotations[index].name)
        ]
        # Where a file that has its image gives another second name, those of its neighbours are stale too.
        stale = {folder_of(annotations[index].source) for index in differing if found[index] and second_names[index]}
        again = [index for index in differing if not found[index] and folder_of(annotations[index].source) not in stale]
        wanted = [Wanted(second_names[index], folder_of(annotations[index].source)) for index in again]
        for index, paths in zip(again, finder.find(wanted, {path for each in found for path in each}), strict=True):
            found[index] = paths
    for annotation, paths in zip(annotations, found, strict=True):
        if len(paths) == 1:
            annotation.image = paths[0]
        elif paths:
            annotation.missing = f"image {annotation.name!r} could be {paths[0]} or {paths[1]}; remove or rename one"
    _unshare(annotations)


def _unshare(annotations: Sequence[Annotation]) -> None:
    """Paths that one table writes apart are different pictures, though only one file of that name is left."""
    users = Counter(each.image for each in annotations)
    shared = defaultdict(list)
    for each in annotations:
        if each.image and users[each.image] > 1:
            shared[each.source, each.image].append(each)
    for (_, image), rivals in shared.items():
        if len({os.path.normpath(each.name.replace("\\", "/")) for each in rivals}) > 1:
            for each in rivals:
                if not image.endswith(os.sep + os.path.normpath(each.name.replace("\\", "/"))):
                    each.image = ""
