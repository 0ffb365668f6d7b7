"""The one training loop, for every task, device and launcher."""

import math
import time
import warnings
from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from detector.config.settings import Settings, number
from detector.data.loading.batch import Batch
from detector.data.loading.dataset import Augmentation, DetectionDataset
from detector.data.loading.sampler import epoch_batches, microbatches, rank_microbatches, steps_per_epoch
from detector.features.frozen import FrozenBackbone
from detector.inference.scoring import added, metrics_of, normalizers_of, run_over
from detector.runtime.runtime import Runtime
from detector.runtime.seeding import seeded
from detector.tasks.base import LossNormalizers, MetricSums
from detector.training.averaging import WeightAverage
from detector.training.checkpoints import Checkpointer
from detector.training.logger import RunLogger
from detector.training.optimizer import learning_rates, make_optimizer, set_learning_rates
from detector.training.selection import chosen_epoch
from detector.training.state import TrainState
from detector.utils.errors import Stopped, TrainingError
from detector.utils.progress import Advance

_LOG_STEPS = 10
_CALIBRATION_IMAGES = 32
_MAX_GRADIENT_NORM = 5.0
_MOSAIC_SHARE = 0.8  # of the epochs; the last ones see whole images, as the test will


class RankBatch(NamedTuple):
    """One rank's share of a step."""

    microbatches: list[Batch]
    weight: float  # 0 for a rank with no sample, which runs a stand-in because DDP waits for every rank
    normalizers: LossNormalizers  # of the whole step


@dataclass(frozen=True)
class RankLoader:
    """Loads one rank's share of a step's images."""

    dataset: DetectionDataset
    augmentation: Augmentation
    shapes: np.ndarray  # of the images in this epoch
    rank: int
    ranks: int
    accumulate: int

    def __call__(self, images: np.ndarray) -> RankBatch:
        mine = rank_microbatches(images, self.shapes, self.rank, self.ranks, self.accumulate)
        batches = [self.dataset.batch(each, self.augmentation) for each in mine or [np.zeros(1, int)]]
        return RankBatch(batches, float(bool(mine)), normalizers_of(self.dataset, images))


class Trainer:
    def __init__(
        self,
        settings: Settings,
        train: DetectionDataset,
        val: DetectionDataset,
        frozen: FrozenBackbone,
        runtime: Runtime,
    ) -> None:
        self.settings, self.train, self.val, self.frozen, self.runtime = settings, train, val, frozen, runtime
        self.model = model = frozen.model
        self.epochs, self.batch_size = number(settings.epochs), number(settings.batch_size)
        self.epoch_steps = steps_per_epoch(len(train), self.batch_size)
        self.total_steps = self.epochs * self.epoch_steps
        self.optimizer = make_optimizer(model, settings, runtime.device)
        self.parameters = [each for group in self.optimizer.param_groups for each in group["params"]]
        self.average = WeightAverage(self.parameters, float(settings.ema_decay))
        self.scaler = torch.amp.GradScaler(runtime.device.type, enabled=runtime.hardware.head_dtype == torch.float16)
        self.module: nn.Module = model
        if runtime.comm.size > 1:
            has_idle = model.has_own_code or (model.cut < model.depth and model.backbone.may_have_idle_parameters)
            with warnings.catch_warnings(action="ignore", category=FutureWarning):  # its new name is not in torch 2.6
                self.module = DistributedDataParallel(model, broadcast_buffers=False, find_unused_parameters=has_idle)
        self.state = TrainState()
        self._clock = runtime.started

    def calibrate(self) -> None:
        """Measure the features of a few training images, once, before the first step."""
        groups = microbatches(
            self.train.records.spread(_CALIBRATION_IMAGES), self.train.image_shapes, self.frozen.batch_size
        )
        self.model.calibrate(self.frozen.encode(self.train.batch(images)) for images in groups)

    def fit(self, logger: RunLogger, checkpointer: Checkpointer) -> None:
        """Train to the last epoch, from wherever `state` stands. Raises Stopped, once saved, if asked to stop."""
        state, runtime = self.state, self.runtime
        if runtime.comm.size > 1:
            # DDP regroups its gradients after its first step. Get that over with, so a resume adds in the same order.
            weights = self.model.trained_state()
            self._backward(self.loader(0)(np.zeros(0, int))._replace(normalizers=LossNormalizers(1, 1, 1)))
            self.model.load_state_dict(weights, strict=False)  # an own task's running statistics saw the stand-in
        with runtime.progress("Training", self.total_steps, state.step) as advance:
            while True:
                # Before each epoch and after the last, so that one that ended just before a kill is still told.
                if state.epochs and runtime.context.on_epoch and runtime.comm.is_main:
                    runtime.context.on_epoch(state.epochs)
                if len(state.epochs) == self.epochs:
                    return
                runtime.stop_if_asked()
                if is_whole := self._train_epoch(logger, checkpointer, advance):
                    with self.average.applied():
                        is_whole = self._validate(logger)
                self._save(logger, checkpointer)
                if not is_whole:
                    raise Stopped

    def _train_epoch(self, logger: RunLogger, checkpointer: Checkpointer, advance: Advance) -> bool:
        """What is left of the current epoch. False if a stop was asked for."""
        state, runtime, epoch = self.state, self.runtime, len(self.state.epochs)
        steps = epoch_batches(self.train.shapes_in(epoch), self.batch_size, self.settings.seed, epoch)
        unlogged: list[MetricSums] = []  # each step's, still on the device
        images, since = 0, time.monotonic()
        with self.loading(epoch, steps[state.step - epoch * self.epoch_steps :]) as batches:
            for batch in batches:
                unlogged.append(self.step(batch))
                images += batch.normalizers.images
                stop, save = runtime.comm.any(runtime.context.should_stop(), checkpointer.is_due())
                if stop or save or state.step % _LOG_STEPS == 0 or state.step % self.epoch_steps == 0:
                    losses = self._reduce(unlogged)
                    logger.log_steps(
                        state.step, losses, learning_rates(self.optimizer), images / (time.monotonic() - since)
                    )
                    unlogged, images, since = [], 0, time.monotonic()
                advance(state.step)
                runtime.publish_now_and_then(step=state.step, phase=f"epoch {epoch + 1}/{self.epochs}")
                if stop:
                    return False
                if save:
                    self._save(logger, checkpointer)
        return True

    def loader(self, epoch: int) -> RankLoader:
        settings, comm, pixels = self.settings, self.runtime.comm, self.model.pixel_augmentation
        pixels = pixels if epoch < _MOSAIC_SHARE * self.epochs else replace(pixels, mosaic=0)
        augmentation = Augmentation(settings.seed, epoch, self.model.task.noise, pixels)
        return RankLoader(
            self.train, augmentation, self.train.shapes_in(epoch), comm.rank, comm.size, settings.accumulate
        )

    def loading(self, epoch: int, steps: list[np.ndarray]) -> AbstractContextManager[Iterator[RankBatch]]:
        is_augmenting = bool(self.model.pixel_augmentation) or not self.model.cut
        return self.runtime.loading(self.loader(epoch), steps, self.train.is_on_device, is_augmenting)

    def step(self, batch: RankBatch) -> MetricSums:
        """One update of the weights. Returns this rank's losses and counts."""
        sums = self._backward(batch)
        set_learning_rates(self.optimizer, self.state.step, self.total_steps)
        self.scaler.unscale_(self.optimizer)
        nn.utils.clip_grad_norm_(self.parameters, _MAX_GRADIENT_NORM, foreach=self.runtime.device.type != "mps")
        self.scaler.step(self.optimizer)
        self.scaler.update()
        self.average.update(self.state.step)
        self.state.step += 1
        return sums

    def _backward(self, batch: RankBatch) -> MetricSums:
        """Sum the gradients of the microbatches of all ranks."""
        hardware, comm = self.runtime.hardware, self.runtime.comm
        self.module.train()
        self.optimizer.zero_grad()
        sums = []
        # Built-in tasks draw only from `Batch.noise`. Own code may use dropout, and must resume exactly too.
        seed = hash((self.settings.seed, self.state.step, comm.rank)) % 2**63
        with seeded(seed, hardware.device) if self.model.has_own_code else nullcontext():
            for microbatch in batch.microbatches:
                is_last = microbatch is batch.microbatches[-1]
                with nullcontext() if is_last or comm.size == 1 else self.module.no_sync():  # type: ignore[operator]
                    inputs = self.frozen.encode(microbatch)
                    output = self.module(inputs, hardware.backbone_dtype, hardware.head_dtype)
                    losses, counts = self.model.task.losses(output, inputs, batch.normalizers)
                    # DDP averages over the ranks, and the terms are already shares of the whole step.
                    self.scaler.scale(torch.stack(list(losses.values())).sum() * (batch.weight * comm.size)).backward()
                sums.append({f"loss/{name}": value for name, value in losses.items()} | counts)
        return _summed(sums) if batch.weight else {}

    def _reduce(self, steps: list[MetricSums]) -> dict[str, float]:
        """Add these steps' sums from all ranks to the epoch's. Returns their mean losses."""
        by_rank = self.runtime.comm.gather([added([_summed(steps)]), added(steps[-1:])])
        sums, last = (added(list(column)) for column in zip(*by_rank, strict=True))
        losses = _mean_losses(sums, len(steps))
        self._require(math.isfinite(sum(losses.values())))
        self.state.last_loss = sum(_mean_losses(last, 1).values())
        self.state.sums = added([self.state.sums, sums])
        return losses

    def _validate(self, logger: RunLogger) -> bool:
        """Close the epoch, and save the model if it is chosen. False if a stop was asked for."""
        state, task, epoch = self.state, self.model.task, len(self.state.epochs) + 1
        self.runtime.publish(step=state.step, phase=f"validating epoch {epoch}/{self.epochs}")
        if (scored := run_over(self.val, self.frozen, self.runtime)) is None:
            return False
        self._require(math.isfinite(sum(scored.losses.values())))
        metrics, train_losses = (
            metrics_of(scored, self.val, self.model, None),
            _mean_losses(state.sums, self.epoch_steps),
        )
        score = metrics[task.primary_metric] or 0.0
        counts = {"train": state.sums, "val": scored.counts}
        confusions = {split: each["confusion"] for split, each in counts.items() if "confusion" in each}
        if (
            chosen_epoch([*(each["score"] for each in state.epochs), score], float(self.settings.select_margin))
            == epoch
        ):
            state.best_epoch, state.best_weights, state.best_confusions = epoch, self.model.trained_state(), confusions
            if writer := self.runtime.writer:
                writer.confirm()
                self.model.save(writer.run.model, metrics["min_score"])
        state.epochs.append(
            {
                "epoch": epoch,
                "step": state.step,
                "score": score,
                "seconds": self.seconds(),
                "last_loss": state.last_loss,
                "train_loss": {"total": sum(train_losses.values()), **train_losses},
                "val_loss": {"total": sum(scored.losses.values()), **scored.losses},
                "train": task.summary(state.sums),
                "val": {name: value for name, value in metrics.items() if name != "per_class"},
            }
        )
        state.sums = {}
        logger.log_epoch(state, self.epochs, task.primary_metric, confusions, self.model.classes)
        return True

    def seconds(self) -> float:
        """Time spent on the run so far."""
        self.state.seconds, self._clock = self.state.seconds + time.monotonic() - self._clock, time.monotonic()
        return self.state.seconds

    def _save(self, logger: RunLogger, checkpointer: Checkpointer) -> None:
        self._require(bool(torch.stack([each.detach().isfinite().all() for each in self.parameters]).all()))
        self.seconds()
        checkpointer.save(self.state_dict() | {"events": logger.event_sizes()}, self.state.step, len(self.state.epochs))

    def state_dict(self) -> dict[str, Any]:
        learned = {
            "weights": self.model.trained_state(),
            "moments": self.optimizer.state_dict()["state"],
            "scaler": self.scaler.state_dict(),
            "averages": self.average.state_dict(),
        }
        return {"progress": self.state.state_dict(), "learner": learned}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        learned = state["learner"]
        self.state.load_state_dict(state["progress"])
        self.model.load_state_dict(learned["weights"], strict=False)
        # The groups are this machine's own: whether the update is fused is no part of what was learned.
        self.optimizer.load_state_dict(self.optimizer.state_dict() | {"state": learned["moments"]})
        self.average.load_state_dict(learned.get("averages", []))  # format 1 has none
        if learned["scaler"]:
            self.scaler.load_state_dict(learned["scaler"])

    def _require(self, is_finite: bool) -> None:
        if not is_finite:
            raise TrainingError(
                f"The loss became NaN or infinite by step {self.state.step}. "
                "The last good checkpoint and model are kept. "
                f"Start a new run with a lower --lr (it was {self.settings.lr:g})"
                + (", or resume with --precision fp32." if self.runtime.hardware.head_dtype == torch.float16 else ".")
            )


def _summed(parts: list[MetricSums]) -> MetricSums:
    """On their device, so that nothing waits for it."""
    total: MetricSums = {}
    for name, value in (item for part in parts for item in part.items()):
        total[name] = total[name] + value.detach() if name in total else value.detach()
    return total


def _mean_losses(sums: MetricSums, steps: int) -> dict[str, float]:
    return {
        name.removeprefix("loss/"): float(value) / steps for name, value in sums.items() if name.startswith("loss/")
    }
