"""torchvision's Faster R-CNN, slimmed so that it learns as much as it can in minutes.

A frozen backbone under a 128-channel FPN on its last two stages, anchors for 320 px, 64 regions an image, a 512-wide
box head, flips, batches of like shape, bf16, and AdamW on a cosine schedule that ends with the clock.
"""

import itertools
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from torchvision.io import ImageReadMode, decode_image
from torchvision.models.detection import FasterRCNN
from torchvision.models.detection.anchor_utils import AnchorGenerator
from torchvision.models.detection.backbone_utils import BackboneWithFPN
from torchvision.models.detection.faster_rcnn import FastRCNNPredictor, TwoMLPHead
from torchvision.ops import MultiScaleRoIAlign

from contenders import IMAGE_SIZE, SCORED_AT, Contest, mixed_precision, resnet18, set_rate
from detector.data.loading.sampler import epoch_batches
from detector.data.records import Records

_BATCH_SIZE, _WIDTH = 4, 128


def build(weights: Path, classes: int, slim: bool) -> FasterRCNN:
    """Unless `slim`, it has torchvision's own sizes, and everything trains."""
    body, sides = resnet18(weights), {"min_size": IMAGE_SIZE * 9 // 10, "max_size": IMAGE_SIZE * 6 // 5}
    if not slim:
        layers = {f"layer{index + 1}": str(index) for index in range(4)}
        return FasterRCNN(BackboneWithFPN(body, layers, [64, 128, 256, 512], 256), classes + 1, **sides)
    return FasterRCNN(
        BackboneWithFPN(body.requires_grad_(False), {"layer3": "0", "layer4": "1"}, [256, 512], _WIDTH),
        rpn_anchor_generator=AnchorGenerator(((32, 64), (96, 144), (208, 288)), ((0.5, 1.0, 2.0),) * 3),
        box_roi_pool=MultiScaleRoIAlign(["0", "1"], 5, 2),
        box_head=TwoMLPHead(_WIDTH * 5 * 5, 512),
        box_predictor=FastRCNNPredictor(512, classes + 1),
        rpn_pre_nms_top_n_train=300,
        rpn_post_nms_top_n_train=200,
        rpn_post_nms_top_n_test=150,
        box_batch_size_per_image=64,
        box_score_thresh=0.005,
        **sides,
    )


def sample(records: Records, index: int, flip: bool = False) -> tuple[Tensor, dict[str, Tensor]]:
    image, objects = decode_image(records.paths[index], ImageReadMode.RGB), records.objects.of_image(index)
    objects = objects[~objects.ignored]
    boxes = torch.from_numpy(objects.xyxy).float()
    if flip:
        image, boxes[:, [0, 2]] = image.flip(-1), image.shape[-1] - boxes[:, [2, 0]]
    return image / 255, {"boxes": boxes, "labels": torch.from_numpy(objects.label + 1)}


def batches(records: Records, size: int) -> Iterator[tuple[tuple[Tensor, ...], tuple[dict[str, Tensor], ...]]]:
    is_tall = (records.sizes[:, 1] > records.sizes[:, 0]).astype(int)
    for epoch in itertools.count():
        for indices in epoch_batches(is_tall, size, 0, epoch):
            yield tuple(zip(*(sample(records, index, (index + epoch) % 2) for index in indices), strict=True))


def step(model: FasterRCNN, optimiser: torch.optim.Optimizer, images: list[Tensor], targets: list[dict]) -> None:
    optimiser.zero_grad()
    with mixed_precision(images[0].device.type):
        loss = sum(model.train()(images, targets).values())
    loss.backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), 5.0)
    optimiser.step()


@torch.no_grad()
def _found(model: FasterRCNN, records: Records) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
    for index in np.arange(len(records)):
        (result,) = model.eval()([sample(records, index)[0]])
        yield result["boxes"], result["scores"], result["labels"] - 1


def compete(contest: Contest) -> Iterator[tuple[float, float]]:
    model = build(contest.weights, len(contest.train.classes), slim=True).to(memory_format=torch.channels_last)
    optimiser = torch.optim.AdamW([each for each in model.parameters() if each.requires_grad], fused=True)
    stream, spent, seen = batches(contest.train, _BATCH_SIZE), 0.0, 0
    for share in SCORED_AT:
        while (done := spent / contest.seconds) < share:
            started = time.monotonic()
            set_rate(optimiser, done)
            step(model, optimiser, *next(stream))
            spent, seen = spent + time.monotonic() - started, seen + _BATCH_SIZE
        print(f"Faster R-CNN: {seen} images in {spent:.0f} s", flush=True)
        yield spent, contest.score(_found(model, contest.test))
