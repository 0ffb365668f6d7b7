"""R-CNN as it is usually written: selective search, then every crop through the frozen backbone into linear layers.

An image gives up to 8 regions with an object and 16 without, and a test image its first 100. Loader workers search
ahead, once for each image, and the backbone gets bf16.
"""

import itertools
import time
from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional as losses
from torchvision.ops import batched_nms, box_iou
from torchvision.transforms.v2 import functional

from contenders import MEAN, STD, Contest, mixed_precision, resnet18, set_rate
from contenders.faster_rcnn import sample
from detector.data.images import read_image
from detector.data.proposals import selective_search
from detector.data.records import Records
from detector.model.boxes import as_fractions, from_fractions
from detector.runtime.loader import loading

_POSITIVES, _NEGATIVES, _CANDIDATES = 8, 16, 100
_WHOLE = torch.tensor([0.0, 0.0, 1.0, 1.0])


def _searched(records: Records) -> Iterator[tuple[int, Tensor]]:
    """Each image's number and regions."""
    with loading(partial(_search, records), range(len(records)), workers=2) as found:
        yield from enumerate(map(torch.Tensor, found))


def _search(records: Records, index: int) -> list[list[float]]:
    return selective_search(read_image(records.paths[index]), records.sizes[index]).tolist()


def compete(contest: Contest) -> Iterator[tuple[float, float]]:
    backbone, classes = resnet18(contest.weights).requires_grad_(False), len(contest.train.classes)
    backbone.fc, head = torch.nn.Identity(), torch.nn.Linear(512, 5 * classes + 1)
    optimiser = torch.optim.AdamW(head.parameters())

    def judge(image: Tensor, regions: Tensor) -> tuple[Tensor, Tensor]:
        crops = [functional.resize(image[:, y0:y1, x0:x1], [224, 224]) for x0, y0, x1, y1 in regions.int().tolist()]
        with mixed_precision():
            features = backbone(functional.normalize(torch.stack(crops), MEAN, STD))
        logits, corrections = head(features.float()).split([classes + 1, 4 * classes], dim=1)
        return logits, _WHOLE + 0.1 * corrections.view(-1, classes, 4)

    def learn(index: int, regions: Tensor) -> None:
        image, truth = sample(contest.train, index)
        best, owner = box_iou(regions, truth["boxes"]).max(1)
        hits, misses = (best >= 0.5).nonzero()[:_POSITIVES, 0], (best < 0.4).nonzero()[:_NEGATIVES, 0]
        labels = truth["labels"][owner[hits]]
        logits, fractions = judge(image, regions[torch.cat([hits, misses])])
        wanted = as_fractions(truth["boxes"][owner[hits]], regions[hits])
        errors = fractions[torch.arange(len(hits)), labels - 1] - wanted
        loss = losses.cross_entropy(logits, losses.pad(labels, (0, len(misses)))) + errors.abs().sum() / len(logits)
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()

    @torch.no_grad()
    def found(index: int, regions: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        regions = regions[:_CANDIDATES]
        logits, fractions = judge(sample(contest.test, index)[0], regions)
        scores, labels = logits.softmax(1)[:, 1:].max(1)
        boxes = from_fractions(fractions[torch.arange(len(regions)), labels], regions)
        kept = batched_nms(boxes, scores, labels, 0.5)
        return boxes[kept], scores[kept], labels[kept]

    has_objects, seen, started = contest.train.object_counts() > 0, 0, time.monotonic()
    for index, regions in itertools.cycle(_searched(contest.train)):
        if (spent := time.monotonic() - started) >= contest.seconds:
            break
        if has_objects[index]:
            set_rate(optimiser, spent / contest.seconds)
            learn(index, regions)
            seen += 1
    print(f"Per-crop loop: {seen} images in {spent:.0f} s", flush=True)
    yield spent, contest.score(itertools.starmap(found, _searched(contest.test)))
