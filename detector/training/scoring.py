"""Running a model over a split. Each image counts once, in batches that do not depend on the number of ranks."""

import dataclasses
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torchvision.ops import batched_nms

from detector.data.sampler import passes
from detector.data.samples import Batch, Samples
from detector.evaluation.detections import Detections
from detector.model.network import FrozenPart, Model
from detector.settings import number
from detector.tasks.base import Candidates, Output, Totals
from detector.training.lanes import side_by_side
from detector.training.session import Session

NMS_IOU = 0.5
LEAST_SCORE = 1e-3
_BATCH_SIZE = 16

Tally = dict[str, Tensor]


@dataclass(frozen=True)
class Scored:
    detections: Detections
    losses: dict[str, float]
    counts: Tally


def added(tallies: list[Tally]) -> Tally:
    names = dict.fromkeys(name for tally in tallies for name in tally)
    return {
        name: torch.stack([tally[name].cpu().double() for tally in tallies if name in tally]).sum(0) for name in names
    }


def totals_of(samples: Samples, images: np.ndarray) -> Totals:
    return Totals(
        len(images), max(1, int(samples.object_counts[images].sum())), max(1, int(samples.region_counts[images].sum()))
    )


def at_the_cut(batch: Batch, frozen: FrozenPart) -> Batch:
    """The batch on the device, its inputs as the trainable part takes them: streamed pixels become what a store would
    hold.
    """
    batch = batch.to(frozen.device)
    if not frozen.model.cut or batch.inputs[0].dtype != torch.uint8:
        return batch
    inputs = frozen.as_stored(batch.inputs[0])
    return dataclasses.replace(batch, inputs=[each.contiguous(memory_format=torch.channels_last) for each in inputs])


def survivors(candidates: Candidates, most: int) -> Candidates:
    """One image's (K, ...) candidates after class-wise NMS, best first."""
    boxes, scores, labels = candidates
    real = (scores >= LEAST_SCORE) & (boxes[:, 2:] > boxes[:, :2]).all(dim=1)
    boxes, scores, labels = boxes[real], scores[real], labels[real]
    kept = batched_nms(boxes, scores, labels, NMS_IOU)[:most]
    return Candidates(boxes[kept], scores[kept], labels[kept])


def detect(model: Model, output: Output, batch: Batch, images: np.ndarray, sizes: np.ndarray) -> Detections:
    """The final detections in the original images, which have these numbers and sizes."""
    parts, candidates = [], [column.cpu() for column in model.task.candidates(output, batch)]
    for image, size, view, *columns in zip(images, sizes, batch.views, *candidates, strict=True):
        found = Candidates(*columns)
        found = found if model.task.one_each else survivors(found, number(model.blueprint.settings.max_detections))
        boxes = view.to_image(found.boxes.numpy()).clip(0, np.tile(size, 2))
        parts.append(Detections(np.full(len(boxes), image), boxes, found.scores.double().numpy(), found.labels.numpy()))
    return Detections.joined(parts)


def run_over(samples: Samples, frozen: FrozenPart, session: Session, show: bool = False) -> Scored | None:
    """All ranks call this and get the same result: None if any of them was asked to stop."""
    model, world, hardware = frozen.model.eval(), session.world, session.hardware
    everything = np.arange(len(samples))
    batches, totals = passes(everything, samples.shapes, _BATCH_SIZE), totals_of(samples, everything)
    mine, results = batches[world.rank :: world.size], []

    def score(job: tuple[np.ndarray, Batch]) -> tuple[Detections, Tally, Tally]:
        images, batch = job[0], at_the_cut(job[1], frozen)
        output = model(batch, hardware.backbone_dtype, hardware.head_dtype)
        losses, counts = model.task.losses(output, batch, totals)
        return detect(model, output, batch, images, samples.records.sizes[images]), added([losses]), added([counts])

    with (
        session.loading(samples.batch, mine, samples.store) as loaded,
        side_by_side(score, zip(mine, loaded, strict=True), session.device) as scored,
        session.progress("Scoring", len(mine), show=show) as advance,
    ):
        for result in scored:
            if session.seat.should_stop():
                break
            results.append(result)
            advance(len(results))
    by_rank = world.gather(results)
    if sum(map(len, by_rank)) < len(batches):
        return None
    found, all_losses, all_counts = zip(
        *(by_rank[at % world.size][at // world.size] for at in range(len(batches))), strict=True
    )
    detections = Detections.joined(found)
    return Scored(
        detections[np.argsort(detections.image, kind="stable")],
        {name: float(value) for name, value in added(list(all_losses)).items()},
        added(list(all_counts)),
    )


def metrics_of(scored: Scored, samples: Samples, model: Model, min_score: float | None) -> dict[str, Any]:
    metrics = model.task.metrics(scored.detections, samples.records, model.framing, min_score)
    per_class = metrics.pop("per_class")
    return metrics | model.task.summary(scored.counts) | {"per_class": per_class}
