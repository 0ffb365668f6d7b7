"""Opening images as people have them: any mode, any orientation, whatever the extension says."""

import io
import os
import re
import warnings
import zlib
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
from PIL import ExifTags, Image, UnidentifiedImageError

from detector.data.deep_images import PixelRange as PixelRange
from detector.data.deep_images import common_range, deep_values, is_deep, is_deep_colour, robust_extremes, to_8_bits
from detector.utils.files import describe

MAX_PIXELS = 178_000_000  # where Pillow itself refuses
SUFFIXES = (".jpg", ".jpeg", ".png", ".webp", ".bmp", ".tif", ".tiff", ".gif", ".ppm", ".pgm", ".jfif", ".avif")
_FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "TIFF", "GIF", "PPM", "AVIF")  # not EPS, which Pillow hands to Ghostscript
UNREADABLE = (OSError, ValueError, SyntaxError, EOFError, Image.DecompressionBombError)

# EXIF orientation -> (swap x and y, then mirror x, then mirror y) makes the stored picture upright.
ORIENTATIONS = {
    1: (False, False, False),
    2: (False, True, False),
    3: (False, True, True),
    4: (False, False, True),
    5: (True, False, False),
    6: (True, True, False),
    7: (True, True, True),
    8: (True, False, True),
}

# What `measure_pixel_range` looks at, for each file extension.
_DEEP_SUFFIXES = (".png", ".tif", ".tiff", ".ppm", ".pgm")
_SAMPLED_HEADERS, _SAMPLED_OTHER_HEADERS = 1000, 16  # a .jpg is deep only if it is misnamed
_SAMPLED_IMAGES, _SAMPLED_PIXELS = 64, 250_000_000

# The header of a JPEG's scan of one component, the first, with any tables, up to coefficient 63 and down to bit 0.
_LAST_LUMA_SCAN = re.compile(rb"\xff\xda\x00\x08\x01[\x00\x01RC]..\x3f[\x00\x10]", re.DOTALL)

# For the whole process, because images are read in threads and `warnings.catch_warnings` is not thread-safe.
warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)
warnings.filterwarnings("ignore", category=UserWarning, module=r"PIL\.")  # damaged EXIF: the picture is taken as stored


def is_image(name: str) -> bool:
    return name.lower().endswith(SUFFIXES)


def why_unreadable(error: Exception) -> str:
    if isinstance(error, UnidentifiedImageError):
        return "it is not an image of a known kind"
    if isinstance(error, Image.DecompressionBombError):
        return f"it has more than the limit of {MAX_PIXELS:,} pixels"
    return describe(error)


@cache
def _known_formats() -> list[str]:
    Image.init()
    return [name for name in _FORMATS if name in Image.OPEN]


@contextmanager
def _open(path: str | Path) -> Iterator[Image.Image]:
    # Given a name, some releases of Pillow map an uncompressed TIFF into memory and scramble it if it is on its side.
    with open(path, "rb") as file, Image.open(file, formats=_known_formats()) as image:
        yield image


def _orientation(image: Image.Image) -> int:
    if image.format != "TIFF" and "exif" not in image.info:
        return 1
    try:
        orientation = Image.Image.getexif(image).get(ExifTags.Base.Orientation)  # a PNG's own would decode the pixels
    except UNREADABLE:
        return 1
    return orientation if orientation in ORIENTATIONS else 1


def _stored_size(image: Any) -> tuple[int, int]:
    if image.format == "TIFF":  # whose `size` is the upright one in some releases of Pillow
        return image.tag_v2.get(ExifTags.Base.ImageWidth, 0), image.tag_v2.get(ExifTags.Base.ImageLength, 0)
    return image.size


def _require_one_frame(image: Any) -> None:
    # A phone's MPO is a JPEG with a preview, a depth map or a gain map behind it.
    if image.format == "MPO" or not getattr(image, "is_animated", False):
        return
    frames = _tiff_frames(image) if image.format == "TIFF" else image.n_frames
    if frames > 1:
        raise ValueError(f"it has {frames} frames; save each frame that you want as an image of its own")


def _tiff_frames(image: Any) -> int:
    """How many pages are pictures of their own, and not thumbnails, pyramid levels or masks of the first."""
    current, pages = image.tell(), []
    for page in range(image.n_frames):
        with suppress(SyntaxError, TypeError):  # Pillow cannot decode this kind of page, but has read its tags
            image.seek(page)
        is_marked = image.tag_v2.get(ExifTags.Base.NewSubfileType, 0) & 0b101  # as reduced, or as a mask
        pages.append((*_stored_size(image), is_marked))
    image.seek(current)
    full_width, full_height, _ = pages[0]

    def is_reduced(width: int, height: int) -> bool:
        has_same_shape = abs(width * full_height - height * full_width) <= full_width + full_height
        is_level = has_same_shape and 2 * width <= full_width + 1
        return is_level or max(width, height) <= min(256, max(full_width, full_height) / 4)

    return 1 + sum(not (is_marked or is_reduced(width, height)) for width, height, is_marked in pages[1:])


def read_header(path: str) -> tuple[int, int, int]:
    """Upright width, upright height and EXIF orientation, without decoding."""
    with _open(path) as image:
        _require_one_frame(image)
        orientation, size = _orientation(image), _stored_size(image)
        width, height = size[::-1] if ORIENTATIONS[orientation][0] else size
        return width, height, orientation


def upright_rgb(image: Image.Image, pixel_range: PixelRange | None = None) -> np.ndarray:
    """(H, W, 3) uint8."""
    _require_one_frame(image)
    # Pillow turns a TIFF upright as it decodes.
    swap, mirror_x, mirror_y = ORIENTATIONS[1 if image.format == "TIFF" else _orientation(image)]
    if is_deep(image):
        image = Image.fromarray(to_8_bits(deep_values(image), pixel_range))
    if image.has_transparency_data:
        image.load()  # a TIFF's size may change with it
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    pixels = np.array(image if image.mode == "RGB" else image.convert("RGB"))
    pixels = pixels.swapaxes(0, 1) if swap else pixels
    return np.ascontiguousarray(pixels[:: -1 if mirror_y else 1, :: -1 if mirror_x else 1])


def array_rgb(array: np.ndarray, pixel_range: PixelRange | None = None) -> np.ndarray:
    """(H, W, 3) uint8 from (H, W) or (H, W, 3 or 4) values, as an image file that holds them would give."""
    return upright_rgb(Image.fromarray(array if array.dtype == np.uint8 else to_8_bits(array, pixel_range)))


def read_image(path: str | Path, shrink: float = 1.0, pixel_range: PixelRange | None = None) -> np.ndarray:
    """(H, W, 3) uint8, upright, for a caller that will shrink it so many times.

    A large JPEG comes back smaller, which decodes far faster, but still at twice the size that is wanted.
    """
    with _open(path) as image:
        return _decode(image, path, shrink, pixel_range)[0]


def check_image(path: str | Path) -> tuple[bool, bool]:
    """Raise if the image does not decode. Returns whether it is a JPEG that ends early, and whether deep colour."""
    with _open(path) as image:
        deep_colour = is_deep_colour(image)
        return _decode(image, path, shrink=16)[1], deep_colour


def _decode(
    image: Image.Image, path: str | Path, shrink: float, pixel_range: PixelRange | None = None
) -> tuple[np.ndarray, bool]:
    """The pixels, and whether the file ends early."""

    def pixels(image: Image.Image) -> np.ndarray:
        if shrink >= 4:
            image.draft(None, (max(1, int(2 * image.width / shrink)), max(1, int(2 * image.height / shrink))))
        return upright_rgb(image, pixel_range)

    try:
        return pixels(image), False
    except OSError as error:
        if image.format not in ("JPEG", "MPO") or "truncated" not in str(error):
            raise
    ended = _ended(Path(path).read_bytes())
    if not _is_nearly_whole(ended):
        raise OSError("image file is truncated, and a good part of the picture is missing")
    return pixels(Image.open(io.BytesIO(ended), formats=["JPEG"])), True


def _ended(jpeg: bytes) -> bytes:
    """With an end marker, at which the decoder fills what is left with grey."""
    last = max(jpeg.rfind(b"\xff\xc4"), jpeg.rfind(b"\xff\xda"))  # a scan's tables or its header, then their length
    is_cut = last + max(4, 2 + int.from_bytes(jpeg[last + 2 : last + 4])) > len(jpeg)
    return (jpeg[:last] if is_cut else jpeg) + b"\xff\xd9"


def _is_nearly_whole(jpeg: bytes) -> bool:
    image = Image.open(io.BytesIO(jpeg), formats=["JPEG"])
    if image.info.get("progressive"):
        # Each scan sharpens the whole picture, so it is all there once the last scan of its brightness has begun.
        return bool(_LAST_LUMA_SCAN.search(jpeg))
    area = image.width * image.height
    image.draft("L", (1, 1))
    is_grey = (np.abs(np.atleast_3d(image).astype(int) - 128) <= 1).all(axis=2)  # type: ignore[call-overload]
    missing = np.logical_and.accumulate(is_grey[::-1]).mean()
    # A few dozen bytes can hold 16 plain blocks of 16 x 16 pixels, which is much of a small picture.
    return missing <= max(0.02, min(16**3 / area, 0.25))


def measure_pixel_range(paths: Sequence[str]) -> PixelRange | None:
    """One range for the images of more than 8 bits among these, or None if a sample of the headers shows none.

    Each file extension is sampled apart, so that a few TIFFs among many JPEGs are found.
    """
    by_suffix = defaultdict(list)
    for path in paths:
        by_suffix[path[path.rfind(".") :].lower() if is_image(path) else ""].append(path)
    extremes = []
    for suffix, group in by_suffix.items():
        group.sort(key=lambda path: (zlib.crc32(os.fsencode(path.rpartition(os.sep)[2])), path))  # shuffled by name
        extremes += _extremes(group[: _SAMPLED_HEADERS if suffix in _DEEP_SUFFIXES else _SAMPLED_OTHER_HEADERS])
    return common_range(extremes) if extremes else None


def _extremes(paths: Sequence[str]) -> list[PixelRange]:
    """Of the first deep images. Those that do not decode are reported when the images are checked."""
    found, pixels = [], 0
    for path in paths:
        with suppress(*UNREADABLE), _open(path) as image:
            if is_deep(image) and (extremes := robust_extremes(deep_values(image))):
                found.append(extremes)
                pixels += image.width * image.height
        if len(found) == _SAMPLED_IMAGES or pixels >= _SAMPLED_PIXELS:
            break
    return found


def upright_boxes(boxes: np.ndarray, orientation: int, width: float, height: float) -> np.ndarray:
    """Boxes drawn on the stored picture, moved onto the upright one of the given size."""
    swap, mirror_x, mirror_y = ORIENTATIONS[orientation]
    x0, y0, x1, y1 = boxes[:, [1, 0, 3, 2]].T if swap else boxes.T
    x0, x1 = (width - x1, width - x0) if mirror_x else (x0, x1)
    y0, y1 = (height - y1, height - y0) if mirror_y else (y0, y1)
    return np.stack([x0, y0, x1, y1], axis=1)
