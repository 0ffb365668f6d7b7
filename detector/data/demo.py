"""Generated pictures of shapes, so that everything can be tried with no download of data."""

import shutil
import tempfile
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw

from detector.data.formats.annotations import Object
from detector.data.formats.writers import voc_xml
from detector.data.records import Boxes

SHAPES = ("circle", "square", "triangle")
SPLITS = {"train": 192, "val": 48, "test": 48}
WIDTH, HEIGHT = 224, 168


def demo_folder(cache: Path) -> Path:
    folder = cache / "data" / "demo-1"
    if not folder.exists():
        folder.parent.mkdir(parents=True, exist_ok=True)
        partial = Path(tempfile.mkdtemp(prefix=".", dir=folder.parent))
        try:
            write_shapes(partial / "demo", SPLITS)
            (partial / "demo").rename(folder)
        except OSError:
            if not folder.exists():  # otherwise another job made the same pictures first
                raise
        finally:
            shutil.rmtree(partial)
    return folder


def write_shapes(folder: Path, splits: dict[str, int], seed: int = 0) -> None:
    """Write a data set in the VOC devkit's layout, with the given number of images in each split."""
    random = np.random.default_rng(seed)
    for name in ("JPEGImages", "Annotations", "ImageSets/Main"):
        (folder / name).mkdir(parents=True)
    for split, count in splits.items():
        names = [f"{split}{index:04}" for index in range(count)]
        (folder / "ImageSets/Main" / f"{split}.txt").write_text("".join(f"{name}\n" for name in names))
        for name in names:
            image, objects = _scene(random)
            image.save(folder / "JPEGImages" / f"{name}.jpg", quality=90)
            labels = np.array([SHAPES.index(each.name) for each in objects])
            boxes = Boxes.of(np.zeros(len(objects)), np.array([each.box for each in objects]), labels)
            (folder / "Annotations" / f"{name}.xml").write_text(voc_xml(f"{name}.jpg", [WIDTH, HEIGHT], boxes, SHAPES))


def _scene(random: np.random.Generator) -> tuple[Image.Image, list[Object]]:
    image = Image.fromarray(random.integers(170, 256, (3, 4, 3), np.uint8)).resize(
        (WIDTH, HEIGHT), Image.Resampling.BICUBIC
    )
    draw = ImageDraw.Draw(image)
    objects: list[Object] = []
    for _ in range(random.choice(6, p=[0.05, 0.15, 0.2, 0.2, 0.2, 0.2])):
        side = int(random.integers(30, 76))
        x, y = int(random.integers(WIDTH - side)), int(random.integers(HEIGHT - side))
        if any(x < x1 and x0 < x + side and y < y1 and y0 < y + side for _, (x0, y0, x1, y1), *_ in objects):
            continue
        shape, colour = SHAPES[random.integers(len(SHAPES))], tuple(random.integers(0, 170, 3).tolist())
        right, bottom = x + side - 1, y + side - 1
        if shape == "triangle":
            draw.polygon([(x, bottom), (right, bottom), ((x + right) / 2, y)], colour)
        else:
            (draw.ellipse if shape == "circle" else draw.rectangle)((x, y, right, bottom), colour)
        objects.append(Object(shape, (x, y, x + side, y + side)))
    return image, objects
