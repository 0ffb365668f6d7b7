"""From records to samples: check the images, then fill the feature store with all ranks together."""

import os
import shutil
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from detector.cache import claim
from detector.data.annotations import refuse
from detector.data.digests import image_digests
from detector.data.records import Records
from detector.data.sampler import passes
from detector.data.samples import Samples
from detector.data.store import FeatureStore, ResidentStore
from detector.errors import UserError
from detector.files import replacing
from detector.model.network import FrozenPart, Model
from detector.progress import byte_size
from detector.tasks.base import Workshop
from detector.training.lanes import side_by_side
from detector.training.session import Session

_BATCHES_PER_SHARD = 4
_SPARE_BYTES = 200e6  # left free for checkpoints
_RESIDENT_SHARE = 1 / 3  # of a GPU's free memory; the rest is for the model


def make_samples(splits: Sequence[Records], frozen: FrozenPart, session: Session, flip: bool = False) -> list[Samples]:
    """The splits as the model's task takes them, with their features stored unless the session streams.

    With `flip`, the first split gets mirror images too.
    """
    model = frozen.model
    splits = [_chosen(records, model, session) for records in splits]
    digests = iter(checked_digests([path for records in splits for path in records.paths.tolist()], session))
    samples: list[Samples] = []
    for records in splits:
        mine = [next(digests) for _ in range(len(records))]
        prepared = model.task.prepared(records, Workshop(session.cache, mine, session.share))
        samples.append(Samples(prepared, model.framing, mine, flip and not samples))
    if model.cut and not session.streaming:
        store = _filled_store(samples, frozen, session)
        for each in samples:
            each.store = store
    return samples


def keep_on_device(splits: Sequence[Samples], session: Session) -> None:
    """Let splits that are read every epoch keep their stored features in the device's memory, if it has room."""
    store, room = splits[0].store, session.hardware.spare_device_bytes() * _RESIDENT_SHARE
    if not room or session.seat.shares_gpu or not isinstance(store, FeatureStore):
        return
    if (size := sum(shard.stat().st_size for shard in _shards_in_use(store, splits))) <= room:
        session.say(f"Features: keeping {byte_size(size)} in the GPU's memory")
        resident = ResidentStore(store, session.device)
        for each in splits:
            each.store = resident


def _shards_in_use(store: FeatureStore, splits: Sequence[Samples]) -> set[Path]:
    return {store.path_of(key) for samples in splits for key in samples.keys.tolist()}


def _chosen(records: Records, model: Model, session: Session) -> Records:
    chosen, task = records[model.task.chosen(records)], model.blueprint.settings.task
    if not len(chosen):
        raise UserError(f"The {task} task can use none of a split's {len(records)} images.")
    if len(chosen) < len(records):
        session.say(f"The {task} task leaves out {len(records) - len(chosen)} of a split's {len(records)} images")
    return chosen


def checked_digests(paths: list[str], session: Session) -> list[str]:
    def check() -> list[str]:
        cache = None if session.streaming else session.cache
        digests, problems = image_digests(paths, cache, session.hardware.cpus, session.seat.should_stop)
        refuse(problems)
        return digests

    session.publish(phase="checking images")
    digests = session.world.from_main(check)
    session.stop_if_asked()
    return digests


def _filled_store(splits: list[Samples], frozen: FrozenPart, session: Session) -> FeatureStore:
    store = FeatureStore.at(session.cache, frozen.recipe)
    if session.world.is_main:
        session.enter_context(claim(store.folder, session.seat.job))
        store.label(frozen.recipe)
    # A second round picks up shards that were damaged, or that another job seemed to have in hand.
    for round_number in range(3):
        shards = session.world.from_main(lambda: _missing_shards(splits, store, frozen, session))
        if not shards:
            if not round_number:
                session.say(f"Features: all are in the store at {store.folder}")
            break
        _fill(shards, splits, store, frozen, session)
    else:
        raise UserError(f"Features keep vanishing from {store.folder}. Choose another --cache.")
    store = session.world.from_main(lambda: store)  # another node's listing of the folder may lag
    return _staged(store, splits, session) if session.seat.local_disk else store


def _missing_shards(
    splits: list[Samples], store: FeatureStore, frozen: FrozenPart, session: Session
) -> list[tuple[int, np.ndarray]]:
    """Which split and which of its images make up each shard that is still to be computed."""
    store.scan()
    shards, size = [], 0.0
    for number, samples in enumerate(splits):
        missing = np.flatnonzero(~store.holds(samples.keys))
        missing = missing[np.argsort(missing % len(samples), kind="stable")]  # each image beside its mirror image
        by_crops = samples.framing.fit == "regions"
        for images in passes(missing, samples.shapes, 1 if by_crops else _BATCHES_PER_SHARD * frozen.batch_size):
            shards.append((number, images))
        views = samples.region_counts.clip(1) if by_crops else np.ones(len(samples.keys))
        if len(missing):  # every shape has about the area of the commonest
            typical = np.argmax(samples.shapes == np.bincount(samples.shapes[missing]).argmax())
            size += views[missing].sum() * frozen.stored_bytes(samples.framing.shape(*samples.records.sizes[typical]))
    if shards:
        free = shutil.disk_usage(store.folder).free
        if size + _SPARE_BYTES > free:
            raise UserError(
                f"The features need {byte_size(size)}, with {byte_size(_SPARE_BYTES)} to spare, and {store.folder} "
                f"has {byte_size(free)} free. Name a larger disk with --cache, make room with "
                "`detector cache prune`, lower --image-size, or stream with --cache none."
            )
        session.say(
            f"Features: storing {sum(len(images) for _, images in shards)} views, {byte_size(size)}, at {store.folder}"
        )
    # Jobs that fill one store at once go through it in different orders, and so share the work.
    return [shards[index] for index in np.random.default_rng().permutation(len(shards))]


def _read(
    splits: list[Samples], store: FeatureStore, shard: tuple[int, np.ndarray]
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
    splits: list[Samples],
    store: FeatureStore,
    frozen: FrozenPart,
    session: Session,
) -> None:
    def compute(shard: tuple[list[bytes], list[int], Tensor | None]) -> tuple[list[bytes], list[list[Tensor]]] | None:
        keys, views, pixels = shard
        if pixels is None or store.shard_path(keys).exists():
            return None
        parts = []
        for chunk in pixels.split(frozen.batch_size):
            if session.seat.should_stop():
                return None
            parts.append(frozen.as_stored(chunk))
        columns = [torch.cat(column).cpu().split(views) for column in zip(*parts, strict=True)]
        return keys, [[column[row] for column in columns] for row in range(len(keys))]

    world, total = session.world, sum(len(images) for _, images in shards)
    with (
        session.loading(partial(_read, splits, store), shards[world.rank :: world.size]) as loaded,
        side_by_side(compute, loaded, session.device) as computed,
        session.progress("Features", total) as advance,
    ):
        done = 0
        for start in range(0, len(shards), world.size):
            if entries := next(computed, None):
                store.write(*entries)  # here, so that no lane waits for the disk
            session.stop_if_asked()
            done += sum(len(images) for _, images in shards[start : start + world.size])
            advance(done)
            session.publish_now_and_then(phase=f"storing features, {done}/{total}", advanced=True)


def _staged(store: FeatureStore, splits: list[Samples], session: Session) -> FeatureStore:
    """A copy of the shards in use on each node's own disk, or the shared store where they do not fit."""
    assert session.seat.local_disk
    local = FeatureStore(session.seat.local_disk / f"detector-{os.getuid()}-{session.seat.job}" / store.folder.name)
    failed = False
    if session.seat.local_rank == 0:
        session.callback(shutil.rmtree, local.folder.parent, ignore_errors=True)
        try:
            for shard in _shards_in_use(store, splits):
                if not session.seat.should_stop():
                    with replacing(local.folder / shard.name) as copy:
                        shutil.copyfile(shard, copy)
        except OSError:
            failed = True
    session.stop_if_asked()
    if session.world.any(failed)[0]:
        session.say(
            f"Features: could not copy them to {session.seat.local_disk} on every node; reading the shared store"
        )
        return store
    session.say(f"Features: copied to {local.folder}")
    local.scan()
    return local
