"""From records to datasets: check the images, then fill the feature store with all ranks together."""

import os
import shutil
from collections.abc import Sequence
from contextlib import suppress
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
from detector.data.transforms.views import orientations
from detector.features.cache import claim, label, store_folder
from detector.features.frozen import FrozenBackbone
from detector.features.store import FeatureStore, ResidentStore, StoredDataset
from detector.runtime.parallel import parallel_map
from detector.runtime.runtime import Runtime
from detector.tasks.base import PrepareContext
from detector.tasks.model import Model
from detector.utils.errors import UserError
from detector.utils.files import as_text, describe, replacing
from detector.utils.progress import byte_size

Shard = tuple[int, np.ndarray]  # which split, and which of its rows

_BATCHES_PER_SHARD = 4
_ROUNDS = 3
_SPARE_BYTES = 200e6  # left free for checkpoints
_RESIDENT_SHARE = 1 / 3  # of a GPU's free memory; the rest is for the model


def make_datasets(
    splits: Sequence[Records], frozen: FrozenBackbone, runtime: Runtime, training: bool = False
) -> list[DetectionDataset]:
    """The splits as the model's task takes them, with their features stored unless the run streams.

    With `training`, the first split is learned from: it gets flips and turns, and is not stored if its pixels vary.
    """
    model, settings = frozen.model, frozen.model.config.settings
    splits = [_chosen(records, model, runtime) for records in splits]
    digests = iter(checked_digests([path for records in splits for path in records.paths.tolist()], runtime))
    datasets: list[StoredDataset] = []
    for records in splits:
        mine = [next(digests) for _ in range(len(records))]
        prepared = model.task.prepared(
            records, PrepareContext(runtime.cache, mine, model.config.pixel_range, runtime.share)
        )
        moves = (settings.flip, settings.vertical_flip, settings.quarter_turns)
        views = orientations(*moves) if training and not datasets else [0]
        datasets.append(StoredDataset(prepared, model.resize_policy, mine, views))
    if model.cut and not runtime.streaming:
        stored = datasets[1:] if training and model.pixel_augmentation else datasets
        store = _filled_store(stored, frozen, runtime)
        warning_is_due = torch.tensor(runtime.comm.is_main and not runtime.context.quiet).share_memory_()
        for each in stored:
            each.store, each.warning_is_due = store, warning_is_due
    return list(datasets)


def keep_on_device(splits: Sequence[DetectionDataset], runtime: Runtime) -> None:
    """Let splits that are read every epoch keep their stored features in the device's memory, if it has room."""
    store, room = splits[0].store, runtime.hardware.spare_device_bytes() * _RESIDENT_SHARE
    if not room or runtime.context.shares_gpu or not isinstance(store, FeatureStore):
        return
    try:
        size = sum(shard.stat().st_size for shard in _shards_in_use(store, splits))
    except OSError:  # the store has just been deleted
        return
    if size <= room:
        runtime.say(f"Features: keeping {byte_size(size)} in the GPU's memory")
        resident = ResidentStore(store, runtime.device)
        for each in splits:
            each.store, each.is_on_device = resident, True


def _shards_in_use(store: FeatureStore, splits: Sequence[DetectionDataset]) -> set[Path]:
    return {store.path_of(key) for dataset in splits for key in dataset.keys.tolist()}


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
        runtime.note(f"{as_text(problem.file)}: {problem.message}")
    runtime.stop_if_asked()
    return digests


def _filled_store(splits: Sequence[DetectionDataset], frozen: FrozenBackbone, runtime: Runtime) -> FeatureStore:
    store = FeatureStore(store_folder(runtime.cache, frozen.cache_key))
    if runtime.comm.is_main:
        with suppress(OSError):  # a read-only store will do if nothing is missing
            runtime.enter_context(claim(store.folder, runtime.context.job))
            label(store.folder, frozen.cache_key)
    # Later rounds pick up shards that were damaged or deleted, or that another job seemed to have in hand.
    for round_number in range(_ROUNDS + 1):
        shards = runtime.comm.from_main(partial(_missing_shards, splits, store, frozen.batch_size))
        if not shards:
            if not round_number:
                runtime.say(f"Features: all are in the store at {as_text(str(store.folder))}")
            break
        if round_number == _ROUNDS:
            raise UserError(runtime.comm.from_main(partial(_why_still_missing, shards, splits, store)))
        runtime.comm.from_main(partial(_prepare_to_fill, shards, splits, store, frozen, runtime))
        _fill(shards, splits, store, frozen, runtime)
    store = runtime.comm.from_main(lambda: store)  # another node's listing of the folder may lag
    return _staged(store, splits, runtime) if runtime.context.local_disk else store


def _missing_shards(splits: Sequence[DetectionDataset], store: FeatureStore, batch_size: int) -> list[Shard]:
    store.scan()
    shards = []
    for number, dataset in enumerate(splits):
        missing = np.flatnonzero(~store.holds(dataset.keys))
        missing = missing[np.argsort(dataset.rows.image[missing], kind="stable")]  # each image beside its other views
        size = 1 if dataset.resize_policy.fit == "regions" else _BATCHES_PER_SHARD * batch_size
        shards += [(number, rows) for rows in microbatches(missing, dataset.shapes, size)]
    # Jobs that fill one store at once go through it in different orders, and so share the work.
    return [shards[index] for index in np.random.default_rng().permutation(len(shards))]


def _stored_size(shards: list[Shard], splits: Sequence[DetectionDataset], frozen: FrozenBackbone) -> float:
    size = 0.0
    for number in {number for number, _ in shards}:
        dataset, missing = splits[number], np.concatenate([rows for split, rows in shards if split == number])
        by_crops = dataset.resize_policy.fit == "regions"
        views = dataset.region_counts[dataset.rows.image[missing]].clip(1).sum() if by_crops else len(missing)
        # Every shape has about the area of the commonest.
        typical = np.argmax(dataset.shapes == np.bincount(dataset.shapes[missing]).argmax())
        size += views * frozen.stored_bytes(
            dataset.resize_policy.shape(*dataset.records.sizes[dataset.rows.image[typical]])
        )
    return size


def _prepare_to_fill(
    shards: list[Shard],
    splits: Sequence[DetectionDataset],
    store: FeatureStore,
    frozen: FrozenBackbone,
    runtime: Runtime,
) -> None:
    """Refuse a store that cannot be written or lacks the room."""
    views, size = sum(len(rows) for _, rows in shards), _stored_size(shards, splits, frozen)
    try:
        label(store.folder, frozen.cache_key)
        free = shutil.disk_usage(store.folder).free
    except OSError as error:
        raise UserError(
            f"{store.folder} lacks the features of {views} views, and cannot be written: {describe(error)}. "
            "Name another folder with --cache, or stream with --cache none."
        ) from None
    if size + _SPARE_BYTES > free:
        raise UserError(
            f"The features need {byte_size(size)}, with {byte_size(_SPARE_BYTES)} to spare, and {store.folder} "
            f"has {byte_size(free)} free. Name a larger disk with --cache, make room with "
            "`detector cache prune`, lower --image-size, or stream with --cache none."
        )
    runtime.say(f"Features: storing {views} views, {byte_size(size)}, at {as_text(str(store.folder))}")


def _why_still_missing(shards: list[Shard], splits: Sequence[DetectionDataset], store: FeatureStore) -> str:
    wanted = {store.shard_path(splits[number].keys[rows].tolist()) for number, rows in shards}
    if blocked := sorted(wanted & store.unreadable.keys()):
        return f"{blocked[0]}: {store.unreadable[blocked[0]]}. Make it readable, delete it, or choose another --cache."
    return f"Features keep vanishing from {store.folder}. Choose another --cache."


def _read(
    splits: Sequence[DetectionDataset], store: FeatureStore, shard: Shard
) -> tuple[list[bytes], list[int], Tensor | None]:
    """A shard's keys, each entry's number of views, and their pixels; no pixels if another job has written it."""
    dataset, rows = splits[shard[0]], shard[1]
    keys = dataset.keys[rows].tolist()
    if store.shard_path(keys).exists():
        return keys, [], None
    pixels = dataset.pixels_of(rows)
    return keys, [len(each) for each in pixels], torch.cat(pixels)


def _fill(
    shards: list[Shard],
    splits: Sequence[DetectionDataset],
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
        tensors = [torch.cat(column).cpu() for column in zip(*parts, strict=True)]
        if frozen.stored_dtype == torch.float16 and any(each.isinf().any() for each in tensors):
            raise UserError("The features are too large for fp16. Check --weights, or pass --precision bf16.")
        columns = [each.split(views) for each in tensors]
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
                with suppress(FileNotFoundError):  # the store was deleted under the write; the next round makes up
                    store.write(*entries)  # here, so that no compute thread waits for the disk
            runtime.stop_if_asked()
            done += sum(len(images) for _, images in shards[start : start + comm.size])
            advance(done)
            runtime.publish_now_and_then(phase=f"storing features, {done}/{total}", advanced=True)


def _staged(store: FeatureStore, splits: Sequence[DetectionDataset], runtime: Runtime) -> FeatureStore:
    """A copy of the shards in use on each node's own disk, or the shared store where they do not fit."""
    assert runtime.context.local_disk
    local = runtime.context.local_disk / f"detector-{os.getuid()}-{runtime.context.job}" / store.folder.name
    failed = False
    if runtime.context.local_rank == 0:
        runtime.callback(shutil.rmtree, local.parent, ignore_errors=True)
        try:
            for shard in _shards_in_use(store, splits):
                if not runtime.context.should_stop():
                    with replacing(local / shard.name) as copy:
                        shutil.copyfile(shard, copy)
        except OSError:
            failed = True
    runtime.stop_if_asked()
    if runtime.comm.any(failed)[0]:
        runtime.say(
            f"Features: could not copy them to {runtime.context.local_disk} on every node; reading the shared store"
        )
        return store
    runtime.say(f"Features: copied to {local}")
    return store.copied_to(local)
