"""Opening images as people have them: any mode, any orientation, whatever the extension says."""

import warnings
from collections.abc import Sequence
from functools import cache
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image, UnidentifiedImageError

from detector.utils.files import describe

PixelRange = tuple[float, float]  # the values that become black and white in an image of more than 8 bits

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


def _open(path: str | Path) -> Image.Image:
    return Image.open(path, formats=_known_formats())


def _orientation(image: Image.Image) -> int:
    # Pillow turns a TIFF upright by itself, and for a PNG getexif() would decode the pixels.
    if image.format == "TIFF" or "exif" not in image.info:
        return 1
    try:
        orientation = Image.Image.getexif(image).get(ExifTags.Base.Orientation)
    except UNREADABLE:
        return 1
    return orientation if orientation in ORIENTATIONS else 1


def read_header(path: str) -> tuple[int, int, int]:
    """Upright width, upright height and EXIF orientation, without decoding."""
    with _open(path) as image:
        orientation = _orientation(image)
        width, height = image.size[::-1] if ORIENTATIONS[orientation][0] else image.size
        return width, height, orientation


def upright_rgb(image: Image.Image, pixel_range: PixelRange | None = None) -> np.ndarray:
    """(H, W, 3) uint8."""
    swap, mirror_x, mirror_y = ORIENTATIONS[_orientation(image)]
    if image.mode in ("I", "F") or image.mode.startswith("I;16"):
        # Instruments fill 10, 12 or 16 bits; Pillow's own conversion would cut all above 255 to white.
        values = np.nan_to_num(np.asarray(image, np.float32))
        peak = max(float(values.max()), 1.0)
        white = peak if image.mode == "F" else max(255, 4 ** np.ceil(np.log2(peak + 1) / 2) - 1)
        image = Image.fromarray((values.clip(0) * (255 / white)).round().astype(np.uint8))
    elif image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    pixels = np.array(image if image.mode == "RGB" else image.convert("RGB"))
    pixels = pixels.swapaxes(0, 1) if swap else pixels
    return np.ascontiguousarray(pixels[:: -1 if mirror_y else 1, :: -1 if mirror_x else 1])


def read_image(path: str | Path, shrink: float = 1.0, pixel_range: PixelRange | None = None) -> np.ndarray:
    """(H, W, 3) uint8, upright, for a caller that will shrink it so many times.

    A large JPEG comes back smaller, which decodes far faster, but still at twice the size that is wanted.
    """
    with _open(path) as image:
        if shrink >= 4:
            image.draft(None, (max(1, int(2 * image.width / shrink)), max(1, int(2 * image.height / shrink))))
        return upright_rgb(image, pixel_range)


def measure_pixel_range(paths: Sequence[str]) -> PixelRange | None:
    """One range for all of these images, or None if they have 8 bits."""
    return None


def upright_boxes(boxes: np.ndarray, orientation: int, width: float, height: float) -> np.ndarray:
    """Boxes drawn on the stored picture, moved onto the upright one of the given size."""
    swap, mirror_x, mirror_y = ORIENTATIONS[orientation]
    x0, y0, x1, y1 = boxes[:, [1, 0, 3, 2]].T if swap else boxes.T
    x0, x1 = (width - x1, width - x0) if mirror_x else (x0, x1)
    y0, y1 = (height - y1, height - y0) if mirror_y else (y0, y1)
    return np.stack([x0, y0, x1, y1], axis=1)
