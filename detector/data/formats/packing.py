"""From annotations to records, with the repairs that are safe to make."""

import dataclasses
from collections.abc import Sequence

import numpy as np

from detector.data.formats.annotations import Annotation, Problem, Reading
from detector.data.images import ORIENTATIONS, UNREADABLE, read_header, upright_boxes, why_unreadable
from detector.data.records import NOTHING, UNLABELLED, Boxes, Records
from detector.utils.errors import UserError

REPEAT_NOTE = "written a second time left out"


def sound_splits(reading: Reading, with_images: bool) -> dict[str, list[Annotation]]:
    """The splits without what is broken, and with each image once. Both are added to the problems."""
    annotations = dict.fromkeys(each for members in reading.splits.values() for each in members)
    faults = [
        Problem(each.source, each.fault or each.missing or f"image {each.name!r} is missing", fatal=True)
        for each in annotations
        if each.fault or (with_images and not each.image)
    ]
    splits = {
        name: _once_each([each for each in members if not each.fault], faults)
        for name, members in reading.splits.items()
    }
    reading.problems = list(dict.fromkeys([*reading.problems, *faults]))
    return {name: members for name, members in splits.items() if members}


def _once_each(annotations: list[Annotation], problems: list[Problem]) -> list[Annotation]:
    firsts: dict[object, Annotation] = {}
    disputed = set()
    for each in annotations:
        if (first := firsts.setdefault(each.image or each, each)) is each:
            continue
        if first.source == each.source:
            first.objects = [*first.objects, *each.objects]
            problems.append(Problem(each.source, f"image {each.name!r} is listed again; its boxes are taken together"))
        elif sorted(first.objects) == sorted(each.objects):
            problems.append(Problem(each.source, f"left out: {each.id} has the same boxes in {first.source}"))
        else:
            disputed.add(first)
            message = f"{each.image} has other boxes in {first.source}; remove one, or name one file after --data"
            problems.append(Problem(each.source, message, fatal=True))
    return [each for each in firsts.values() if each not in disputed]


def pack(
    splits: dict[str, list[Annotation]],
    classes: tuple[str, ...],
    labels: dict[str, int],
    problems: list[Problem],
    with_images: bool,
    resized: str,
) -> dict[str, Records]:
    """The records of each split. What is repaired or broken is added to `problems`.

    Without images, boxes are taken just as they are written, as the formats' own scoring tools take them.
    """
    annotations = list(dict.fromkeys(each for members in splits.values() for each in members))
    headers = np.array(
        [_header(each, problems, with_images or each.fractions or resized == "scale") for each in annotations],
        np.float64,
    ).reshape(-1, 3)
    objects, regions = _objects(annotations, labels), _regions(annotations, labels)
    unplaced = _place(annotations, headers, objects, regions, resized, problems)
    objects = _without_repeats(objects, annotations, problems)
    if with_images:
        objects = objects[~np.isin(objects.image, unplaced)]
        if resized != "keep":
            _refuse_misfits(objects, annotations, headers[:, :2])
        objects = _repaired(objects, annotations, headers[:, :2], problems)
        regions = _repaired(regions, annotations, headers[:, :2], problems)
    records = Records(
        classes,
        np.array([each.id for each in annotations], str),
        np.array([each.number for each in annotations], str),
        np.array([each.image for each in annotations], str),
        headers[:, :2].round().astype(np.int64),
        objects,
        regions,
    )
    row = {annotation: index for index, annotation in enumerate(annotations)}
    rows = {name: np.array([row[each] for each in members], np.int64) for name, members in splits.items()}
    return {name: records[each[~np.isin(each, unplaced)]] for name, each in rows.items()}


def _header(annotation: Annotation, problems: list[Problem], wanted: bool) -> tuple[float, float, int]:
    if wanted and annotation.image:
        try:
            return read_header(annotation.image)
        except UNREADABLE as error:
            problems.append(Problem(annotation.image, why_unreadable(error), fatal=True))
    return (*annotation.size, 1)


def _objects(annotations: Sequence[Annotation], labels: dict[str, int]) -> Boxes:
    rows = [item for annotation in annotations for item in annotation.objects]
    image = np.repeat(np.arange(len(annotations)), [len(annotation.objects) for annotation in annotations])
    boxes = Boxes.of(image, np.array([item.box for item in rows]), np.array([labels[item.name] for item in rows]))
    return dataclasses.replace(
        boxes,
        ignored=np.array([item.difficult or item.crowd for item in rows], bool),
        crowd=np.array([item.crowd for item in rows], bool),
    )


def _regions(annotations: Sequence[Annotation], labels: dict[str, int]) -> Boxes:
    rows = [item for annotation in annotations for item in annotation.regions]
    image = np.repeat(np.arange(len(annotations)), [len(annotation.regions) for annotation in annotations])
    label = np.array([UNLABELLED if item.name is None else labels.get(item.name, NOTHING) for item in rows])
    boxes = Boxes.of(image, np.array([item.box for item in rows]), label)
    targets = np.array([item.target or item.box for item in rows], np.float64).reshape(-1, 4)
    return dataclasses.replace(boxes, target=targets)


def _place(
    annotations: Sequence[Annotation],
    headers: np.ndarray,
    objects: Boxes,
    regions: Boxes,
    resized: str,
    problems: list[Problem],
) -> list[int]:
    """Move boxes, in place, from the picture that was annotated onto the upright image.

    Returns the images for which it cannot be told where they belong.
    """
    unplaced, columns = [], ((objects.xyxy, objects), (regions.xyxy, regions), (regions.target, regions))
    for index, (annotation, (width, height, orientation)) in enumerate(zip(annotations, headers.tolist(), strict=True)):
        stated = (1, 1) if annotation.fractions else annotation.size
        if stated == (width, height) or not min(stated) > 0 or not (annotation.objects or annotation.regions):
            continue
        # Only a stated size with its sides swapped proves that the stored picture was the one annotated.
        stored = ORIENTATIONS[orientation][0] and stated == (height, width)
        if not (annotation.fractions or stored):
            problems.append(problem := _other_size(annotation, width, height, resized))
            if problem.fatal:
                unplaced.append(index)
            if resized != "scale":
                continue
        for column, owner in columns if annotation.regions else columns[:1]:
            rows = slice(*np.searchsorted(owner.image, [index, index + 1]))
            if stored:
                column[rows] = upright_boxes(column[rows], orientation, width, height)
            else:
                # Label files keep about six decimals, so finer digits are noise.
                column[rows] = (column[rows] * ((width / stated[0], height / stated[1]) * 2)).round(2)
    return unplaced


def _other_size(annotation: Annotation, width: float, height: float, resized: str) -> Problem:
    stated = annotation.size
    sizes = f"{annotation.id}: the stated size is {stated[0]:g}x{stated[1]:g} but the image is {width:g}x{height:g}"
    if resized == "scale":
        return Problem(annotation.source, f"{sizes}; boxes are scaled to it")
    right, bottom = (max((item.box[side] for item in annotation.objects), default=0) for side in (2, 3))
    fits_only_image = (right > stated[0] + 2 or bottom > stated[1] + 2) and right <= width + 1 and bottom <= height + 1
    if resized == "keep" or fits_only_image or max(abs(stated[0] - width), abs(stated[1] - height)) <= 1:
        return Problem(annotation.source, f"{sizes}; boxes are taken as written")
    advice = "Pass --resized scale if it was resized after labelling, or --resized keep if the boxes fit it as they are"
    return Problem(annotation.source, f"{sizes}. {advice}", fatal=True)


def _without_repeats(objects: Boxes, annotations: Sequence[Annotation], problems: list[Problem]) -> Boxes:
    # Sorting whole rows is slow, so only those whose mixed numbers collide are compared.
    mixed = objects.xyxy @ np.sqrt([2, 3, 5, 7]) + objects.image * 1e5
    order = np.argsort(mixed)
    close = np.flatnonzero(np.diff(mixed[order]) < 1e-4)
    suspects = np.union1d(order[close], order[close + 1])
    columns = (objects.image, objects.xyxy, objects.label, objects.ignored, objects.crowd)
    firsts = np.unique(np.column_stack([column[suspects] for column in columns]), axis=0, return_index=True)[1]
    repeated = np.zeros(len(objects), bool)
    repeated[np.delete(suspects, firsts)] = True
    problems += _counted(objects.image[repeated], annotations, REPEAT_NOTE)
    return objects[~repeated]


def _refuse_misfits(objects: Boxes, annotations: Sequence[Annotation], sizes: np.ndarray) -> None:
    """Clipping repairs a careless drag. Where most boxes need it, they are in other units or for other pictures."""
    limits = np.where(sizes > 0, sizes, np.inf)[objects.image]
    misfits = (objects.xyxy[:, 2:] > 1.1 * limits).any(axis=1) | (objects.xyxy[:, 2:] <= 1).all(axis=1)
    if misfits.sum() >= max(4, len(objects) / 2):
        raise UserError(
            f"{annotations[objects.image[misfits][0]].source}: {misfits.sum()} of the data's {len(objects)} boxes "
            "reach far beyond their images or lie within the first pixel, so they are in other units or were drawn on "
            "other pictures. Correct them, or pass --resized keep to clip them."
        )


def _repaired(objects: Boxes, annotations: Sequence[Annotation], sizes: np.ndarray, problems: list[Problem]) -> Boxes:
    limits = np.tile(np.where(sizes > 0, sizes, np.inf)[objects.image], 2)
    clipped = objects.xyxy.clip(0, limits)
    # VOC's xmin = xmax is one pixel wide: a stray click.
    empty = (clipped[:, 2:] - clipped[:, :2] <= 1).any(axis=1)
    # Tools that write VOC files with 0-based pixels overshoot by one, which is not worth a line.
    over = (np.abs(clipped - objects.xyxy) > 1).any(axis=1) & ~empty
    problems += _counted(objects.image[empty], annotations, "with no area inside the image left out")
    problems += _counted(objects.image[over], annotations, "over the image's edge clipped")
    return dataclasses.replace(objects, xyxy=clipped, target=objects.target.clip(0, limits))[~empty]


def _counted(images: np.ndarray, annotations: Sequence[Annotation], message: str) -> list[Problem]:
    return [
        Problem(annotations[at].source, f"{annotations[at].id}: {count} {'box' if count == 1 else 'boxes'} {message}")
        for at, count in zip(*np.unique(images, return_counts=True), strict=True)
    ]
