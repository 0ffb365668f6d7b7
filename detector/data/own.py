"""The user's own data: a function's samples, or a torch Dataset's."""

import hashlib
import io
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
from PIL import Image

from detector.config.code import Code
from detector.data.formats.annotations import Annotation, Object, Reading
from detector.data.formats.layout import split_name
from detector.utils.errors import UserError
from detector.utils.files import MAX_LARGE_FILE_BYTES, parse_file, write_file

LISTING_SUFFIX = ".samples"
_SAMPLE = 'A sample is (image, {"boxes": rows of x0, y0, x1, y1 in pixels, "labels": a name or number for each}).'


class _Sample(msgspec.Struct):
    image: bytes  # its path
    objects: list[Object]


class _Listing(msgspec.Struct):
    classes: dict[int, str]  # those that the samples give by number
    splits: dict[str, list[_Sample]]


def read_function(code: Code, cache: Path) -> Reading:
    from detector.runtime.seeding import seeded

    function = code.load()
    try:
        with seeded(0):  # each process that calls it must get the same data
            return _reading(_listed(function(), code.spec, cache), code.spec)
    except UserError:
        raise
    except Exception as error:
        raise code.failure(error, "failed") from None


def write_listing(data: Any, cache: Path) -> Path:
    """A file that lets other ranks and commands read samples that exist only in this process."""
    from detector.runtime.seeding import seeded

    with seeded(0):
        content = msgspec.json.encode(_listed(data, "data", cache))
    path = cache / "data" / "own" / f"{hashlib.sha256(content).hexdigest()[:20]}{LISTING_SUFFIX}"
    if not path.exists():
        write_file(path, content)
    return path


def read_listing(path: Path) -> Reading:
    if not path.exists():
        raise UserError(f"{path} held the samples given to `detector.train`, and is gone. Give them again as `data`.")
    listing = parse_file(path, lambda text: msgspec.json.decode(text, type=_Listing), MAX_LARGE_FILE_BYTES)
    return _reading(listing, str(path))


def _reading(listing: _Listing, source: str) -> Reading:
    reading = Reading(categories={"": listing.classes} if listing.classes else {}, keeps_unused=False)
    for split, samples in listing.splits.items():
        reading.splits[split] = members = []
        for sample in samples:
            path = os.fsdecode(sample.image)
            image = path if os.path.isfile(path) else ""
            members.append(Annotation(source, Path(path).stem, path, objects=sample.objects, image=image))
        reading.annotations += members
    return reading


def _listed(data: Any, source: str, cache: Path) -> _Listing:
    listing = _Listing({}, {})
    for name, samples in (data if isinstance(data, Mapping) else {"train": data}).items():
        is_indexed = hasattr(samples, "__len__") and hasattr(samples, "__getitem__")
        if isinstance(samples, str | bytes) or not (is_indexed or isinstance(samples, Iterable)):
            raise UserError(f"{source} must give a Dataset or list of samples, or a dict of them by split. {_SAMPLE}")
        if (split := split_name(str(name))) in listing.splits:
            raise UserError(f"{source} gives the split {split!r} twice.")
        names = _class_names(samples)
        if any(listing.classes.setdefault(number, each) != each for number, each in names.items()):
            raise UserError(f"{source}: the `classes` of {name!r} differ from another split's. Give labels as names.")
        listing.splits[split] = rows = []
        for index, sample in enumerate(map(samples.__getitem__, range(len(samples))) if is_indexed else samples):
            try:
                image, target = sample
                rows.append(_Sample(os.fsencode(_image_file(image, cache)), _objects(target, names)))
            except (TypeError, ValueError, KeyError) as error:
                cause = f"it has no {error}" if isinstance(error, KeyError) else error
                raise UserError(f"{source}: sample {index} of {name!r}: {cause}. {_SAMPLE}") from None
    return listing


def _class_names(samples: Any) -> dict[int, str]:
    """From a `classes` attribute, as torchvision's data sets have; through a Subset too."""
    while not hasattr(samples, "classes") and hasattr(samples, "dataset"):
        samples = samples.dataset
    classes = getattr(samples, "classes", ())
    return {
        int(number): str(name)
        for number, name in (classes.items() if isinstance(classes, Mapping) else enumerate(classes))
    }


def _objects(target: Any, names: dict[int, str]) -> list[Object]:
    from torchvision import tv_tensors
    from torchvision.transforms.v2.functional import convert_bounding_box_format

    if not isinstance(target, Mapping):
        raise TypeError(f"its target is a {type(target).__name__}")
    boxes = target["boxes"]
    if isinstance(boxes, tv_tensors.BoundingBoxes):
        boxes = convert_bounding_box_format(boxes, new_format=tv_tensors.BoundingBoxFormat.XYXY)
    boxes, labels = np.asarray(boxes, float), np.asarray(target["labels"]).tolist()
    if len(boxes) != len(labels) or (len(boxes) and boxes.shape[1:] != (4,)) or not np.isfinite(boxes).all():
        raise ValueError(f"it needs four finite numbers for each of its {len(labels)} labels")
    if len(boxes) and (boxes[:, 2:] < boxes[:, :2]).any():
        raise ValueError("a box ends before it begins, as when a width and height are given")
    if names and (unknown := [each for each in labels if not isinstance(each, str) and each not in names]):
        raise ValueError(f"label {unknown[0]} is not an index of its `classes`")
    flags = (np.asarray(target.get(key, [False] * len(labels)), bool).tolist() for key in ("difficult", "iscrowd"))
    return [
        Object(label if isinstance(label, str) else names.get(label, f"{label:g}"), tuple(box), difficult, crowd)
        for label, box, difficult, crowd in zip(labels, boxes.tolist(), *flags, strict=True)
    ]


def _image_file(image: Any, cache: Path) -> str:
    """An image in memory is saved without loss, under the hash of its pixels."""
    from detector.data.arrays import as_array

    if isinstance(image, str | os.PathLike):
        return os.path.abspath(image)
    if isinstance(image, Image.Image) and not image.mode.startswith("I;16"):
        image = image if image.mode in ("I", "F") else image.convert("RGB")
    pixels = np.ascontiguousarray(as_array(image))
    digest = hashlib.sha256(repr((pixels.shape, pixels.dtype.str)).encode() + pixels.tobytes()).hexdigest()
    if not (path := cache / "data" / "own" / "images" / f"{digest[:24]}.png").exists():
        Image.fromarray(pixels).save(content := io.BytesIO(), "PNG", compress_level=1)
        write_file(path, content.getvalue())
    return str(path)
