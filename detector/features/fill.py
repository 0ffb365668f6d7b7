"""From records to samples: check the images, then fill the feature store with all ranks together."""

import os
import shutil
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from detector.data.digests import image_digests
from detector.data.formats.annotations import Problem, refuse
from detector.data.loading.dataset import DetectionDataset
from detector.data.loading.sampler import microbatches
from detector.data.records import Records
from detector.features.cache import claim
from detector.features.frozen import FrozenBackbone
from detector.features.store import FeatureStore, ResidentStore
from detector.runtime.parallel import parallel_map
from detector.runtime.runtime import Runtime
from detector.tasks.base import PrepareContext
from detector.tasks.model import Model
from detector.utils.errors import UserError
from detector.utils.files import replacing
from detector.utils.progress import byte_size

_BATCHES_PER_SHARD = 4
_SPARE_BYTES = 200e6  # left free for checkpoints
_RESIDENT_SHARE = 1 / 3  # of a GPU's free memory; the rest is for the model


def make_datasets(
    splits: Sequence[Records], frozen: FrozenBackbone, runtime: Runtime, flip: bool = False
) -> list[DetectionDataset]:
    """The splits as the model's task takes them, with their features stored unless the session streams.

    With `flip`, the first split gets mirror images too.
    """
    model = frozen.model
    splits = [_chosen(records, model, runtime) for records in splits]
    digests = iter(checked_digests([path for records in splits for path in records.paths.tolist()], runtime))
    samples: list[DetectionDataset] = []
    for records in splits:
        mine = [next(digests) for _ in range(len(records))]
        prepared = model.task.prepared(records, PrepareContext(runtime.cache, mine, runtime.share))
        samples.append(DetectionDataset(prepared, model.resize_policy, mine, flip and not samples))
    if model.cut and not runtime.streaming:
        store = _filled_store(samples, frozen, runtime)
        for each in samples:
            each.store = store
    return samples


def keep_on_device(splits: Sequence[DetectionDataset], runtime: Runtime) -> None:
    """Let splits that are read every epoch keep their stored features in the device's memory, if it has room."""
    store, room = splits[0].store, runtime.hardware.spare_device_bytes() * _RESIDENT_SHARE
    if not room or runtime.context.shares_gpu or not isinstance(store, FeatureStore):
        return
    if (size := sum(shard.stat().st_size for shard in _shards_in_use(store, splits))) <= room:
        runtime.say(f"Features: keeping {byte_size(size)} in the GPU's memory")
        resident = ResidentStore(store, runtime.device)
        for each in splits:
            each.store, each.is_on_device = resident, True


def _shards_in_use(store: FeatureStore, splits: Sequence[DetectionDataset]) -> set[Path]:
    return {store.path_of(key) for samples in splits for key in samples.keys.tolist()}


def _chosen(records: Records, model: Model, runtime: Runtime) -> Records:
    chosen, task = records[model.task.chosen(records)], model.config.settings.task
    if not len(chosen):
        raise UserError(f"The {task} task can use none of a split's {len(records)} images.")
    if len(chosen) < len(records):
        runtime.say(f"The {task} task leaves out {len(records) - len(chosen)} of a split's {len(records)} images")
    return chosen


def checked_digests(paths: list[str], runtime: Runtime) -> list[str]:
    def check() -> tuple[list[str], list[Problem]]:
        cache = None if runtime.streaming else runtime.cache
        digests, problems = image_digests(paths, cache, runtime.hardware.cpus, runtime.context.should_stop)
        refuse(problems)
        return digests, problems

    runtime.publish(phase="checking images")
    digests, problems = runtime.comm.from_main(check)
    for problem in problems:
        runtime.note(f"{problem.file}: {problem.message}")
    runtime.stop_if_asked()
    return digests


def _filled_store(splits: list[DetectionDataset], frozen: FrozenBackbone, runtime: Runtime) -> FeatureStore:
    store = FeatureStore.at(runtime.cache, frozen.cache_key)
    if runtime.comm.is_main:
        runtime.enter_context(claim(store.folder, runtime.context.job))
        store.label(frozen.cache_key)
    # A second round picks up shards that were damaged, or that another job seemed to have in hand.
    for round_number in range(3):
        shards = runtime.comm.from_main(lambda: _missing_shards(splits, store, frozen, runtime))
        if not shards:
            if not round_number:
                runtime.say(f"Features: all are in the store at {store.folder}")
            break
        _fill(shards, splits, store, frozen, runtime)
    else:
        raise UserError(f"Features keep vanishing from {store.folder}. Choose another --cache.")
    store = runtime.comm.from_main(lambda: store)  # another node's listing of the folder may lag
    return _staged(store, splits, runtime) if runtime.context.local_disk else store


def _missing_shards(
    splits: list[DetectionDataset], store: FeatureStore, frozen: FrozenBackbone, runtime: Runtime
) -> list[tuple[int, np.ndarray]]:
    """Which split and which of its images make up each shard that is still to be computed."""
    store.scan()
    shards, size = [], 0.0
    for number, samples in enumerate(splits):
        missing = np.flatnonzero(~store.holds(samples.keys))
        missing = missing[np.argsort(missing % len(samples), kind="stable")]  # each image beside its mirror image
        by_crops = samples.resize_policy.fit == "regions"
        for images in microbatches(missing, samples.shapes, 1 if by_crops else _BATCHES_PER_SHARD * frozen.batch_size):
            shards.append((number, images))
        views = samples.region_counts.clip(1) if by_crops else np.ones(len(samples.keys))
        if len(missing):  # every shape has about the area of the commonest
            typical = np.argmax(samples.shapes == np.bincount(samples.shapes[missing]).argmax())
            size += views[missing].sum() * frozen.stored_bytes(
                samples.resize_policy.shape(*samples.records.sizes[typical])
            )
    if shards:
        free = shutil.disk_usage(store.folder).free
        if size + _SPARE_BYTES > free:
            raise UserError(
                f"The features need {byte_size(size)}, with {byte_size(_SPARE_BYTES)} to spare, and {store.folder} "
                f"has {byte_size(free)} free. Name a larger disk with --cache, make room with "
                "`detector cache prune`, lower --image-size, or stream with --cache none."
            )
        runtime.say(
            f"Features: storing {sum(len(images) for _, images in shards)} views, {byte_size(size)}, at {store.folder}"
        )
    # Jobs that fill one store at once go through it in different orders, and so share the work.
    return [shards[index] for index in np.random.default_rng().permutation(len(shards))]


def _read(
    splits: list[DetectionDataset], store: FeatureStore, shard: tuple[int, np.ndarray]
) -> tuple[list[bytes], list[int], Tensor | None]:
    """A shard's keys, each entry's number of views, and their pixels; no pixels if another job has written it."""
    samples, entries = splits[shard[0]], shard[1]
    keys = samples.keys[entries].tolist()
    if store.shard_path(keys).exists():
        return keys, [], None
    pixels = samples.pixels_of(entries)
    return keys, [len(each) for each in pixels], torch.cat(pixels)


def _fill(
    shards: list[tuple[int, np.ndarray]],
    splits: list[DetectionDataset],
    store: FeatureStore,
    frozen: FrozenBackbone,
    runtime: Runtime,
) -> None:
    def compute(shard: tuple[list[bytes], list[int], Tensor | None]) -> tuple[list[bytes], list[list[Tensor]]] | None:
        keys, views, pixels = shard
        if pixels is None or store.shard_path(keys).exists():
            return None
        parts = []
        for chunk in pixels.split(frozen.batch_size):
            if runtime.context.should_stop():
                return None
            parts.append(frozen.as_stored(chunk))
        columns = [torch.cat(column).cpu().split(views) for column in zip(*parts, strict=True)]
        return keys, [[column[row] for column in columns] for row in range(len(keys))]

    comm, total = runtime.comm, sum(len(images) for _, images in shards)
    with (
        runtime.loading(partial(_read, splits, store), shards[comm.rank :: comm.size]) as loaded,
        parallel_map(compute, loaded, runtime.device) as computed,
        runtime.progress("Features", total) as advance,
    ):
        done = 0
        for start in range(0, len(shards), comm.size):
            if entries := next(computed, None):
                store.write(*entries)  # here, so that no lane waits for the disk
            runtime.stop_if_asked()
            done += sum(len(images) for _, images in shards[start : start + comm.size])
            advance(done)
            runtime.publish_now_and_then(phase=f"storing features, {done}/{total}", advanced=True)


def _staged(store: FeatureStore, splits: list[DetectionDataset], runtime: Runtime) -> FeatureStore:
    """A copy of the shards in use on each node's own disk, or the shared store where they do not fit."""
    assert runtime.context.local_disk
    local = FeatureStore(
        runtime.context.local_disk / f"detector-{os.getuid()}-{runtime.context.job}" / store.folder.name
    )
    failed = False
    if runtime.context.local_rank == 0:
        runtime.callback(shutil.rmtree, local.folder.parent, ignore_errors=True)
        try:
            for shard in _shards_in_use(store, splits):
                if not runtime.context.should_stop():
                    with replacing(local.folder / shard.name) as copy:
                        shutil.copyfile(shard, copy)
        except OSError:
            failed = True
    runtime.stop_if_asked()
    if runtime.comm.any(failed)[0]:
        runtime.say(
            f"Features: could not copy them to {runtime.context.local_disk} on every node; reading the shared store"
        )
        return store
    runtime.say(f"Features: copied to {local.folder}")
    local.scan()
    return local
