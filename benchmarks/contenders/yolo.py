"""Ultralytics' trainer, with YOLO11n's neck and head on the frozen ResNet-18. It is AGPL: install it yourself.

Its own optimiser, augmentation and time budget, at 352 px, where a 4:3 image has about our area. It trains in fp32 on a
CPU. The backbone gets the normalisation and batch statistics that it was trained with.
"""

import copy
import os
import time
from collections.abc import Iterator

import numpy as np
import torch
import yaml
from torchvision.transforms import Normalize

from contenders import MEAN, SCORED_AT, STD, Contest, resnet18
from detector.config.settings import Compute
from detector.data.records import Records
from detector.runtime.context import RankContext
from detector.runtime.hardware import set_up

_SIDE = 352
_UPSAMPLE = [-1, 1, "nn.Upsample", [None, 2, "nearest"]]
_NETWORK = {
    "backbone": [
        [-1, 1, "TorchVision", [512, "resnet18", None, True, 2, True]],
        [0, 1, "Index", [128, 6]],
        [0, 1, "Index", [256, 7]],
        [0, 1, "Index", [512, 8]],
        [-1, 1, "SPPF", [256, 5]],
    ],
    "head": [
        *(_UPSAMPLE, [[-1, 2], 1, "Concat", [1]], [-1, 1, "C3k2", [128, False]]),
        *(_UPSAMPLE, [[-1, 1], 1, "Concat", [1]], [-1, 1, "C3k2", [64, False]]),
        *([-1, 1, "Conv", [64, 3, 2]], [[-1, 7], 1, "Concat", [1]], [-1, 1, "C3k2", [128, False]]),
        *([-1, 1, "Conv", [128, 3, 2]], [[-1, 4], 1, "Concat", [1]], [-1, 1, "C3k2", [256, True]]),
        [[10, 13, 16], 1, "Detect", ["nc"]],
    ],
}


def _write_split(contest: Contest, name: str, records: Records) -> None:
    images, labels = contest.folder / "images" / name, contest.folder / "labels" / name
    images.mkdir(parents=True)
    labels.mkdir(parents=True)
    for index, path in enumerate(records.paths.tolist()):
        os.symlink(path, images / f"{index}.jpg")
        objects = records.objects.of_image(index)
        objects = objects[~objects.ignored]
        low, high = np.split(objects.xyxy / np.tile(records.sizes[index], 2), 2, axis=1)
        np.savetxt(labels / f"{index}.txt", np.column_stack([objects.label, (low + high) / 2, high - low]), "%g")


def compete(contest: Contest) -> Iterator[tuple[float, float]]:
    os.environ.update(YOLO_CONFIG_DIR=str(contest.folder), YOLO_OFFLINE="true", YOLO_AUTOINSTALL="false")
    from ultralytics import YOLO

    _write_split(contest, "train", contest.train)
    _write_split(contest, "val", contest.train[:8])  # it must have one, and should lose no time to it
    data, network = contest.folder / "data.yaml", contest.folder / "network.yaml"
    splits = {"path": str(contest.folder), "train": "images/train", "val": "images/val"}
    data.write_text(yaml.safe_dump(splits | {"names": list(contest.train.classes)}))
    network.write_text(yaml.safe_dump(_NETWORK | {"nc": len(contest.train.classes)}))
    snapshots, started = [], time.monotonic()

    def bring_weights(trainer) -> None:  # noqa: ANN001
        set_up(Compute(device="cpu"), RankContext())  # it would leave a core unused
        for model in (trainer.model, trainer.ema.ema):
            stem, *rest = list(resnet18(contest.weights).requires_grad_(False).children())[:-2]
            model.model[0].m = torch.nn.Sequential(torch.nn.Sequential(Normalize(MEAN, STD), stem), *rest)

    def keep(trainer, is_last: bool = False) -> None:  # noqa: ANN001
        spent = time.monotonic() - started
        if is_last or (len(snapshots) < len(SCORED_AT) - 1 and spent > SCORED_AT[len(snapshots)] * contest.seconds):
            snapshots.append((spent, copy.deepcopy(trainer.ema.ema)))

    model = YOLO(network, task="detect")
    model.add_callback("on_train_start", bring_weights)
    model.add_callback("on_train_batch_end", keep)
    model.add_callback("on_train_end", lambda trainer: keep(trainer, is_last=True))
    # Its usual three epochs of warm-up, at one step in 64 images, would use up the whole budget.
    short_run = {"time": contest.seconds / 3600, "epochs": 4, "warmup_epochs": 0.2, "nbs": 16, "mosaic": 0.0}
    model.train(
        data=data, imgsz=_SIDE, freeze=1, device="cpu", val=False, plots=False, project=contest.folder, **short_run
    )
    for spent, weights in snapshots:
        model.model, model.predictor = weights.float().eval(), None
        results = (
            model.predict(path, imgsz=_SIDE, conf=0.001, iou=0.5, verbose=False)[0]
            for path in contest.test.paths.tolist()
        )
        yield spent, contest.score((each.boxes.xyxy, each.boxes.conf, each.boxes.cls) for each in results)
