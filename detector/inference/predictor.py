"""A trained model, ready for new images."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Literal

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from detector.config.settings import Compute
from detector.config.tasks import RegionSettings, task_settings
from detector.data.arrays import as_array
from detector.data.images import (
    UNREADABLE,
    PixelRange,
    array_rgb,
    is_image,
    read_header,
    read_image,
    upright_rgb,
    why_unreadable,
)
from detector.data.loading.batch import collate
from detector.data.loading.dataset import input_views
from detector.data.loading.sampler import microbatches
from detector.data.proposals import ProposalFile
from detector.data.records import Boxes, Records
from detector.data.transforms.pixels import cut_views
from detector.data.transforms.views import View
from detector.data.walk import walk_files
from detector.evaluation.detections import Detections
from detector.features.frozen import FrozenBackbone
from detector.inference.postprocess import detect
from detector.runtime.context import RankContext
from detector.runtime.hardware import Hardware, choose_hardware, keep_freed_memory
from detector.runtime.parallel import parallel_map
from detector.tasks.model import Model
from detector.utils.errors import UserError

ImageLike = str | os.PathLike | Image.Image | np.ndarray | Tensor

_IMAGES_AT_ONCE = 128
_NO_BOXES = Boxes.of(np.zeros(0), np.zeros((0, 4)))


@dataclass(frozen=True)
class Found:
    label: str
    score: float
    box: tuple[float, float, float, float] | None  # x0, y0, x1, y1 in the upright image; None for multilabel


@dataclass(frozen=True)
class Prediction:
    image: str | None  # its path, if it was given as one
    size: tuple[int, int]  # width, height
    found: list[Found]  # best first


@dataclass(frozen=True)
class _Input:
    path: str | None
    size: tuple[int, int]
    view: View
    regions: Boxes
    pixels: Tensor


class Detector:
    def __init__(self, model: Model, hardware: Hardware) -> None:
        self.hardware = hardware
        self.model = model.to(self.hardware.device).eval()
        self._frozen = FrozenBackbone(model, self.hardware.backbone_dtype, self.hardware.device)

    @classmethod
    def load(
        cls,
        run: str | os.PathLike,
        device: Literal["auto", "cpu", "cuda", "mps"] = "auto",
        precision: Literal["auto", "fp32", "bf16", "fp16"] = "fp32",
        trust_code: bool = False,
    ) -> "Detector":
        """From a run folder or a model.safetensors. fp32 gives the same answer on every machine; `auto` is faster."""
        hardware = choose_hardware(Compute(device=device, precision=precision), RankContext())
        if hardware.device.type == "cpu":
            keep_freed_memory()  # process-wide, but a ResNet is 7% slower without it, and torch has no such switch
        return cls(Model.load(Path(run), trust_code), hardware)

    @property
    def classes(self) -> tuple[str, ...]:
        return self.model.classes

    @property
    def min_score(self) -> float:
        """The threshold that was best on validation data."""
        return self.model.config.min_score

    def predict(self, images: ImageLike | Iterable[ImageLike], min_score: float | None = None) -> list[Prediction]:
        """One prediction for each image: files, folders, PIL images, (H, W, 3) arrays or (3, H, W) tensors."""
        return list(self.stream(images, min_score))

    def stream(
        self,
        images: ImageLike | Iterable[ImageLike],
        min_score: float | None = None,
        on_error: Callable[[UserError], None] | None = None,
        regions: Mapping[str, np.ndarray] | None = None,
    ) -> Iterator[Prediction]:
        """As `predict`, in bounded memory. With `on_error`, an unreadable image is passed to it and skipped.

        `regions` has (R, 4) proposals by path, for a model that was trained on given ones.
        """
        # An image's crops take as much memory as hundreds of images.
        pending, window = each_image(images), 8 if self.model.resize_policy.fit == "regions" else _IMAGES_AT_ONCE
        with ThreadPoolExecutor(min(self.hardware.cpus, 8)) as pool:
            ahead = [pool.submit(self._read, image, regions or {}) for image in islice(pending, window)]
            while ahead:
                inputs = []
                for future in ahead:
                    try:
                        inputs.append(future.result())
                    except UserError as error:
                        if on_error is None:
                            raise
                        on_error(error)
                ahead = [pool.submit(self._read, image, regions or {}) for image in islice(pending, window)]
                yield from self._run(inputs, self.min_score if min_score is None else min_score)

    def _read(self, image: ImageLike, given: Mapping[str, np.ndarray]) -> _Input:
        path, resize_policy = (
            os.fspath(image) if isinstance(image, str | os.PathLike) else None,
            self.model.resize_policy,
        )
        try:
            if path:
                size = read_header(path)[:2]
                pixels = read_image(path, 1 / resize_policy.view(*size).scale.max(), resize_policy.pixel_range)
            else:
                pixels = _as_pixels(image, resize_policy.pixel_range)
                size = (pixels.shape[1], pixels.shape[0])
        except UNREADABLE as error:
            raise UserError(f"{path or 'An image'}: {why_unreadable(error)}") from None
        view = resize_policy.view(*size)
        found = given[path] if path and path in given else self.model.task.regions_of(pixels, size)
        regions = Boxes.of(np.zeros(len(found)), found)
        return _Input(path, size, view, regions, cut_views(pixels, size, input_views(resize_policy, view, regions)))

    def _run(self, inputs: list[_Input], min_score: float) -> list[Prediction]:
        model, hardware = self.model, self.hardware
        shapes = [model.resize_policy.shape(*each.size) for each in inputs]
        batches = microbatches(
            np.arange(len(inputs)), np.array(list(map(shapes.index, shapes))), self._frozen.batch_size
        )

        @torch.no_grad()
        def find(rows: np.ndarray) -> Detections:
            group = [inputs[row] for row in rows]
            views, regions = [each.view for each in group], [each.regions for each in group]
            batch = collate([[each.pixels] for each in group], views, [_NO_BOXES] * len(group), regions)
            batch = batch.to(hardware.device)
            batch.inputs = self._frozen.exact(batch.inputs[0]) if model.cut else batch.inputs
            output = model(batch, hardware.backbone_dtype, hardware.head_dtype)
            return detect(model, output, batch, rows, np.array([each.size for each in group]))

        if len(batches) < 2 * torch.get_num_threads():  # too few to keep every thread busy with its own
            detections = Detections.joined(list(map(find, batches)))
        else:
            with parallel_map(find, batches, hardware.device) as parts:
                detections = Detections.joined(list(parts))
        detections = detections[detections.score >= min_score]
        predictions = [Prediction(each.path, each.size, []) for each in inputs]
        for row, box, score, label in zip(*(column.tolist() for column in vars(detections).values()), strict=True):
            predictions[row].found.append(
                Found(self.classes[label], score, tuple(box) if model.task.has_boxes else None)
            )
        return predictions


def given_regions(records: Records, model: Model) -> dict[str, np.ndarray]:
    """The regions that these images are scored with, where they come with the data or from a file."""
    paths, proposals = records.paths.tolist(), task_settings(model.config.settings, RegionSettings).proposals
    if proposals == "given" and len(records.regions):
        return {path: records.regions.of_image(index).xyxy for index, path in enumerate(paths)}
    if not model.task.takes_regions or proposals in ("learned", "given", "selective-search"):
        return {}
    return dict(zip(paths, map(ProposalFile(proposals).of, paths), strict=True))


def each_image(images: ImageLike | Iterable[ImageLike]) -> Iterator[ImageLike]:
    """Folders opened, and stacks taken apart."""
    if isinstance(images, str | os.PathLike) and os.path.isdir(images):
        yield from filter(is_image, walk_files(Path(images)))
    elif isinstance(images, str | os.PathLike | Image.Image) or (
        isinstance(images, np.ndarray | Tensor) and images.ndim < 4
    ):
        yield images
    elif isinstance(images, Iterable) and not isinstance(images, bytes):
        for image in images:
            yield from each_image(image)
    else:
        raise UserError(f"An image is a path, a PIL image, an array or a tensor, not {type(images).__name__}.")


def _as_pixels(image: ImageLike, pixel_range: PixelRange | None) -> np.ndarray:
    if isinstance(image, Image.Image):
        return upright_rgb(image, pixel_range)
    return array_rgb(as_array(image), pixel_range)
