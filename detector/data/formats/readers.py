"""Telling a folder's format, reading it, and accounting for its files."""

from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path

from detector.config.source import Source
from detector.data.formats import coco, course, cvat, labelme, tables, voc, yolo
from detector.data.formats.annotations import Annotation, Problem, Reading
from detector.data.formats.layout import Layout, folder_of, loose, stem
from detector.data.formats.lookup import is_mask
from detector.data.formats.partition import partition
from detector.data.images import is_image
from detector.utils.errors import UserError

READERS = {"voc": voc, "coco": coco, "yolo": yolo, "course": course, "cvat": cvat, "labelme": labelme, "csv": tables}
# People convert these to or from one of the others and keep both, so beside another format they may be mere copies.
_KEPT_BESIDE = ("cvat", "labelme", "csv")
_UNLABELLED = "an image with no annotation or no split"
_FORMATS_OF_FILES = {
    ".xml": ("voc", "cvat"),
    ".json": ("coco", "course", "labelme"),
    **dict.fromkeys((".yaml", ".yml", ".data"), ("yolo",)),
    **dict.fromkeys((".csv", ".tsv"), ("csv",)),
}


def read_folder(path: Path, source: Source) -> tuple[str, Layout, Reading]:
    """The format, the files, and the annotations in their splits."""
    if not path.exists():
        raise UserError(f"--data: {path} does not exist. Name a folder of labelled images, or `demo`.")
    possible = READERS if path.is_dir() else _FORMATS_OF_FILES.get(path.suffix.lower(), ())
    if not possible:
        raise UserError(f"--data: {path} is not a folder, or a JSON, YAML, CSV or XML file. Unpack an archive first.")
    layout = Layout(path)
    formats = [key for key in possible if source.format in ("auto", key) and READERS[key].recognises(layout)]
    if not formats:
        raise _nothing_found(path, layout, source.format)
    choice = UserError(f"--data: {path} holds {' and '.join(formats)} annotations. Choose with --format {formats[0]}.")
    if any(key not in _KEPT_BESIDE for key in formats[1:]):
        raise choice
    reading = READERS[formats[0]].read(layout, source)
    copies: dict[tuple[str, str], list[Annotation]] = defaultdict(list)
    # A table's rows can tell the splits of another format's files, even where that format was asked for.
    has_tables = formats[0] != "csv" and path.is_dir() and tables.recognises(layout)
    for key in dict.fromkeys(formats[1:] + (["csv"] if has_tables else [])):
        by_image = {each.image: each for each in reading.annotations if each.source != each.image}
        others = [each for each in READERS[key].read(layout, source).annotations if each.image]
        if key in formats and any(each.objects and each.image not in by_image for each in others):
            raise choice
        if key in formats and others:
            message = f"boxes come from the {formats[0]} files; --format {key} takes them from the {key} files instead"
            reading.problems.append(Problem(others[0].source, message))
        for each in others:
            if each.table and each.image in by_image:
                copies[each.source, each.table].append(by_image[each.image])
    reading.splits = reading.splits or partition(layout, reading, source.split_map, copies)
    return formats[0], layout, reading


def _nothing_found(path: Path, layout: Layout, wanted: str) -> UserError:
    kinds = (".json", ".yaml", ".yml", ".csv")
    tried = [file for file in layout.ending(*kinds) if not layout.parts(folder_of(file))[1:]][:3]
    return UserError(
        f"--data: found no {'' if wanted == 'auto' else wanted + ' '}annotations in {path}. Expected Pascal VOC or "
        "CVAT XML, COCO or LabelMe JSON, YOLO text, a CSV table (filename, class, xmin, ymin, xmax, ymax) or the "
        "course's JSON, in UTF-8." + (f" None of these is one: {', '.join(tried)}" if tried else "")
    )


def account(layout: Layout, reading: Reading, annotations: Iterable[Annotation]) -> dict[str, str]:
    """Every file, with why it was passed over, or "" if it was used. Images that are left out also get a note."""
    files = dict.fromkeys(layout.files, "not an image, and not an annotation of this format")
    files.update(dict.fromkeys(layout.images, _UNLABELLED))
    files.update(dict.fromkeys((each.file for each in reading.problems if each.file in files), "see its note"))
    for group, reason in ((reading.annotations, "in no split"), (_members(reading), "broken"), (annotations, "")):
        for each in group:
            files[each.source] = files[each.image] = reason
    files.update(dict.fromkeys(reading.consulted, ""))
    files.pop("", None)
    if bare := [path for path in layout.images if files[path] == _UNLABELLED]:
        labelled = {loose(stem(path)) for path, reason in files.items() if not reason and is_image(path)}
        masks = [path for path in bare if loose(stem(path)) in labelled and is_mask(path, layout)]
        files.update(dict.fromkeys(masks, "a mask"))
        if not layout.only:
            message = "left out: it has no annotation, or no split names it"
            reading.note([path for path in bare if files[path] == _UNLABELLED], message, "images")
    return files | layout.unlisted


def _members(reading: Reading) -> Iterable[Annotation]:
    return (each for members in reading.splits.values() for each in members if each.fault or not each.image)
