"""Writing records in each format, for the readers to read back."""

import json
import os
import zlib
from pathlib import Path

from PIL import Image

from detector.config.settings import cache_folder
from detector.config.source import Source
from detector.data.dataset import open_dataset


def read(*paths, **options):
    return open_dataset(Source(data=tuple(map(str, paths)), **options), cache_folder(None))


def boxes(dataset, split="train"):
    """Each image's objects as (class, x0, y0, x1, y1), by its path from the working folder."""
    records = dataset.splits[split]
    return {
        path and os.path.relpath(path): [
            (records.classes[label], *box) for label, box in zip(objects.label, objects.xyxy.tolist(), strict=True)
        ]
        for index, path in enumerate(records.paths.tolist())
        for objects in [records.objects.of_image(index)]
    }


def notes(dataset, fatal=False):
    return "\n".join(f"{each.file}: {each.message}" for each in dataset.problems if each.fatal == fatal)


def errors(dataset):
    return notes(dataset, fatal=True)


def write(texts):
    for name, text in texts.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_bytes(text.encode())


def pictures(*names):
    """Of 100 x 80 pixels, each in a colour of its own."""
    for name in names:
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (100, 80), zlib.crc32(os.fsencode(name)) >> 8).save(name)


def coco_json(images, categories=None):
    """From each image's name and its objects, as `boxes` gives them."""
    categories = categories or dict(enumerate(sorted({name for each in images.values() for name, *_ in each}), 1))
    ids = {name: number for number, name in categories.items()}
    content = {
        "images": [{"id": number, "file_name": name} for number, name in enumerate(images)],
        "annotations": [
            {"image_id": number, "category_id": ids[name], "bbox": [x0, y0, x1 - x0, y1 - y0]}
            for number, objects in enumerate(images.values())
            for name, x0, y0, x1, y1 in objects
        ],
        "categories": [{"id": number, "name": name} for number, name in categories.items()],
    }
    return json.dumps(content)


def _linked(records, folder):
    folder.mkdir(parents=True)
    for index, path in enumerate(records.paths.tolist()):
        os.symlink(path, folder / Path(path).name)
        yield index, Path(path).name, *records.sizes[index].tolist(), records.objects.of_image(index)


def write_coco(dataset, folder, official=True):
    """Category ids are sparse, and one is unused."""
    folder = Path(folder)
    categories = [{"id": 0, "name": "unused"}] + [
        {"id": 3 * label + 1, "name": name} for label, name in enumerate(dataset.classes)
    ]
    for split in ("train", "val", "test"):
        place = folder / (f"{split}2017" if official else split.replace("val", "valid"))
        images, annotations = [], []
        for index, name, width, height, objects in _linked(dataset.splits[split], place):
            images.append({"id": 500 + index, "file_name": name, "width": width, "height": height})
            for (x0, y0, x1, y1), label in zip(objects.xyxy.tolist(), objects.label.tolist(), strict=True):
                annotations.append(
                    {"image_id": 500 + index, "category_id": 3 * label + 1, "bbox": [x0, y0, x1 - x0, y1 - y0]}
                )
        file = folder / f"annotations/instances_{split}2017.json" if official else place / "_annotations.coco.json"
        file.parent.mkdir(exist_ok=True)
        file.write_text(json.dumps({"images": images, "annotations": annotations, "categories": categories}))
    return folder


def write_yolo(dataset, folder):
    """As Roboflow does, with its paths that point one folder too high."""
    folder = Path(folder)
    for split, name in (("train", "train"), ("val", "valid"), ("test", "test")):
        (folder / name / "labels").mkdir(parents=True)
        for _, image, w, h, objects in _linked(dataset.splits[split], folder / name / "images"):
            lines = [
                f"{label} {(x0 + x1) / 2 / w:.6f} {(y0 + y1) / 2 / h:.6f} {(x1 - x0) / w:.6f} {(y1 - y0) / h:.6f}\n"
                for (x0, y0, x1, y1), label in zip(objects.xyxy.tolist(), objects.label.tolist(), strict=True)
            ]
            if lines:
                (folder / name / "labels" / image).with_suffix(".txt").write_text("".join(lines))
    (folder / "data.yaml").write_text(
        f"train: ../train/images\nval: ../valid/images\ntest: ../test/images\nnames: {list(dataset.classes)}\n"
    )
    return folder


def voc_xml(*objects, size=(0, 0), filename="other.jpg"):
    boxes = "".join(
        f"<object><name>{name}</name><bndbox><xmin>{x0}</xmin><ymin>{y0}</ymin><xmax>{x1}</xmax><ymax>{y1}</ymax></bndbox></object>"
        for name, (x0, y0, x1, y1) in objects
    )
    sides = f"<size><width>{size[0]}</width><height>{size[1]}</height></size>"
    return f"<annotation>\n<filename>{filename}</filename>{sides}\n{boxes}</annotation>"
