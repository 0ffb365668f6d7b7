"""From what the user typed after --data to records."""

import collections
import dataclasses
import functools
import os
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from detector.config.code import is_code
from detector.config.source import Source
from detector.data.demo import demo_folder
from detector.data.digests import image_digests
from detector.data.downloads import ARCHIVES, voc_folder
from detector.data.formats.annotations import Problem, Reading, refuse
from detector.data.formats.classes import class_ids, class_labels, declared_ids
from detector.data.formats.layout import Layout, plain_split, shared_start, split_in, split_name, stem, words
from detector.data.formats.packing import pack, sound_splits
from detector.data.formats.readers import account, read_folder
from detector.data.formats.split_names import SKIP, SplitNames, looks_like_split, question
from detector.data.images import is_image
from detector.data.own import LISTING_SUFFIX, read_function, read_listing
from detector.data.records import Records, merged_classes
from detector.utils.errors import UserError
from detector.utils.files import as_text
from detector.utils.garbage import no_garbage_collection

NAMED_DATA = ("demo", *ARCHIVES)


@dataclass(frozen=True)
class Dataset:
    format: str
    classes: tuple[str, ...]
    class_ids: dict[str, int]  # the numbers that the format's own files give the classes
    splits: dict[str, Records]
    problems: list[Problem]
    # For each split, the ids as its own file declares them, unused categories included.
    category_ids: dict[str, dict[str, int]] = field(default_factory=dict)
    skip_broken: bool = False
    with_images: bool = True
    files: dict[str, str] = field(default_factory=dict)  # each file, and why it was passed over; "" if it was used

    def split(self, name: str, option: str) -> Records:
        if split_name(name) not in self.splits:
            raise UserError(f"{option}: the data has no split {name!r}. It has: {', '.join(self.splits)}.")
        return self.splits[split_name(name)]

    def decode_images(self, cache: Path) -> tuple[dict[str, str], list[Problem]]:
        """The digest of each image, and problems with those that seemed whole until they were decoded."""
        broken = {problem.file for problem in self.problems if problem.fatal}
        paths = sorted({path for records in self.splits.values() for path in records.paths.tolist()} - broken - {""})
        digests, problems = image_digests(paths, cache, min(os.cpu_count() or 1, 8))
        return dict(zip(paths, digests, strict=True)), problems

    def usable(self, cache: Path, check_images: bool) -> "Dataset":
        """The data with nothing broken in it: that is refused or, under --skip-broken, left out with a note."""
        problems = self.problems + (self.decode_images(cache)[1] if check_images or self.skip_broken else [])
        if not self.skip_broken:
            refuse(problems)
            return dataclasses.replace(self, problems=list(map(_as_note, problems)))
        broken = [problem.file for problem in problems if problem.fatal]
        # Data that was opened for its boxes alone may have no images at all.
        broken += [""] if self.with_images else []
        return dataclasses.replace(
            self,
            splits={name: records[~np.isin(records.paths, broken)] for name, records in self.splits.items()},
            problems=list(map(_as_note, problems)),
            files=self.files | {path: "broken" for path in broken if is_image(path)},
        )


def _as_note(problem: Problem) -> Problem:
    """In text that a model file or a report can hold, whatever bytes the file's name has."""
    return Problem(as_text(problem.file), as_text(f"left out: {problem.message}" if problem.fatal else problem.message))


def absolute(data: tuple[str, ...]) -> tuple[str, ...]:
    """The same data, however the working folder changes. A real folder wins over a built-in name."""
    return tuple(
        name if is_code(name) or (name in NAMED_DATA and not Path(name).exists()) else _resolved(name) for name in data
    )


def _resolved(name: str) -> str:
    """A link that is named for a split keeps its name."""
    path = Path(name).expanduser()
    return str(path.parent.resolve() / path.name if split_in(path.name) and path.is_dir() else path.resolve())


@no_garbage_collection()
def open_dataset(source: Source, cache: Path, with_images: bool = True) -> Dataset:
    """Read the annotations and the images' headers. Broken files are listed in `problems`, not raised."""
    if not source.data:
        raise UserError("--data is missing: name a folder of labelled images, or `demo` to try generated ones.")
    parts = {name: _open_one(name, source, cache, with_images) for name in absolute(source.data)}
    return next(iter(parts.values())) if len(parts) == 1 else _combined(_as_named(parts, source))


def _open_one(name: str, source: Source, cache: Path, with_images: bool) -> Dataset:
    found_format, layout, reading = _read(name, source, cache)
    members = sound_splits(reading, with_images)
    annotations = list(dict.fromkeys(each for split in members.values() for each in split))
    classes, labels = class_labels(reading, annotations, layout)
    splits = pack(members, classes, labels, reading.problems, with_images, source.resized)
    first_ids = collections.ChainMap(*class_ids(declared_ids(reading, annotations), classes))
    category_ids = {split: _agreed(class_ids(declared_ids(reading, each), classes)) for split, each in members.items()}
    files = account(layout, reading, annotations) if layout else {}
    return Dataset(
        found_format,
        classes,
        dict(first_ids),
        splits,
        reading.problems,
        category_ids,
        source.skip_broken,
        with_images,
        files,
    )


def _read(name: str, source: Source, cache: Path) -> tuple[str, Layout | None, Reading]:
    if is_code(name):
        return "own", None, read_function(source.own_code(name), cache)
    if name.endswith(LISTING_SUFFIX):
        return "own", None, read_listing(Path(name))
    path = demo_folder(cache) if name == "demo" else voc_folder(name, cache) if name in ARCHIVES else Path(name)
    return read_folder(path, source)


def _agreed(declarations: list[dict[str, int]]) -> dict[str, int]:
    """The ids of a split that comes from several files: none, unless they number their classes alike."""
    pairs = list(dict.fromkeys(pair for ids in declarations for pair in ids.items()))
    ids = dict(pairs)
    return ids if all(declarations) and len(pairs) == len(set(ids.values())) == len(ids) else {}


def _as_named(parts: dict[str, Dataset], source: Source) -> list[Dataset]:
    """In `--data set/train set/test`, a part that has no splits of its own is the split that its name says."""
    known, shared = SplitNames(source.split_map), shared_start(*(Path(name).parts for name in parts))
    titles = {name: _title(name, shared, known) for name in parts}
    splits = known.among(titles.values())
    renamed = []
    for name, part in parts.items():
        title = titles[name]
        if list(part.splits) == ["train"]:
            if title not in splits and (looks_like_split(title) or split_in(title) in ("val", "test")):
                raise question(name, title)
            names = [split for split in [splits.get(title, "train")] if split != SKIP]
            part = dataclasses.replace(
                part,
                splits=dict.fromkeys(names, part.splits["train"]),
                category_ids=dict.fromkeys(names, part.category_ids["train"]),
            )
        renamed.append(part)
    return renamed


def _title(name: str, shared: int, known: SplitNames) -> str:
    """The last name on a path that says more than `images` or `annotations.json`.

    A split's folder above it wins, as in `test/day`, unless it is among the `shared` first parts of every path.
    """
    *folders, last = Path(name).parts
    title = next(filter(words, (last if Path(name).is_dir() else stem(last), *reversed(folders[-2:]))), "")
    above = (each for each in reversed(folders[shared:][-3:]) if known.stated(each) or plain_split(each))
    return title if known.of(title) else next(above, title)


def _combined(parts: list[Dataset]) -> Dataset:
    classes = functools.reduce(merged_classes, (part.classes for part in parts))
    holders = {name: [each for each in parts if name in each.splits] for part in parts for name in part.splits}
    files = {path: reason for part in parts for path, reason in part.files.items()}
    return dataclasses.replace(
        parts[0],
        format="+".join(dict.fromkeys(part.format for part in parts)),
        classes=classes,
        class_ids={},
        splits={
            name: Records.joined([part.splits[name].with_classes(classes) for part in each])
            for name, each in holders.items()
        },
        problems=[problem for part in parts for problem in part.problems],
        category_ids={name: _agreed([part.category_ids[name] for part in each]) for name, each in holders.items()},
        files=files | {path: "" for part in parts for path, reason in part.files.items() if not reason},
    )
