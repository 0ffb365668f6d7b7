"""Pictures of a data set, and of what a model is shown of it."""

import dataclasses
from collections import Counter
from collections.abc import Iterator

import numpy as np
from PIL import Image, ImageDraw

from detector.config.tasks import GridSettings
from detector.data.dataset import Dataset
from detector.data.images import PixelRange, read_image
from detector.data.loading.batch import Batch, collate
from detector.data.loading.dataset import DetectionDataset
from detector.data.loading.sampler import microbatches
from detector.data.records import Records, areas
from detector.data.survey import class_counts
from detector.model.boxes import centres
from detector.model.layers import Neck
from detector.report import plots
from detector.report.drawing import MISSED, Mark, captioned, class_colour, contact_sheet, draw_marks, label_text
from detector.tasks.grid import Assignment, assign, target_tensor
from detector.tasks.model import Model

_SAMPLES, _SIDE = 12, 400


def overview_pictures(
    dataset: Dataset, records: Records, pixel_range: PixelRange | None
) -> Iterator[tuple[str, Image.Image]]:
    splits = {
        name: each for name, each in dataset.splits.items() if name != "trainval" or "train" not in dataset.splits
    }
    yield (
        "classes",
        plots.class_distribution({name: class_counts(each) for name, each in splits.items()}, dataset.classes),
    )
    boxes = records.objects.xyxy
    yield (
        "box-sizes",
        plots.box_sizes(
            boxes[:, 2:] - boxes[:, :2], np.sqrt(areas(boxes) / records.sizes[records.objects.image].prod(1))
        ),
    )
    tiles = []
    for index in records.spread(_SAMPLES).tolist():
        objects, (width, height) = records.objects.of_image(index), records.sizes[index].tolist()
        marks = [
            _mark(records, box, label) for box, label in zip(objects.xyxy.tolist(), objects.label.tolist(), strict=True)
        ]
        counts = ", ".join(
            f"{count} {records.classes[label]}" for label, count in Counter(objects.label.tolist()).most_common()
        )
        picture = draw_marks(
            read_image(records.paths[index], max(width, height) / _SIDE, pixel_range), (width, height), marks, _SIDE
        )
        tiles.append(captioned(picture, f"{counts or 'no object'} ({records.ids[index]})", 56))
    yield "samples", contact_sheet(tiles)


class GridViews:
    """The training images after preprocessing, and the cells that their objects get."""

    def __init__(self, model: Model, settings: GridSettings, records: Records) -> None:
        self.settings, self.records = settings, records
        resize_policy = (
            model.resize_policy
            if model.resize_policy.fit != "regions"
            else dataclasses.replace(model.resize_policy, fit="whole")
        )
        self.dataset = DetectionDataset(records, resize_policy, [""] * len(records))
        self.neck = Neck(model.maps, 16 if self.settings.grid_stride == "auto" else self.settings.grid_stride)

    def _assigned(self, batch: Batch) -> tuple[tuple[int, int], Assignment]:
        grid = self.neck.grid(batch.shape)
        return grid, assign(batch, grid, self.settings.cells, self.settings.conflict)

    def objects_without_cell(self) -> tuple[int, int]:
        """How many lost every cell to another object, and of how many."""
        lost = total = 0
        for images in microbatches(np.arange(len(self.dataset)), self.dataset.image_shapes, 32):
            objects, views = (
                [self.records.objects.of_image(index) for index in images],
                [self.dataset.view(self.dataset.rows_of_image[index, 0]) for index in images],
            )
            batch = collate([[]] * len(images), views, objects, [objects[0][:0]] * len(images))
            lost += int((batch.counted & (self._assigned(batch)[1].cells_of_objects(batch) == 0)).sum())
            total += int(batch.counted.sum())
        return lost, total

    def pictures(self) -> Iterator[tuple[str, Image.Image]]:
        batches = [self.dataset.batch(np.array([index])) for index in self.records.spread(_SAMPLES)]
        yield (
            "preprocessed",
            contact_sheet([captioned(self._boxes(batch), "{1} x {0}".format(*batch.shape)) for batch in batches]),
        )
        yield "grid", contact_sheet([self._cells(batch) for batch in batches])
        batch = max(batches, key=lambda each: int(each.counted.sum()))
        target = target_tensor(batch, *self._assigned(batch), fractions=self.settings.grid_box_loss == "fractions")[0]
        yield (
            "targets",
            plots.tensor_slices(
                dict(zip(("objectness", "x0", "y0", "x1", "y1", "class"), target.permute(2, 0, 1).numpy(), strict=True))
            ),
        )

    def _boxes(self, batch: Batch, named: bool = True) -> Image.Image:
        rows = zip(batch.boxes[batch.counted].tolist(), batch.labels[batch.counted].tolist(), strict=True)
        marks = [_mark(self.records, box, label, named) for box, label in rows]
        return draw_marks(batch.inputs[0][0].permute(1, 2, 0).numpy(), batch.shape[::-1], marks, _SIDE)

    def _cells(self, batch: Batch) -> Image.Image:
        picture, ((rows, columns), assignment) = self._boxes(batch, named=False), self._assigned(batch)
        draw, width, height = ImageDraw.Draw(picture, "RGBA"), picture.width / columns, picture.height / rows
        for cell, (owner, held) in enumerate(
            zip(assignment.owner[0].tolist(), assignment.held[0].tolist(), strict=True)
        ):
            x, y = cell % columns * width, cell // columns * height
            fill = (*class_colour(int(batch.labels[0, owner])), 140) if held else None
            draw.rectangle((x, y, x + width, y + height), fill, (255, 255, 255, 50))
        lost = (assignment.cells_of_objects(batch) == 0)[batch.counted].tolist()
        for (x, y), is_lost in zip(
            (centres(batch.boxes[batch.counted]) * picture.width / batch.shape[1]).tolist(), lost, strict=True
        ):
            draw.ellipse((x - 3, y - 3, x + 3, y + 3), MISSED if is_lost else "white", "black")
        return captioned(picture, f"{columns} x {rows} cells; {sum(lost)} of {len(lost)} objects have none")


def _mark(records: Records, box: list[float], label: int, named: bool = True) -> Mark:
    return Mark(tuple(box), label_text(records.classes[label]) if named else "", class_colour(label))
