"""CSV tables with a row for each box: TensorFlow's, Roboflow's, VoTT's, makesense's and keras-retinanet's."""

import csv
import io
import os
import re
from itertools import islice, takewhile
from typing import Any, NamedTuple

from detector.config.source import Source
from detector.data.formats.annotations import Annotation, Object, Problem, Reading
from detector.data.formats.layout import Layout, folder_of, image_stem, stem
from detector.data.formats.lookup import find_images
from detector.data.formats.shapes import around, finite
from detector.data.images import is_image
from detector.utils.files import MAX_LARGE_FILE_BYTES, beginning, read_text

_CORNERS, _EXTENT = ("xmin", "ymin", "xmax", "ymax"), ("bbox_x", "bbox_y", "bbox_width", "bbox_height")
# Each column's headings in lower case and without punctuation, the surest first.
_HEADINGS = {
    "image": "imagepath filepath filename imagename imagefile image imgpath imgname img file path imageid frame",
    "class": "classname labelname categoryname class label category classes labels type name classid categoryid",
    "xmin": "xmin x1 left xtl",
    "ymin": "ymin y1 top ytl",
    "xmax": "xmax x2 right xbr",
    "ymax": "ymax y2 bottom ybr",
    "width": "imagewidth imgwidth width",
    "height": "imageheight imgheight height",
    "split": "split subset set",
    "difficult": "difficult",
    "score": "score",
    **{name: name.replace("_", "") for name in _EXTENT},
}
_FROM_ZERO = dict(zip(("x0", "y0", "x1", "y1"), _CORNERS, strict=True))
_NUMBER = re.compile(r"\s*-?\d+([.,]\d*)?([eE][-+]?\d+)?\s*")


class _Shape(NamedTuple):
    delimiter: str
    first_row: int
    columns: dict[str, int]
    width: int


def _rows(text: str, delimiter: str) -> Any:
    return csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True)


def _shape(path: str) -> _Shape | None:
    """None for a table of something else, such as metrics or scored detections."""
    text = beginning(path).decode("utf-8-sig", "replace")
    for delimiter in ",;\t":
        for number, row in islice((each for each in enumerate(_rows(text, delimiter)) if each[1]), 200):
            headings = [re.sub(r"[\W_]", "", cell.lower()) for cell in row]
            if {"x0", "y0"} <= {*headings}:
                headings = [_FROM_ZERO.get(heading, heading) for heading in headings]
            if "name" in headings and {"class", "label"} & {*headings}:
                headings[headings.index("name")] = "frame"  # the image, unless a surer heading is there
            columns = {
                column: headings.index(found[0])
                for column, names in _HEADINGS.items()
                if (found := [name for name in names.split() if name in headings])
            }
            if {*_CORNERS} <= columns.keys() or {*_EXTENT} <= columns.keys():
                return None if "score" in columns else _Shape(delimiter, number + 1, columns, len(row))
            row = row if row[-1] else row[:-1]  # after a last separator
            if len(row) in (6, 8) and all(map(_NUMBER.fullmatch, row[1:5])):
                order = ("image", *_CORNERS, "class") if is_image(row[0].strip()) else ("class", *_EXTENT, "image")
                if is_image(row[order.index("image")].strip()):
                    columns = dict(zip((*order, "width", "height"), range(len(row)), strict=False))
                    above = list(takewhile(_names_no_image, _rows(text, delimiter)))
                    # Titles may come first. Other headings, such as x, y, w, h, may mean anything.
                    is_headed = any(sum(map(bool, each)) > 4 for each in above)
                    return _Shape(delimiter, len(above), {} if is_headed else columns, len(row))
    return None


def _names_no_image(row: list[str]) -> bool:
    return not any(is_image(cell.strip()) for cell in row)


def files(layout: Layout) -> dict[str, _Shape]:
    return {path: shape for path in layout.ending(".csv", ".tsv") if (shape := _shape(path))}


def recognises(layout: Layout) -> bool:
    return bool(files(layout))


def read(layout: Layout, source: Source) -> Reading:
    reading = Reading()
    for path, shape in files(layout).items():
        with reading.table(path, stem(path)):
            try:
                annotations = _annotations(path, shape)
            except csv.Error as error:
                raise ValueError(f"it is not valid CSV: {error}") from None
            if 0 < max((value for each in annotations for item in each.objects for value in item.box), default=0) <= 1:
                reading.problems.append(
                    Problem(path, "no corner is above 1, so all are taken as fractions of the image")
                )
                for each in annotations:
                    each.fractions = True
            reading.annotations += annotations
    find_images(layout, reading.annotations)
    for path in layout.ending("_annotations.csv"):
        reading.annotations += _empty_images(path, layout, reading)
    return reading


def _empty_images(path: str, layout: Layout, reading: Reading) -> list[Annotation]:
    """Roboflow writes an empty line, with no name, for each image that has no object."""
    used = {each.image for each in reading.annotations}
    others = [image for image in layout.images if folder_of(image) == folder_of(path) and image not in used]
    if not others or any(each.fault or not each.image for each in reading.annotations if each.source == path):
        return []
    empty_lines = read_text(path, MAX_LARGE_FILE_BYTES).splitlines().count("")
    if not empty_lines or len(others) - empty_lines not in (0, 1):  # the last line has no end
        return []
    return [Annotation(path, stem(image), os.path.basename(image), table=stem(path), image=image) for image in others]


def _annotations(path: str, shape: _Shape) -> list[Annotation]:
    if not shape.columns:
        raise ValueError(
            f"its headings do not say what the numbers are. Head them {', '.join(_CORNERS)} for two corners, "
            f"or {', '.join(_EXTENT)} for the top left corner and a size"
        )
    if absent := [column for column in ("image", "class") if column not in shape.columns]:
        raise ValueError(f"it has no column for the {absent[0]}; head one `{absent[0]}`")
    rows = _rows(read_text(path, MAX_LARGE_FILE_BYTES), shape.delimiter)
    images: dict[tuple[str, str], tuple[Annotation, list[Object]]] = {}
    header = list(islice(rows, shape.first_row))[-1:]  # tables that were joined repeat it
    for row in rows:
        if not "".join(row).strip() or row in header:
            continue
        cells = {column: row[at].strip() if at < len(row) else "" for column, at in shape.columns.items()}
        name, subset = key = cells["image"], cells.get("split", "")
        if key not in images:
            objects: list[Object] = []
            table = subset or stem(path)
            images[key] = Annotation(path, image_stem(name), name, objects=objects, table=table, subset=subset), objects
        annotation, objects = images[key]
        try:
            if "".join(row[shape.width :]).strip():
                raise ValueError(f"it has {len(row)} cells, not {shape.width}; put quotes around text with commas")
            objects += _object(cells, annotation)
        except ValueError as error:
            annotation.fault = annotation.fault or f"line {rows.line_num}: {error}"
    return [annotation for annotation, _ in images.values()]


def _object(cells: dict[str, str], annotation: Annotation) -> list[Object]:
    """Nothing for a row that only names an image, which is how these tables list an empty one."""
    keys = _CORNERS if all(key in cells for key in _CORNERS) else _EXTENT
    if not cells["image"]:
        raise ValueError("it names no image")
    if not any(cells[key] for key in (*keys, "class")):
        return []
    if not cells["class"]:
        raise ValueError("it names no class")
    x0, y0, x1, y1 = (finite(cells[key], key) for key in keys)
    box = around((x0, y0, x1, y1) if keys == _CORNERS else (x0, y0, x0 + x1, y0 + y1))
    size = (finite(cells.get("width") or "0", "width"), finite(cells.get("height") or "0", "height"))
    # Some tables give the box's own size under these headings.
    if abs(size[0] - (box[2] - box[0])) > 1 or abs(size[1] - (box[3] - box[1])) > 1:
        annotation.size = size
    return [Object(cells["class"], box, cells.get("difficult", "").lower() in ("1", "true"))]
