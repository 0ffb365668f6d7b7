"""The one training loop, for every task, device and launcher."""

import math
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass

import numpy as np
import torch

from detector.config.settings import Settings, number
from detector.data.loading.dataset import Augmentation, Batch, DetectionDataset
from detector.data.loading.sampler import epoch_batches, microbatches, rank_microbatches, steps_per_epoch
from detector.features.frozen import FrozenBackbone
from detector.inference.scoring import MetricSums, added, metrics_of, normalizers_of, run_over
from detector.runtime.runtime import Runtime
from detector.training.logger import Journal, Progress
from detector.training.optimizer import Learner, add_to
from detector.utils.errors import Stopped, TrainingError
from detector.utils.progress import Advance

_LOG_STEPS = 10
_CALIBRATION_IMAGES = 32

# A rank's passes, and whether they count: one with no sample runs a stand-in, since DDP waits for every rank.
Loaded = tuple[list[Batch], bool]


@dataclass(frozen=True)
class Share:
    """Loads one rank's share of a step."""

    samples: DetectionDataset
    augmentation: Augmentation
    rank: int
    ranks: int
    accumulate: int

    def __call__(self, images: np.ndarray) -> Loaded:
        mine = rank_microbatches(images, self.samples.shapes, self.rank, self.ranks, self.accumulate)
        return [self.samples.batch(each, self.augmentation) for each in mine or [np.zeros(1, int)]], bool(mine)


class Trainer:
    def __init__(
        self,
        settings: Settings,
        train: DetectionDataset,
        val: DetectionDataset,
        frozen: FrozenBackbone,
        runtime: Runtime,
        journal: Journal,
    ) -> None:
        self.settings, self.train, self.val, self.frozen = settings, train, val, frozen
        self.runtime, self.journal, self.model = runtime, journal, frozen.model
        self.epochs, self.batch_size = number(settings.epochs), number(settings.batch_size)
        self.epoch_steps = steps_per_epoch(len(train), self.batch_size)
        self.learner = Learner(self.model, self.epochs * self.epoch_steps, runtime)
        self.progress = Progress()
        self._unlogged: MetricSums = {}  # this rank's sums since the last look, still on the device
        self._looked_at, self._unlogged_steps, self._unlogged_images = time.monotonic(), 0, 0

    def calibrate(self) -> None:
        """Measure the features of a few training images, once, before the first step."""
        images = self.train.records.spread(_CALIBRATION_IMAGES)
        batches = (self.train.batch(each) for each in microbatches(images, self.train.shapes, self.frozen.batch_size))
        self.model.calibrate(self.frozen.encode(batch) for batch in batches)

    def run(self) -> None:
        """Train to the last epoch, from wherever `progress` stands. Raises Stopped, once saved, if asked to stop."""
        progress, runtime = self.progress, self.runtime
        if runtime.comm.size > 1:
            # DDP regroups its gradients after its first step. Get that over with, so a resumed run adds in the same
            # order.
            self._backward(np.zeros(1, int), self.share(0)(np.zeros(0, int)))
        with runtime.progress("Training", self.learner.total_steps, progress.step) as advance:
            while True:
                # Before each epoch and after the last, so that one that ended just before a kill is still told.
                if progress.epochs and runtime.context.on_epoch and runtime.comm.is_main:
                    runtime.context.on_epoch(progress.epochs)
                if len(progress.epochs) == self.epochs:
                    return
                runtime.stop_if_asked()
                self._train_epoch(len(progress.epochs), advance)
                self._validate()
                self._save()

    def _train_epoch(self, epoch: int, advance: Advance) -> None:
        progress, runtime = self.progress, self.runtime
        steps = epoch_batches(self.train.shapes[: len(self.train)], self.batch_size, self.settings.seed, epoch)[
            progress.step - epoch * self.epoch_steps :
        ]
        self._looked_at = time.monotonic()
        with self.loading(epoch, steps) as loaded:
            for images, share in zip(steps, loaded, strict=True):
                tally = self.step(images, share)
                self._unlogged_steps += 1
                self._unlogged_images += len(images)
                add_to(self._unlogged, tally)
                stop, save = runtime.comm.any(runtime.context.should_stop(), self.journal.checkpoint_is_due())
                if stop or save or progress.step % _LOG_STEPS == 0 or progress.step % self.epoch_steps == 0:
                    self._look(tally)
                advance(progress.step)
                runtime.publish_now_and_then(step=progress.step, phase=f"epoch {epoch + 1}/{self.epochs}")
                if stop or save:
                    self._save()
                if stop:
                    raise Stopped

    def share(self, epoch: int) -> Share:
        settings, comm = self.settings, self.runtime.comm
        augmentation = Augmentation(settings.seed, epoch, self.model.task.noise, pixels=not self.model.cut)
        return Share(self.train, augmentation, comm.rank, comm.size, settings.accumulate)

    def loading(self, epoch: int, steps: list[np.ndarray]) -> AbstractContextManager[Iterator[Loaded]]:
        return self.runtime.loading(self.share(epoch), steps, self.train.is_on_device, augmenting=not self.model.cut)

    def step(self, images: np.ndarray, share: Loaded) -> MetricSums:
        """Learn from these images, given this rank's share of them. Returns its losses and counts."""
        tally = self._backward(images, share)
        self.learner.update(self.progress.step)
        self.progress.step += 1
        return tally

    def _backward(self, images: np.ndarray, share: Loaded) -> MetricSums:
        batches, is_real = share
        return self.learner.backward(
            [self.frozen.encode(batch) for batch in batches], normalizers_of(self.train, images), is_real
        )

    def _look(self, last_step: MetricSums) -> None:
        """Bring the sums since the last look together from all ranks, log them, and make sure that they are numbers."""
        gathered = self.runtime.comm.gather([added([self._unlogged]), added([last_step])])
        sums, last = (added(list(column)) for column in zip(*gathered, strict=True))
        losses = {name: float(value) / self._unlogged_steps for name, value in split_losses(sums).items()}
        if not math.isfinite(sum(losses.values())):
            raise self._diverged()
        progress, seconds = self.progress, time.monotonic() - self._looked_at
        progress.last_loss = float(sum(split_losses(last).values()))
        progress.tally = added([progress.tally, sums])
        self.journal.log_steps(progress.step, losses, self.learner.rates(), self._unlogged_images / seconds)
        self._unlogged, self._looked_at, self._unlogged_steps, self._unlogged_images = {}, time.monotonic(), 0, 0

    def _validate(self) -> None:
        progress = self.progress
        self.runtime.publish(step=progress.step, phase=f"validating epoch {len(progress.epochs) + 1}/{self.epochs}")
        scored = run_over(self.val, self.frozen, self.runtime)
        if scored is None:
            self._save()
            raise Stopped
        if not math.isfinite(sum(scored.losses.values())):
            raise self._diverged()
        metrics = metrics_of(scored, self.val, self.model, None)
        train_losses = {name: float(value) / self.epoch_steps for name, value in split_losses(progress.tally).items()}
        self.journal.log_epoch(progress, self.model, train_losses, scored, metrics)

    def _save(self) -> None:
        if not self.learner.is_finite():
            raise self._diverged()
        self.journal.save_checkpoint(self.progress, self.learner.state_dict())

    def _diverged(self) -> TrainingError:
        return TrainingError(
            f"The loss became NaN or infinite by step {self.progress.step}. "
            "The last good checkpoint and model are kept. "
            f"Start a new run with a lower --lr (it was {self.settings.lr:g})"
            + (", or resume with --precision fp32." if self.runtime.hardware.head_dtype == torch.float16 else ".")
        )


def split_losses(tally: MetricSums) -> MetricSums:
    return {name.removeprefix("loss/"): value for name, value in tally.items() if name.startswith("loss/")}
