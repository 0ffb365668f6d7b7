"""The settings that say where the data is and how to read it."""

from dataclasses import dataclass
from typing import Literal

from detector.config.code import WithCode
from detector.config.fields import setting


@dataclass(frozen=True, kw_only=True)
class Source(WithCode):
    """Where the labelled images are."""

    data: tuple[str, ...] = setting((), code=True)
    """A folder or annotation file, `demo`, `voc2007`, `voc2012` or your own FILE.py:function. Several are combined."""
    format: Literal["auto", "voc", "coco", "yolo", "csv", "labelme", "cvat", "course"] = "auto"
    """Needed only where a folder holds more than one format."""
    split_map: tuple[str, ...] = ()
    """Which split a folder, list or file is, as in `eval=val extra=train old=skip`."""
    resized: Literal["ask", "scale", "keep"] = "ask"
    """Where an image has not the size that its annotation states: scale the boxes to it, or keep them as written."""
    coco_boxes: Literal["auto", "sizes", "corners"] = "auto"
    """Whether a COCO bbox ends in a width and height, as it should, or in a second corner."""
    yolo_rows: Literal["auto", "boxes", "polygons"] = "auto"
    """Whether long YOLO rows are boxes followed by other numbers, such as keypoints, or polygons."""
    skip_broken: bool = False
    """Leave out images and annotation files that cannot be read, and list them."""
