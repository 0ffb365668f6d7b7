"""Putting each annotation in its split: as its file declares, as lists say, or by the names of files and folders."""

import os
from collections import defaultdict
from collections.abc import Mapping, Sequence

from detector.data.formats.annotations import Annotation, Reading
from detector.data.formats.layout import Layout, folder_of, split_name
from detector.data.formats.split_lists import is_devkit_list, read_lists
from detector.data.formats.split_names import SKIP, SplitNames, Verdict, looks_like_split, question

Splits = dict[str, list[Annotation]]
Lists = Mapping[tuple[str, str], list[Annotation]]  # by the list's path and title
_TRAINING = {"train", "trainval"}


def partition(layout: Layout, reading: Reading, split_map: Sequence[str], tables: Lists) -> Splits:
    """`tables` hold the same annotations in another format. They count as lists where nothing else tells the splits."""
    names = SplitNames(split_map, {item.name for each in reading.annotations for item in each.objects})
    verdicts = _verdicts(layout, reading.annotations, names)
    is_told = any(verdict.split not in (None, "train") for verdict in verdicts.values())
    # A table that is named for its split lists its images itself.
    is_declared = any(each.table and verdict.split for each, verdict in verdicts.items())
    lists: Lists = {} if is_declared and is_told else read_lists(layout, reading, names)
    if not lists and not is_told and any(names.of(title) for _, title in tables):
        lists = tables
        reading.consulted.update(path for path, title in tables if names.of(title))
    splits = _listed(lists, verdicts, names)
    placed = {each for members in splits.values() for each in members}
    rest = {each: verdict for each, verdict in verdicts.items() if each not in placed}
    if splits:
        is_complete = bool(_TRAINING & splits.keys()) or any(is_devkit_list(path) for path, _ in lists)
        more = _named(layout, rest, reading, "in no split's list" if is_complete else "", set(splits))
        splits = splits | more
    else:
        splits = _named(layout, rest, reading)
    return {name: members for name, members in splits.items() if members and name != SKIP}


def _verdicts(layout: Layout, annotations: Sequence[Annotation], names: SplitNames) -> dict[Annotation, Verdict]:
    """What the names of its subset, its file and folders, and last its image's folders say of each annotation."""
    by_source = _folder_verdicts(layout, {folder_of(each.source) for each in annotations}, names)
    places = {(folder_of(each.source), each.table, bool(each.subset)) for each in annotations}
    titled = {folder for folder, table, _ in places if names.of(table) in _TRAINING}
    of_place = {}
    for folder, table, is_subset in places:
        verdict, split = by_source[folder], names.of(table) if table else None
        is_overruled = verdict.is_firm and verdict.split not in _TRAINING and not names.stated(table)
        if split and not (is_overruled and (split in _TRAINING or not is_subset)):
            verdict = Verdict(split, True)
        elif table and not split and (looks_like_split(table) or folder in titled) and not is_overruled:
            is_only = len(places) == 1
            verdict = verdict if is_only else Verdict(doubt=(*layout.parts(folder), table))
        of_place[folder, table, is_subset] = verdict
    verdicts = {each: of_place[folder_of(each.source), each.table, bool(each.subset)] for each in annotations}
    if not any(verdict.is_firm or verdict.doubt for verdict in of_place.values()):
        inside = {folder for each in annotations if layout.holds(folder := folder_of(each.image))}
        by_image = _folder_verdicts(layout, inside, names)
        if len({(verdict.split, verdict.doubt) for verdict in by_image.values()}) > 1:
            return {each: by_image.get(folder_of(each.image), Verdict("train")) for each in annotations}
    return verdicts


def _folder_verdicts(layout: Layout, folders: set[str], names: SplitNames) -> dict[str, Verdict]:
    paths = {folder: layout.parts(folder) for folder in folders}
    verdicts = names.of_folders(paths.values())
    return {folder: verdicts[path] for folder, path in paths.items()}


def _listed(lists: Lists, verdicts: dict[Annotation, Verdict], names: SplitNames) -> Splits:
    exact = {(folder_of(path), split_name(title)) for path, title in lists}
    named = {each for (_, title), members in lists.items() if names.of(title) for each in members}
    has_train = any(names.of(title) in _TRAINING for _, title in lists)
    unnamed = {title for _, title in lists if not names.of(title)}
    splits: Splits = defaultdict(list)
    for (path, title), members in lists.items():
        split = names.of(title)
        if split and split != split_name(title) and (folder_of(path), split) in exact and not names.stated(title):
            split = title  # `train_small` beside `train` is a split of its own
        elif not split:
            if looks_like_split(title) and members:
                raise question(path, title)
            if has_train and is_devkit_list(path):
                split = title
            elif not has_train and len(unnamed) == 1:
                split, members = "train", [each for each in members if each not in named]
            elif not members or named.intersection(members):
                continue  # a list of all the images, or a sample of them
            else:
                raise question(path, title)
        for each in members:
            # CVAT calls any task's list train.txt, whichever split's folder the export is then put in.
            verdict = verdicts[each]
            is_misnamed = split == "train" and verdict.is_firm and len(exact) > 1 and {title} == {t for _, t in lists}
            splits[str(verdict.split) if is_misnamed else split].append(each)
    order = {each: index for index, each in enumerate(verdicts)}
    keeps_order = any(
        is_devkit_list(path) and members and members[0].source.lower().endswith(".xml")
        for (path, _), members in lists.items()
    )
    return {
        name: list(dict.fromkeys(members)) if keeps_order else sorted(set(members), key=order.__getitem__)
        for name, members in splits.items()
        if members
    }


def _named(
    layout: Layout,
    verdicts: dict[Annotation, Verdict],
    reading: Reading,
    unlisted: str = "",
    listed: set[str] | None = None,
) -> Splits:
    """The splits that names give. What has none is training data, unless other files are named as that."""
    splits: Splits = defaultdict(list)
    unnamed: dict[tuple[str, ...], list[Annotation]] = defaultdict(list)
    has_train = bool(unlisted) or any(verdict.split in _TRAINING for verdict in verdicts.values())
    for each, verdict in verdicts.items():
        if verdict.split and verdict.split not in (listed or ()) and (verdict.is_firm or not unlisted):
            splits[verdict.split].append(each)
        elif has_train or verdict.doubt or verdict.split:
            unnamed[() if unlisted else verdict.doubt].append(each)
        else:
            splits["train"].append(each)
    images = {each.image for members in splits.values() for each in members} - {""}
    for doubt, members in unnamed.items():
        files = list(dict.fromkeys(each.source for each in members))
        if doubt and any(each.table and each.image in images for each in members) and not looks_like_split(doubt[-1]):
            reading.note(files, "left out: it repeats images of the files that are named for splits", "files")
        elif doubt and not all(each.fault for each in members):
            raise question(files[0] if members[0].table else os.path.join(layout.root, *doubt), doubt[-1])
        else:
            reading.note(files, f"left out: {unlisted or 'it is in no split, and other files are'}", "files")
    return splits
