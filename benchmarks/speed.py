"""The store fill, a head step and a fully unfrozen step, each beside its floor; and torchvision's Faster R-CNN.

python benchmarks/speed.py DATA [--device cuda]
"""

import argparse
import dataclasses
import itertools
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from statistics import median

import torch
from bare import bare_seconds
from contenders import IMAGE_SIZE, faster_rcnn

from detector.config.settings import Settings
from detector.data.loading.sampler import epoch_batches
from detector.features.fill import checked_digests, keep_on_device, make_datasets
from detector.features.frozen import FrozenBackbone
from detector.runtime.context import RankContext
from detector.runtime.runtime import Runtime
from detector.training.plan import Plan, make_plan
from detector.training.train import first_model
from detector.training.trainer import Trainer

_BATCH_SIZE, _WARM_UP, _TURNS = 8, 4, 3


def fill(settings: Settings, images: int) -> None:
    with (
        tempfile.TemporaryDirectory() as cache,
        Runtime(dataclasses.replace(settings, cache=cache), RankContext(quiet=True)) as runtime,
    ):
        plan = make_plan(settings)
        model, records, dtype = (
            first_model(plan).to(runtime.device),
            plan.train[:images],
            runtime.hardware.backbone_dtype,
        )
        shapes = [model.resize_policy.shape(*size) for size in records.sizes.tolist()]
        checked_digests(records.paths.tolist(), runtime)
        before, started = bare_seconds(model, shapes[::4], dtype), time.monotonic()
        make_datasets([records], FrozenBackbone(model, dtype, runtime.device), runtime, training=True)
        ours = time.monotonic() - started
        bare = 4 * (before + bare_seconds(model, shapes[2::4], dtype))
    views = 2 * len(records)
    print(
        f"fill, {settings.backbone}: {views / ours:.1f} views/s, bare {views / bare:.1f}, {bare / ours:.0%}", flush=True
    )


def images_per_second(step: Callable[..., object], jobs: Iterable[tuple], device: torch.device) -> float:
    def now() -> float:
        if device.type == "cuda":
            torch.cuda.synchronize()
        return time.monotonic()

    jobs = iter(jobs)
    for job in itertools.islice(jobs, _WARM_UP):
        step(*job)
    started = now()
    steps = sum(1 for _ in itertools.starmap(step, jobs))
    return _BATCH_SIZE * steps / (now() - started)


@contextmanager
def training(plan: Plan) -> Iterator[Trainer]:
    """A trainer that is ready for steps, and writes nothing."""
    with Runtime(plan.settings, RankContext(quiet=True)) as runtime:
        frozen = FrozenBackbone(first_model(plan).to(runtime.device), runtime.hardware.backbone_dtype, runtime.device)
        (samples,) = make_datasets([plan.train], frozen, runtime, training=True)
        keep_on_device([samples], runtime)
        trainer = Trainer(plan.settings, samples, samples, frozen, runtime)
        trainer.calibrate()
        yield trainer


def step_beside_memory(title: str, plan: Plan, steps: int) -> float:
    """Images a second with the loader. It takes turns with the same steps from memory, as a machine's speed drifts."""
    with training(plan) as trainer:
        device, samples, loaded, in_memory = trainer.runtime.device, trainer.train, [], []
        order = epoch_batches(samples.image_shapes, _BATCH_SIZE, 0, 0)[: _WARM_UP + steps]
        held = [
            batch._replace(microbatches=[each.to(device) for each in batch.microbatches])
            for batch in map(trainer.loader(0), order)
        ]
        for _ in range(_TURNS):
            in_memory.append(images_per_second(trainer.step, zip(held), device))
            with trainer.loading(0, order) as batches:
                loaded.append(images_per_second(trainer.step, zip(batches), device))
    ours, floor = median(loaded), median(in_memory)
    print(f"{title}: {ours:.1f} images/s, in memory {floor:.1f}, {ours / floor:.0%}", flush=True)
    return ours


def unfrozen_step(settings: Settings, steps: int) -> None:
    plan = make_plan(dataclasses.replace(settings, backbone="resnet18", unfreeze="all"))
    ours, device = step_beside_memory("unfrozen step", plan, steps), torch.device(settings.device)
    model = faster_rcnn.build(plan.weights, len(plan.train.classes), slim=False)
    model.to(device, memory_format=torch.channels_last)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-5, fused=True)
    held = [
        (
            [image.to(device) for image in images],
            [{key: each.to(device) for key, each in one.items()} for one in targets],
        )
        for images, targets in itertools.islice(faster_rcnn.batches(plan.train, _BATCH_SIZE), _WARM_UP + steps // 8)
    ]
    theirs = images_per_second(partial(faster_rcnn.step, model, optimizer), held, device)
    print(f"torchvision Faster R-CNN, in memory: {theirs:.1f} images/s; ours is {ours / theirs:.1f} times that")


def measure_all(data: str, device: str) -> None:
    settings = Settings(data=(data,), device=device, unfreeze="none", image_size=IMAGE_SIZE, batch_size=_BATCH_SIZE)
    for backbone, images in (("dinov2-small", 240), ("resnet18", 800)):
        fill(dataclasses.replace(settings, backbone=backbone), images)
    step_beside_memory("head step", make_plan(settings), steps=90)
    unfrozen_step(settings, steps=90 if device == "cuda" else 32)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data")
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    measure_all(**vars(parser.parse_args()))
