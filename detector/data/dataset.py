"""From what the user typed after --data to records."""

import dataclasses
import functools
import os
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from detector.config.source import Source
from detector.data.demo import demo_folder
from detector.data.digests import image_digests
from detector.data.downloads import ARCHIVES, voc_folder
from detector.data.formats import coco, course, voc, yolo
from detector.data.formats.annotations import Problem, pack, refuse
from detector.data.formats.layout import Layout, split_name
from detector.data.records import Records, merged_classes
from detector.utils.errors import UserError
from detector.utils.garbage import no_garbage_collection

READERS = {"voc": voc, "coco": coco, "yolo": yolo, "course": course}
NAMED_DATA = ("demo", *ARCHIVES)
_FORMATS_OF_FILES = {".xml": ("voc",), ".json": ("coco", "course"), ".yaml": ("yolo",), ".yml": ("yolo",)}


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
            return dataclasses.replace(self, problems=problems)
        broken = ["", *(problem.file for problem in problems if problem.fatal)]
        return dataclasses.replace(
            self,
            splits={name: records[~np.isin(records.paths, broken)] for name, records in self.splits.items()},
            problems=[Problem(each.file, f"left out: {each.message}") if each.fatal else each for each in problems],
        )


def absolute(data: tuple[str, ...]) -> tuple[str, ...]:
    """The same data, however the working folder changes. A real folder wins over a built-in name."""
    return tuple(
        name if name in NAMED_DATA and not Path(name).exists() else str(Path(name).expanduser().resolve())
        for name in data
    )


@no_garbage_collection()
def open_dataset(source: Source, cache: Path, with_images: bool = True) -> Dataset:
    """Read the annotations and the images' headers. Broken files are listed in `problems`, not raised."""
    if not source.data:
        raise UserError("--data is missing: name a folder of labelled images, or `demo` to try generated ones.")
    parts = [_open_one(name, source.format, cache, with_images) for name in absolute(source.data)]
    return dataclasses.replace(parts[0] if len(parts) == 1 else _combined(parts), skip_broken=source.skip_broken)


def _open_one(name: str, wanted_format: str, cache: Path, with_images: bool) -> Dataset:
    path = demo_folder(cache) if name == "demo" else voc_folder(name, cache) if name in ARCHIVES else Path(name)
    if not path.exists():
        raise UserError(f"--data: {path} does not exist. Name a folder of labelled images, or `demo`.")
    possible = READERS if path.is_dir() else _FORMATS_OF_FILES.get(path.suffix.lower(), ())
    if not possible:
        raise UserError(f"--data: {path} is not a folder, or a JSON or YAML annotation file. Unpack an archive first.")
    layout = Layout(path)
    formats = [key for key in possible if wanted_format in ("auto", key) and READERS[key].recognises(layout)]
    if not formats:
        broken = [file for file in layout.ending(".json", ".yaml", ".yml")[:3] if not layout.folders(file)[1:]]
        raise UserError(
            f"--data: found no {'' if wanted_format == 'auto' else wanted_format + ' '}annotations in {path}. "
            "Expected Pascal VOC "
            "XML, COCO JSON, YOLO text or the course's JSON, in UTF-8."
            + f" None of these is one: {', '.join(broken)}"
            * bool(broken)
        )
    if len(formats) > 1:
        raise UserError(f"--data: {path} holds {' and '.join(formats)} annotations. Choose with --format {formats[0]}.")
    reading = READERS[formats[0]].read(layout, with_images)
    splits = pack(reading, with_images)
    classes = next((records.classes for records in splits.values()), ())
    category_ids = {name: reading.category_ids.get(name, reading.class_ids) for name in splits}
    return Dataset(formats[0], classes, reading.class_ids, splits, reading.problems, category_ids)


def _combined(parts: list[Dataset]) -> Dataset:
    classes = functools.reduce(merged_classes, (part.classes for part in parts))
    splits = {
        name: Records.joined([part.splits[name].with_classes(classes) for part in parts if name in part.splits])
        for name in dict.fromkeys(name for part in parts for name in part.splits)
    }
    return dataclasses.replace(
        parts[0],
        format="+".join(dict.fromkeys(part.format for part in parts)),
        classes=classes,
        class_ids={},
        category_ids={name: {} for name in splits},
        splits=splits,
        problems=[problem for part in parts for problem in part.problems],
    )
