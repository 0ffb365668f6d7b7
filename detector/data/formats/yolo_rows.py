"""The rows of YOLO label files: boxes, polygons and oriented boxes, and boxes with keypoints, scores or track ids."""

import math
from collections.abc import Mapping

from detector.data.formats.annotations import Object
from detector.data.formats.shapes import around, centred
from detector.utils.errors import UserError

_FRACTION_LIMIT = 2  # a coordinate beyond this is in pixels, not slightly over the edge

Row = tuple[int, int, list[float]]  # line, class and the numbers after it


def parse_rows(text: str) -> list[Row]:
    rows = []
    for number, line in enumerate(text.splitlines(), 1):
        if not (fields := line.partition("#")[0].split()):
            continue
        try:
            label, *values = map(float, fields)
        except ValueError:
            label, values = math.nan, []
        if not (label.is_integer() and math.isfinite(sum(values)) and len(values) >= 4):
            raise ValueError(
                f"line {number} is not `CLASS X Y WIDTH HEIGHT` or `CLASS X1 Y1 X2 Y2 ...`, "
                f"with spaces and decimal points: {line[:60]!r}"
            )
        rows.append((number, int(label), values))
    return rows


def kind_of_rows(files: Mapping[str, list[Row]]) -> str:
    """`boxes` or `polygons`, for a set that does not say. One row cannot tell, but all of them together mostly can."""
    long = [(path, values) for path, rows in files.items() for *_, values in rows if len(values) > 4]
    rows = [values for _, values in long]
    if rows and _are_no_outlines(rows):
        return "boxes"
    if len(set(map(len, rows))) != 1:
        return "polygons"
    path, length = long[0][0], len(rows[0])
    if length == 5:
        if all(values[4].is_integer() or 0 <= values[4] <= 1 for values in rows):
            return "boxes"
        raise UserError(
            f"{path}: the number after each box is no score or track id. If it is an angle, write the four corners "
            "instead. If it does not matter, pass --yolo-rows boxes."
        )
    has_id = length == 6 and any(all(values[at].is_integer() for values in rows) for at in (4, 5))
    if has_id and all(values[5].is_integer() for values in rows) and any(values[5] for values in rows):
        return "boxes"  # with a score and a track id
    if _visibilities(rows) <= {0, 1} and length % 3 and all(_holds_its_points(row, 3) for row in rows):
        return "boxes"
    hold_points = any(sum(_holds_its_points(row, step) for row in rows) >= 0.9 * len(rows) for step in (2, 3))
    # Keypoints may lie off their box. But so many outlines, all of one length, do not each start with a box by chance.
    if (len(rows) > 1 and (hold_points or has_id)) or (len(rows) >= 20 and all(map(_starts_with_box, rows))):
        raise UserError(
            f"{path}: its rows could be polygons, or boxes followed by keypoints. "
            "Say which with --yolo-rows polygons or --yolo-rows boxes, or give `kpt_shape` in the YAML file."
        )
    return "polygons"


def _visibilities(rows: list[list[float]]) -> set[float]:
    return {value for values in rows for value in values[6::3]}


def _are_no_outlines(rows: list[list[float]]) -> bool:
    """Whether numbers that cannot be fractions follow the boxes: track ids, or keypoints' visibilities of 2."""
    if any(max(values[:4]) > _FRACTION_LIMIT for values in rows):
        return False
    if all(len(values) <= 6 for values in rows):
        return any(value >= 2 and value.is_integer() for values in rows for value in values[4:])
    return all(len(values) % 3 for values in rows) and {2} <= _visibilities(rows) <= {0, 1, 2}


def _starts_with_box(values: list[float]) -> bool:
    x0, y0, x1, y1 = centred(*values[:4])
    is_oriented_box = len(values) in (8, 9) and all(
        abs(values[at] + values[at + 4] - values[at + 2] - values[at + 6]) < 0.01 for at in (0, 1)
    )
    return min(x0, y0, 1 - x1, 1 - y1) > -0.02 and not is_oriented_box


def _holds_its_points(values: list[float], step: int) -> bool:
    """Whether the first four numbers make a box in the image, and the rest are points on it."""
    x0, y0, x1, y1 = centred(*values[:4])
    points = [point for point in zip(values[4::step], values[5::step], strict=False) if max(point) > 0]
    return (
        (len(values) - 4) % step < 2
        and _starts_with_box(values)
        and all(x0 - 0.02 <= x <= x1 + 0.02 and y0 - 0.02 <= y <= y1 + 0.02 for x, y in points)
    )


def row_objects(rows: list[Row], names: dict[int, str], kind: str) -> list[Object]:
    objects = []
    for number, label, values in rows:
        if label < 0 or (names and label not in names):
            raise ValueError(
                f"line {number} has class {label}, "
                f"but the names go from {min(names, default=0)} to {max(names, default=0)}"
            )
        is_box = kind == "boxes" or len(values) < 6
        if not is_box and len(values) % 2 and not values[-1].is_integer():  # a whole number is a track id
            raise ValueError(
                f"line {number} has an odd count of coordinates; if a box comes first, pass --yolo-rows boxes"
            )
        values = values[: 4 if is_box else len(values) // 2 * 2]
        if max(values) > _FRACTION_LIMIT:
            raise ValueError(
                f"line {number} has {max(values):g}, but YOLO coordinates are fractions of the image, from 0 to 1"
            )
        objects.append(Object(names[label] if names else str(label), centred(*values) if is_box else around(values)))
    return objects
