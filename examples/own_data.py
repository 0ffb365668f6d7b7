"""Data of your own, in no file format: here, a torch Dataset that draws its pictures.

detector train --data examples/own_data.py:own_data --backbone resnet18
"""

import random

from PIL import Image, ImageDraw
from torch.utils.data import Dataset


class Shapes(Dataset):
    classes = ("disc", "block")  # the names of labels 0 and 1

    def __init__(self, seeds: range) -> None:
        self.seeds = seeds

    def __len__(self) -> int:
        return len(self.seeds)

    def __getitem__(self, index: int) -> tuple[Image.Image, dict]:
        """The image may also be an array, a tensor or, quickest of all, the path of a file."""
        draws, image = random.Random(self.seeds[index]), Image.new("RGB", (192, 128), "white")
        pen, boxes, labels = ImageDraw.Draw(image), [], []
        for left in (0, 96):
            side, label = draws.randint(32, 72), draws.randrange(2)
            x, y = left + draws.randrange(96 - side), draws.randrange(128 - side)
            colour = tuple(draws.randrange(200) for _ in range(3))
            (pen.rectangle if label else pen.ellipse)((x, y, x + side - 1, y + side - 1), colour)
            boxes.append((x, y, x + side, y + side))
            labels.append(label)
        return image, {"boxes": boxes, "labels": labels}


def own_data() -> dict[str, Dataset]:
    return {"train": Shapes(range(96)), "val": Shapes(range(96, 128)), "test": Shapes(range(128, 160))}
