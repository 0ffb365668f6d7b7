"""A run from start to end on one rank: take its folder, build the model, store features, train, write the results."""

import dataclasses
import errno
import hashlib
from typing import Any

import torch

from detector.config.settings import Settings, TrainConfig, part
from detector.data.loading.dataset import DetectionDataset
from detector.features.fill import keep_on_device, make_datasets
from detector.features.frozen import FrozenBackbone
from detector.inference.scoring import metrics_of, run_over
from detector.report.review import Review
from detector.runs.folder import RunFolder
from detector.runs.lifecycle import RunWriter
from detector.runs.model_config import ModelConfig, fingerprint
from detector.runtime.context import RankContext
from detector.runtime.runtime import Runtime
from detector.tasks.model import Model
from detector.training.checkpoints import Checkpointer
from detector.training.head_choice import HEAD_FILE
from detector.training.logger import RunLogger
from detector.training.plan import Plan, make_plan
from detector.training.pretrained_head import start_from_head
from detector.training.trainer import Trainer
from detector.utils.errors import Stopped, TrainingError, UserError
from detector.utils.files import write_json


def train_rank(settings: Settings, context: RankContext, ready_plan: Plan | None = None) -> dict[str, Any]:
    """Start or continue the run in `settings.out`. Returns its final figures, or raises Stopped once saved."""
    with Runtime(settings, context) as runtime:
        plan = ready_plan or runtime.comm.from_main(lambda: make_plan(settings))
        model, run = first_model(plan), plan.spec.run

        def take_over() -> bool:
            writer = runtime.enter_context(RunWriter(plan.spec, context.job, context.job_is_alive))
            if writer.has_work:
                writer.begin("running", "starting")
                runtime.writer = writer
            return writer.has_work

        if not runtime.comm.from_main(take_over):
            return run.read_metrics()
        try:
            return _train(run, plan, model, runtime)
        except Exception as error:
            if explained := _explained(error, plan):
                raise explained from None
            raise


def first_model(plan: Plan) -> Model:
    settings, classes = plan.settings, plan.train.classes
    class_ids = {name: plan.class_ids[name] for name in classes if name in plan.class_ids}
    config = ModelConfig(
        part(TrainConfig, settings), classes, class_ids, pixel_range=plan.pixel_range, notes=tuple(plan.notes)
    )
    model = Model(config, plan.weights)
    if (settings.augment or settings.mosaic) and model.task.takes_regions:
        raise UserError("--augment and --mosaic would leave regions from outside behind. Use learned proposals.")
    if settings.mosaic and model.task.skips_nms:
        raise UserError(f"--mosaic is for detectors; --task {settings.task} answers for a whole image.")
    if settings.task_values.get("pretrained_head"):
        start_from_head(model, HEAD_FILE)
    if settings.init:
        earlier, notes = Model.load(settings.init, settings.trust_code), config.notes
        if anew := model.inherit(earlier):
            notes += (
                f"--init: {len(anew)} of the head's tensors have no match there and start anew, such as {anew[0]}",
            )
        model.config = dataclasses.replace(config, notes=notes, train_images=earlier.config.train_images)
    return model


def _train(run: RunFolder, plan: Plan, model: Model, runtime: Runtime) -> dict[str, Any]:
    settings, ranks = plan.settings, runtime.comm.size
    runtime.log(plan.description(most_notes=None))
    runtime.notes += plan.notes
    for note in model.config.notes:
        runtime.note(note)
    runtime.say(f"Device: {runtime.hardware}" + (f", {ranks} ranks" if ranks > 1 else ""))
    frozen, (train, val) = _datasets(plan, model, runtime)
    keep_on_device([train, val], runtime)
    model.config = dataclasses.replace(
        model.config,
        train_images=tuple(sorted({*model.config.train_images, *map(fingerprint, train.digests.tolist())})),
        val_images=tuple(sorted(set(map(fingerprint, val.digests.tolist())))),
        notes=tuple(runtime.notes),
    )
    trainer = Trainer(settings, train, val, frozen, runtime)
    inputs = hashlib.sha256(train.keys.tobytes() + val.keys.tobytes() + frozen.cache_key["weights"].encode())
    checkpointer = Checkpointer(run, runtime, settings.checkpoint_seconds, inputs.hexdigest())
    if saved := checkpointer.load():
        trainer.load_state_dict(saved)
        runtime.say(f"Resuming at step {trainer.state.step} of {trainer.total_steps}")
    else:
        trainer.calibrate()
    logger = RunLogger(runtime, trainer.state.step, saved["events"] if saved else {})
    runtime.publish(step=trainer.state.step, total_steps=trainer.total_steps)
    trainer.fit(logger, checkpointer)
    return _finish(run, trainer, logger)


def _finish(run: RunFolder, trainer: Trainer, logger: RunLogger) -> dict[str, Any]:
    state, model, runtime = trainer.state, trainer.model, trainer.runtime
    runtime.publish(phase="reporting")
    model.load_state_dict(state.best_weights, strict=False)
    min_score = state.epochs[state.best_epoch - 1]["val"]["min_score"]
    scored = run_over(trainer.val, trainer.frozen, runtime)
    if scored is None:
        raise Stopped

    def write() -> dict[str, Any]:
        seconds, review = trainer.seconds(), Review(model, trainer.val.records, scored.detections, min_score)
        model.save(run.model, min_score)
        logger.log_review(review, state.step)
        metrics = conclude(run, review, metrics_of(scored, trainer.val, model, min_score), seconds)
        if not runtime.context.quiet:
            from detector.report.page import write_report  # matplotlib takes a second that a trial can spare

            write_report(run, review, "val", metrics)
        runtime.publish(state="finished", phase="", step=state.step)
        return metrics

    return runtime.comm.from_main(write)


def conclude(run: RunFolder, review: Review, validation: dict[str, Any], seconds: float) -> dict[str, Any]:
    """Write metrics.json, from the chosen model's validation metrics and the run's history."""
    history = run.read_history()
    metrics = {
        "split": "val",
        "headline": review.model.task.primary_metric,
        "best_epoch": history["best_epoch"],
        "steps": history["epochs"][-1]["step"],
        "last_loss": history["epochs"][-1]["last_loss"],
        "seconds": round(seconds, 1),
        **validation,
    }
    write_json(run.metrics, metrics)
    return metrics


def store_features(plan: Plan, context: RankContext) -> None:
    """Fill the store for a run, and do no more."""
    with Runtime(plan.settings, context) as runtime:
        _datasets(plan, first_model(plan), runtime)


def _datasets(plan: Plan, model: Model, runtime: Runtime) -> tuple[FrozenBackbone, list[DetectionDataset]]:
    frozen = FrozenBackbone(model.to(runtime.device), runtime.hardware.backbone_dtype, runtime.device)
    return frozen, make_datasets([plan.train, plan.val], frozen, runtime, training=True)


def _explained(error: Exception, plan: Plan) -> TrainingError | None:
    """Failures that a user can do something about, in those terms."""
    kept = "The last checkpoint is kept."
    if isinstance(error, torch.OutOfMemoryError | MemoryError) or any(
        text in str(error) for text in ("can't allocate memory", "out of memory")
    ):
        return TrainingError(
            f"Out of memory. {kept} Resume with --accumulate {2 * plan.settings.accumulate}, "
            "which keeps the batch and the result."
        )
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
        return TrainingError(
            f"The disk is full: could not write {error.filename or plan.settings.out}. {kept} Make room, then resume."
        )
    return None
