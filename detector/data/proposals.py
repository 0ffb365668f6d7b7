"""Regions that are not learned: from a file, or from selective search."""

import ctypes
import io
import json
import threading
from pathlib import Path

import numpy as np
from PIL import Image

from detector.data.formats.course import regions_of_entry
from detector.data.formats.layout import image_stem, loose
from detector.data.records import Boxes, areas
from detector.utils.errors import UserError
from detector.utils.files import MAX_LARGE_FILE_BYTES, parse_file, write_file

_SEARCH_SIDE = 256  # the image's longer side while it is searched: time grows faster than its pixels
_LEAST_SIDE = 12
_MOST_KEPT = 2000
_one_at_a_time = threading.Lock()


def selective_search(pixels: np.ndarray, size: tuple[int, int]) -> np.ndarray:
    """(R, 4) whole-pixel regions of an image of `size`, likeliest first."""
    try:
        from cv2 import ximgproc
    except ImportError:
        raise UserError(
            'Selective search needs OpenCV. In the project\'s folder: pip install ".[selective-search]"'
        ) from None
    small = Image.fromarray(pixels)
    small.thumbnail((_SEARCH_SIDE, _SEARCH_SIDE), Image.Resampling.BILINEAR)
    search = ximgproc.segmentation.createSelectiveSearchSegmentation()
    search.setBaseImage(np.ascontiguousarray(np.asarray(small)[..., ::-1]))
    search.switchToSelectiveSearchFast()
    with _one_at_a_time:
        ctypes.CDLL(None).srand(0)  # OpenCV ranks regions with C's rand()
        found = np.array(search.process(), float).reshape(-1, 4)
    found = found[(found[:, 2:] >= min(_LEAST_SIDE, *small.size)).all(axis=1)][:_MOST_KEPT]
    corners = np.concatenate([found[:, :2], found[:, :2] + found[:, 2:]], axis=1)
    return (corners * np.tile(np.divide(size, small.size), 2)).round()


class SearchCache:
    """Selective search's regions, kept by image content."""

    def __init__(self, cache: Path, pixel_range: tuple[float, float] | None) -> None:
        self.folder = cache / "selective-search-1" / ("{:g}-{:g}".format(*pixel_range) if pixel_range else "")

    def path(self, digest: str) -> Path:
        return self.folder / f"{digest}.npy"

    def write(self, digest: str, regions: np.ndarray) -> None:
        np.save(content := io.BytesIO(), regions.astype(np.int32))
        write_file(self.path(digest), content.getvalue())

    def read(self, digest: str) -> np.ndarray:
        return np.load(self.path(digest)).astype(float)


class ProposalFile:
    """JSON that maps each image's file name to a list of `[x0, y0, x1, y1]`, or to an entry of the course's format."""

    def __init__(self, path: str) -> None:
        self.path = path
        self._boxes = parse_file(path, self._parse, MAX_LARGE_FILE_BYTES)

    @staticmethod
    def _parse(text: str) -> dict[str, np.ndarray]:
        entries = json.loads(text)
        if not isinstance(entries, dict):
            raise ValueError('proposals are written as {"IMAGE": [[x0, y0, x1, y1], ...]}')
        return {
            loose(image_stem(name)): np.array(regions_of_entry(name, entry)).reshape(-1, 4)
            for name, entry in entries.items()
        }

    def of(self, image: str) -> np.ndarray:
        if (boxes := self._boxes.get(loose(image_stem(image)))) is None:
            raise UserError(f"{self.path} has no proposals for {image}.")
        return boxes


def as_regions(per_image: list[np.ndarray]) -> Boxes:
    regions = Boxes.of(
        np.repeat(np.arange(len(per_image)), list(map(len, per_image))), np.concatenate([np.zeros((0, 4)), *per_image])
    )
    return regions[areas(regions.xyxy) > 0]
