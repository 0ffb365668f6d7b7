"""Generated pictures of shapes, so that everything can be tried with no download of data."""

import shutil
import tempfile
from pathlib import Path
from xml.etree.ElementTree import Element, ElementTree, SubElement

import numpy as np
from PIL import Image, ImageDraw

from detector.data.formats.annotations import Object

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
            _xml(f"{name}.jpg", objects).write(folder / "Annotations" / f"{name}.xml")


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


def _xml(filename: str, objects: list[Object]) -> ElementTree:
    def add(parent: Element, **values: object) -> None:
        for tag, value in values.items():
            SubElement(parent, tag).text = str(value)

    root = Element("annotation")
    add(root, filename=filename)
    add(SubElement(root, "size"), width=WIDTH, height=HEIGHT)
    for name, (x0, y0, x1, y1), *_ in objects:
        element = SubElement(root, "object")
        add(element, name=name)
        add(SubElement(element, "bndbox"), xmin=x0 + 1, ymin=y0 + 1, xmax=x1, ymax=y1)
    return ElementTree(root)
