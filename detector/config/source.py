"""The settings that say where the data is and how to read it."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True, kw_only=True)
class Source:
    """Where the labelled images are."""

    data: tuple[str, ...] = ()
    """A folder or annotation file, `demo`, `voc2007` or `voc2012`. Several are combined."""
    format: Literal["auto", "voc", "coco", "yolo", "course"] = "auto"
    """Needed only where a folder holds more than one format."""
    skip_broken: bool = False
    """Leave out images and annotation files that cannot be read, and list them."""
