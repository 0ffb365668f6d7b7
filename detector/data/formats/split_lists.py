"""Splits that are given as text files with an image on each line."""

import os
import re
from collections import defaultdict
from collections.abc import Sequence

from detector.data.formats.annotations import Annotation, Problem, Reading
from detector.data.formats.layout import Layout, folder_of, image_stem, loose, split_name, stem
from detector.data.formats.lookup import Finder, Wanted
from detector.data.formats.split_names import SplitNames, looks_like_split
from detector.data.formats.split_tables import split_tables
from detector.data.images import is_image
from detector.utils.files import beginning, parse_file

_MARKED = re.compile(r"(.*\S)\s+(?:-1|0|1)")  # as in the devkit's and VoTT's lists for one class
_ANNOTATION_SUFFIX = re.compile(r"\.(xml|json|txt)$")  # some lists name the annotation files
_BARE_NAMES = tuple(os.sep + name for name in ("train", "val", "valid", "test", "trainval"))


def lines_of(path: str) -> list[str]:
    return list(dict.fromkeys(filter(None, map(str.strip, parse_file(path, str.splitlines)))))


def is_devkit_list(path: str) -> bool:
    return folder_of(path).lower().endswith(f"{os.sep}imagesets{os.sep}main")


def _sample(path: str) -> list[str]:
    return list(filter(None, map(str.strip, beginning(path)[:4096].decode("utf-8-sig", "replace").splitlines())))[:20]


def _is_for_one_class(path: str) -> bool:
    return "_" in stem(path) and all(map(_MARKED.fullmatch, _sample(path)))


def _name_in(line: str) -> str:
    """Without a mark for one class, or the annotation file that some lists give after the image."""
    if " " not in line and "\t" not in line:
        return line
    first, second = line.split(maxsplit=1)
    if is_image(first) and not is_image(second):
        return first
    return marked[1] if (marked := _MARKED.fullmatch(line)) and is_image(marked[1]) else line


def _list_files(layout: Layout, reading: Reading, names: SplitNames) -> dict[str, str]:
    """Each list, and the name that it gives its images."""
    sources = {each.source for each in reading.annotations}
    texts = [path for path in layout.ending(".txt", ".lst", ".list") if path not in sources]
    texts += [path for path in layout.files if path.lower().endswith(_BARE_NAMES)]
    # The devkit's other folders divide the same images for other tasks.
    if devkit := list(filter(is_devkit_list, texts)):
        files = devkit
    else:
        named = [path for path in texts if names.of(stem(path)) or looks_like_split(stem(path))]
        folders = {folder_of(path) for path in named} | {
            each for each in map(folder_of, texts) if stem(each).lower() == "imagesets"
        }
        known = {loose(each.id) for each in reading.annotations} if folders else set()
        files = [
            path
            for path in texts
            if folder_of(path) in folders
            and any(
                loose(image_stem(_ANNOTATION_SUFFIX.sub("", name))) in known
                for line in _sample(path)
                for name in (_name_in(line), line.split()[0])
            )
        ]
    for_one_class = set(filter(_is_for_one_class, files))
    whole = {(folder_of(path), stem(path)) for path in files if path not in for_one_class}
    titles = {path: stem(path).rpartition("_")[2] if path in for_one_class else stem(path) for path in files}
    complete = {folder for folder, name in whole if names.of(name)}
    return {
        path: title
        for path, title in titles.items()
        if path not in for_one_class or not (folder_of(path) in complete or (folder_of(path), title) in whole)
    }


def read_lists(layout: Layout, reading: Reading, names: SplitNames) -> dict[tuple[str, str], list[Annotation]]:
    """The annotations that each list names, by the list's path and title."""
    lists = {
        (path, title): [
            marked[1] if title != stem(path) and (marked := _MARKED.fullmatch(line)) else _name_in(line)
            for line in lines_of(path)
        ]
        for path, title in _list_files(layout, reading, names).items()
    }
    if not any(names.of(title) for _, title in lists):
        lists |= split_tables(layout, reading, names)
    lines = [(path, title, line) for (path, title), each in lists.items() for line in each]
    wanted = [Wanted(_ANNOTATION_SUFFIX.sub("", line), folder_of(path), title) for path, title, line in lines]
    members: dict[tuple[str, str], list[Annotation]] = {key: [] for key in lists}
    unmatched = defaultdict(list)
    for (path, title, line), found in zip(lines, _annotations_of(wanted, layout, reading.annotations), strict=True):
        if len(found) > 1 and len(pictures := sorted({each.image or each.source for each in found})) > 1:
            message = f"it lists {line!r}, which could be {pictures[0]} or {pictures[1]}; give its folder too"
            reading.problems.append(Problem(path, message, fatal=True))
        elif found:
            members[path, title] += found
        else:
            unmatched[path, title].append(line)
    images = {loose(stem(path)) for path in layout.images} if unmatched else set()
    for (path, title), absent in unmatched.items():
        # Test lists are often published without their annotations, and CVAT writes none for an empty frame.
        must_exist = is_devkit_list(path) and split_name(title) != "test"
        lost = [line for line in absent if must_exist and loose(image_stem(line)) not in images]
        reading.problems += [
            Problem(path, f"it lists {line!r}, which has no annotation or image", True) for line in lost
        ]
        if not lost:
            reading.note([path] * len(absent), f"it lists {absent[0]!r}, which has no annotation", "lines")
    _hold_back(members, reading, names)
    return members


def _hold_back(members: dict[tuple[str, str], list[Annotation]], reading: Reading, names: SplitNames) -> None:
    """VoTT divides the images anew for each class. One that any class holds back is not trained on."""
    splits = {key: names.of(key[1]) for key in members if key[0].endswith(f"_{key[1]}.txt")}
    held = {each for key, split in splits.items() if split in ("val", "test") for each in members[key]}
    moved: dict[Annotation, str] = {}
    for key in (key for key, split in splits.items() if split == "train"):
        moved |= {each: each.source for each in members[key] if each in held}
        members[key] = [each for each in members[key] if each not in held]
    reading.note(list(moved.values()), "not trained on: the list of another class holds it back", "files")


def _annotations_of(wanted: list[Wanted], layout: Layout, annotations: Sequence[Annotation]) -> list[list[Annotation]]:
    """A bare name is first taken as an annotation file's, and one with an extension as an image's."""
    if not wanted:
        return []
    by_file, by_image = defaultdict(list), defaultdict(list)
    for each in annotations:
        if not each.table:
            by_file[each.source].append(each)
        by_image[each.image or os.path.join(folder_of(each.source), each.name)].append(each)
    found: list[list[Annotation]] = [[] for _ in wanted]
    for owners in (by_image, by_file) if is_image(wanted[0].name) else (by_file, by_image):
        if owners and not all(found):
            for index, paths in enumerate(Finder(layout, owners).find(wanted)):
                found[index] = found[index] or [each for path in paths for each in owners.get(path, ())]
    return found
