"""The store fill and a fully unfrozen step, each beside its floor, and the step beside torchvision's Faster R-CNN.

python benchmarks/speed.py DATA [--device cuda]
"""

import argparse
import dataclasses
import itertools
import tempfile
import time
from collections.abc import Callable, Iterable
from typing import Any

import torch
from bare import bare_seconds
from contenders import IMAGE_SIZE, faster_rcnn

from detector.data.loader import loading
from detector.data.sampler import epoch_batches
from detector.model.network import FrozenPart
from detector.plan import make_plan
from detector.settings import Settings
from detector.training.features import checked_digests, make_samples
from detector.training.launch import Seat
from detector.training.loop import Trainer
from detector.training.session import Session
from detector.training.train import first_model

_BATCH_SIZE, _WARM_UP = 8, 4


def fill(settings: Settings, images: int) -> None:
    with (
        tempfile.TemporaryDirectory() as cache,
        Session(dataclasses.replace(settings, cache=cache), Seat(quiet=True)) as session,
    ):
        plan = make_plan(settings)
        model, records, dtype = (
            first_model(plan).to(session.device),
            plan.train[:images],
            session.hardware.backbone_dtype,
        )
        shapes = [model.framing.shape(*size) for size in records.sizes.tolist()]
        checked_digests(records.paths.tolist(), session)
        before, started = bare_seconds(model, shapes[::4], dtype), time.monotonic()
        make_samples([records], FrozenPart(model, dtype, session.device), session, flip=True)
        ours = time.monotonic() - started
        bare = 4 * (before + bare_seconds(model, shapes[2::4], dtype))
    views = 2 * len(records)
    print(
        f"fill, {settings.backbone}: {views / ours:.1f} views/s, bare {views / bare:.1f}, {bare / ours:.0%}", flush=True
    )


def images_per_second(step: Callable[[Any], None], batches: Iterable[Any], device: torch.device) -> float:
    def now() -> float:
        if device.type == "cuda":
            torch.cuda.synchronize()
        return time.monotonic()

    batches = iter(batches)
    for batch in itertools.islice(batches, _WARM_UP):
        step(batch)
    started = now()
    return _BATCH_SIZE * sum(step(batch) is None for batch in batches) / (now() - started)


def unfrozen_step(settings: Settings, steps: int) -> None:
    plan = make_plan(dataclasses.replace(settings, backbone="resnet18", unfreeze="all", batch_size=_BATCH_SIZE))
    with Session(plan.settings, Seat(quiet=True)) as session:
        device, hardware = session.device, session.hardware
        frozen = FrozenPart(first_model(plan).to(device), hardware.backbone_dtype, device)
        (samples,) = make_samples([plan.train], frozen, session, flip=True)
        trainer = Trainer(plan.settings, samples, samples, frozen, session, journal=None)
        trainer.calibrate()
        order = epoch_batches(samples.shapes[: len(samples)], _BATCH_SIZE, 0, 0)[: _WARM_UP + steps]

        def ours(job: tuple) -> None:
            trainer._backward(*job)
            trainer.learner.update(0)

        held = [([each.to(device) for each in passes], real) for passes, real in map(trainer._share(0), order)]
        in_memory = [images_per_second(ours, zip(held, order, strict=True), device)]
        with loading(trainer._share(0), order, hardware.workers(augmenting=True), device.type == "cuda") as loaded:
            with_loader = images_per_second(ours, zip(loaded, order, strict=True), device)
        in_memory.append(images_per_second(ours, zip(held, order, strict=True), device))
    print(
        f"unfrozen step: {with_loader:.1f} images/s, in memory {max(in_memory):.1f}, {with_loader / max(in_memory):.0%}"
    )

    model = faster_rcnn.build(plan.weights, len(plan.train.classes), slim=False)
    model.to(device, memory_format=torch.channels_last)
    optimiser = torch.optim.AdamW(model.parameters(), 1e-5, fused=True)
    held = [
        (
            [image.to(device) for image in images],
            [{key: each.to(device) for key, each in one.items()} for one in targets],
        )
        for images, targets in itertools.islice(faster_rcnn.batches(plan.train, _BATCH_SIZE), _WARM_UP + steps // 8)
    ]
    theirs = images_per_second(lambda batch: faster_rcnn.step(model, optimiser, *batch), held, device)
    print(f"torchvision Faster R-CNN, in memory: {theirs:.1f} images/s; ours is {with_loader / theirs:.1f} times that")


def measure_all(data: str, device: str) -> None:
    settings = Settings(data=(data,), device=device, image_size=IMAGE_SIZE)
    for backbone, images in (("dinov2-small", 240), ("resnet18", 800)):
        fill(dataclasses.replace(settings, backbone=backbone), images)
    unfrozen_step(settings, steps=90 if device == "cuda" else 24)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data")
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    measure_all(**vars(parser.parse_args()))
