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
Place = tuple[str, str, bool]  # an annotation's folder, its table, and whether that is a declared subset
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
    chosen = _splits_of_lists(lists, names)
    unused = {path for path, _ in lists.keys() - chosen.keys()}
    if lists is not tables:
        reading.problems = [problem for problem in reading.problems if problem.file not in unused]
        reading.note(sorted(unused), "left out: the lists that are named for splits are used instead", "lists")
    reading.consulted.update(path for path, _ in chosen)
    splits = _listed(lists, chosen, verdicts, names)
    placed = {each for members in splits.values() for each in members}
    rest = {each: verdict for each, verdict in verdicts.items() if each not in placed}
    is_complete = splits and (_TRAINING & splits.keys() or any(is_devkit_list(path) for path, _ in lists))
    for name, members in _named(layout, rest, reading, set(splits) if is_complete else set()).items():
        splits[name] = splits.get(name, []) + members
    return {name: members for name, members in splits.items() if members and name != SKIP}


def _verdicts(layout: Layout, annotations: Sequence[Annotation], names: SplitNames) -> dict[Annotation, Verdict]:
    """What the names of its subset, its file and folders, and last its image's folders say of each annotation."""
    places = [(folder_of(each.source), each.table, bool(each.subset)) for each in annotations]
    of_place = _place_verdicts(layout, set(places), names)
    verdicts = {each: of_place[place] for each, place in zip(annotations, places, strict=True)}
    undecided = [each for each, verdict in verdicts.items() if not (verdict.is_firm or verdict.doubt)]
    folders = {folder_of(each.image) for each in annotations} if undecided else set()
    by_image = _folder_verdicts(layout, set(filter(layout.holds, folders)), names)
    if len({(verdict.split, verdict.doubt) for verdict in by_image.values()}) > 1:
        # One whose image is missing must be in some split to be reported.
        verdicts |= {each: by_image.get(folder_of(each.image), Verdict("train")) for each in undecided}
    return verdicts


def _place_verdicts(layout: Layout, places: set[Place], names: SplitNames) -> dict[Place, Verdict]:
    by_folder = _folder_verdicts(layout, {folder for folder, *_ in places}, names)
    with_train = {folder for folder, table, _ in places if names.of(table) in _TRAINING}
    verdicts = {}
    for place in places:
        folder, table, is_subset = place
        verdict, split = by_folder[folder], names.of(table)
        # Tools name a file `train` by default, so a folder that holds its images back wins over that.
        is_held_back = verdict.is_firm and verdict.split not in _TRAINING and not names.stated(table)
        is_unclear = looks_like_split(table) or folder in with_train or (is_subset and table.lower() != "default")
        if split and (not is_held_back or (verdict.split != SKIP and split not in _TRAINING)):
            verdict = Verdict(split, True)
        elif table and is_unclear and not is_held_back and len(places) > 1:
            verdict = Verdict(doubt=(*layout.parts(folder), table))
        verdicts[place] = verdict
    return verdicts


def _folder_verdicts(layout: Layout, folders: set[str], names: SplitNames) -> dict[str, Verdict]:
    paths = {folder: layout.parts(folder) for folder in folders}
    verdicts = names.of_folders(paths.values())
    return {folder: verdicts[path] for folder, path in paths.items()}


def _splits_of_lists(lists: Lists, names: SplitNames) -> dict[tuple[str, str], str]:
    """The split of each list. Those that only repeat others, such as a list of all the images, have none."""
    exact = {(folder_of(path), split_name(title)) for path, title in lists}
    named = {each for (_, title), members in lists.items() if names.of(title) for each in members}
    has_train = any(names.of(title) in _TRAINING for _, title in lists)
    unnamed = {title for _, title in lists if not names.of(title)}
    chosen = {}
    for (path, title), members in lists.items():
        split = names.of(title)
        # As `train_small` is beside `train`.
        is_variant = split != split_name(title) and (folder_of(path), split) in exact and not names.stated(title)
        if split and not is_variant:
            chosen[path, title] = split
        elif members and not split and looks_like_split(title):
            raise question(path, title)
        elif is_devkit_list(path) and (is_variant or has_train):
            chosen[path, title] = title
        elif not split and not has_train and len(unnamed) == 1:
            chosen[path, title] = "train"
        elif members and not named.intersection(members):
            raise question(path, title)
    return chosen


def _listed(
    lists: Lists, chosen: dict[tuple[str, str], str], verdicts: dict[Annotation, Verdict], names: SplitNames
) -> Splits:
    named = {each for key in chosen if names.of(key[1]) for each in lists[key]}
    # CVAT calls every task's list train.txt, whichever split's folder the export is then put in.
    are_all_train = set(chosen.values()) == {"train"} and len(chosen) > 1
    splits: Splits = defaultdict(list)
    for key, split in chosen.items():
        is_remainder = split == "train" and not names.of(key[1])
        for each in lists[key]:
            if are_all_train and verdicts[each].is_firm:
                splits[str(verdicts[each].split)].append(each)
            elif not (is_remainder and each in named):
                splits[split].append(each)
    # The devkit's scoring files follow the order of its lists. Other lists are often shuffled.
    if any(
        is_devkit_list(key[0]) and each.source.lower().endswith(".xml") for key in chosen for each in lists[key][:1]
    ):
        return {name: list(dict.fromkeys(members)) for name, members in splits.items()}
    order = {each: index for index, each in enumerate(verdicts)}
    return {name: sorted(set(members), key=order.__getitem__) for name, members in splits.items()}


def _named(layout: Layout, verdicts: dict[Annotation, Verdict], reading: Reading, listed: set[str]) -> Splits:
    """The splits that names give, other than those `listed`. What has none is training data, unless other files are."""
    splits: Splits = defaultdict(list)
    unnamed: dict[tuple[str, ...], list[Annotation]] = defaultdict(list)
    has_train = bool(listed) or any(verdict.split in _TRAINING for verdict in verdicts.values())
    for each, verdict in verdicts.items():
        if verdict.split and verdict.split not in listed and (verdict.is_firm or not listed):
            splits[verdict.split].append(each)
        elif has_train or verdict.doubt:
            is_asked = not listed or (verdict.doubt and looks_like_split(verdict.doubt[-1]))
            unnamed[verdict.doubt if is_asked else ()].append(each)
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
            cause = "in no split's list" if listed else "it is in no split, and other files are"
            reading.note(files, f"left out: {cause}", "files")
    return splits
