"""Running a model over a split. Each image counts once, in batches that do not depend on the number of ranks."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from detector.data.loading.batch import Batch
from detector.data.loading.dataset import DetectionDataset
from detector.data.loading.sampler import microbatches
from detector.evaluation.detections import Detections
from detector.features.frozen import FrozenBackbone
from detector.inference.postprocess import detect
from detector.runtime.parallel import parallel_map
from detector.runtime.runtime import Runtime
from detector.tasks.base import LossNormalizers, MetricSums
from detector.tasks.model import Model
from detector.utils.errors import UserError

_BATCH_SIZE = 16


@dataclass(frozen=True)
class Scored:
    detections: Detections
    losses: dict[str, float]
    counts: MetricSums


def added(parts: list[MetricSums]) -> MetricSums:
    names = dict.fromkeys(name for part in parts for name in part)
    return {name: torch.stack([part[name].cpu().double() for part in parts if name in part]).sum(0) for name in names}


def normalizers_of(dataset: DetectionDataset, images: np.ndarray) -> LossNormalizers:
    return LossNormalizers(
        len(images), max(1, int(dataset.object_counts[images].sum())), max(1, int(dataset.region_counts[images].sum()))
    )


def run_over(dataset: DetectionDataset, frozen: FrozenBackbone, runtime: Runtime, show: bool = False) -> Scored | None:
    """All ranks call this and get the same result: None if any of them was asked to stop."""
    model, comm, hardware = frozen.model.eval(), runtime.comm, runtime.hardware
    everything = np.arange(len(dataset))
    batches, normalizers = (
        microbatches(everything, dataset.image_shapes, _BATCH_SIZE),
        normalizers_of(dataset, everything),
    )
    mine, results = batches[comm.rank :: comm.size], []

    def score(job: tuple[np.ndarray, Batch]) -> tuple[Detections, MetricSums, MetricSums]:
        images, batch = job[0], frozen.encode(job[1])
        output = model(batch, hardware.backbone_dtype, hardware.head_dtype)
        losses, counts = model.task.losses(output, batch, normalizers)
        return detect(model, output, batch, images, dataset.records.sizes[images]), added([losses]), added([counts])

    with (
        runtime.loading(dataset.batch, mine, dataset.is_on_device) as loaded,
        parallel_map(score, zip(mine, loaded, strict=True), runtime.device) as scored,
        runtime.progress("Scoring", len(mine), show=show) as advance,
    ):
        for result in scored:
            if runtime.context.should_stop():
                break
            results.append(result)
            advance(len(results))
    by_rank = comm.gather(results)
    if sum(map(len, by_rank)) < len(batches):
        return None
    found, all_losses, all_counts = zip(
        *(by_rank[at % comm.size][at // comm.size] for at in range(len(batches))), strict=True
    )
    detections = Detections.joined(found)
    return Scored(
        detections[np.argsort(detections.image, kind="stable")],
        {name: float(value) for name, value in added(list(all_losses)).items()},
        added(list(all_counts)),
    )


def metrics_of(scored: Scored, dataset: DetectionDataset, model: Model, min_score: float | None) -> dict[str, Any]:
    metrics = model.task.metrics(scored.detections, dataset.records, model.resize_policy, min_score)
    metrics |= model.task.summary(scored.counts)
    if missing := [key for key in (model.task.primary_metric, "min_score", "per_class") if key not in metrics]:
        raise UserError(f"--task {model.config.settings.task}: its `metrics` gives no {missing[0]!r}.")
    metrics["per_class"] = metrics.pop("per_class")  # last, as it is the longest
    return metrics
