"""A run from start to end on one rank: take the folder, build the model, store features, train, write the results."""

import dataclasses
import errno
import hashlib
from contextlib import suppress
from typing import Any

import torch

from detector.config.settings import Settings, TrainConfig, part
from detector.data.loading.dataset import DetectionDataset
from detector.features.fill import keep_on_device, make_datasets
from detector.features.frozen import FrozenBackbone
from detector.inference.scoring import metrics_of, run_over
from detector.report.review import Review
from detector.runs.folder import RunFolder, model_file
from detector.runs.model_config import ModelConfig, fingerprint
from detector.runtime.launch import RankContext
from detector.runtime.runtime import Runtime
from detector.tasks.model import Model
from detector.training.checkpoints import load_newest
from detector.training.logger import Journal, Progress
from detector.training.plan import Plan, make_plan
from detector.training.trainer import Trainer
from detector.utils.errors import Stopped, TrainingError, UserError
from detector.utils.files import remove_partials, write_json
from detector.utils.lease import Lease


def train_rank(settings: Settings, context: RankContext, ready_plan: Plan | None = None) -> dict[str, Any]:
    """Start or continue the run in `settings.out`. Returns its final figures, or raises Stopped once saved."""
    assert settings.out
    run = RunFolder(settings.out)
    with Runtime(settings, context) as runtime:
        plan = ready_plan or runtime.comm.from_main(lambda: make_plan(settings))
        model = first_model(plan)
        lease = _take(run, plan, runtime)
        if runtime.comm.from_main(lambda: run.status().state == "finished"):
            return run.read_metrics()
        try:
            return _train(run, plan, model, runtime, Journal(run, plan.settings, runtime, lease))
        except (Stopped, KeyboardInterrupt):
            runtime.publish(state="interrupted")
            raise
        except Exception as error:
            explained = _explained(error, plan)
            with suppress(OSError, TrainingError):  # the disk may be full, or the folder no longer ours
                runtime.publish(state="failed", message=str(explained))
            raise explained from (None if explained is not error else error.__cause__)


def first_model(plan: Plan) -> Model:
    settings, classes = plan.settings, plan.train.classes
    class_ids = {name: plan.class_ids[name] for name in classes if name in plan.class_ids}
    model = Model(
        ModelConfig(
            part(TrainConfig, settings), classes, class_ids, pixel_range=plan.pixel_range, notes=tuple(plan.notes)
        ),
        plan.weights,
    )
    if settings.init:
        model.inherit(Model.load(settings.init))
    return model


def _take(run: RunFolder, plan: Plan, runtime: Runtime) -> Lease | None:
    """Become the run's one writer. Only rank 0 gets the lease."""
    leases: list[Lease] = []

    def publish(advanced: bool = False, **status: Any) -> None:
        leases[0].confirm()
        run.set_status(work_done=run.status().work_done + advanced, **status)

    def take() -> None:
        run.check_usable(plan.settings, plan.annotations_digest)
        leases.append(Lease(run.leases, runtime.context.job, runtime.context.job_is_alive))
        runtime.callback(leases[0].close)
        run.check_usable(plan.settings, plan.annotations_digest)  # another run may have come and gone meanwhile
        if run.status().state != "finished":
            remove_partials(run.path)
            remove_partials(run.checkpoints)
            run.write_config(plan.settings, plan.annotations_digest)
            runtime.publish, runtime.log = publish, run.log
            publish(state="running", message="", phase="starting", job=runtime.context.job)

    runtime.comm.from_main(take)
    return leases[0] if leases else None


def _train(run: RunFolder, plan: Plan, model: Model, runtime: Runtime, journal: Journal) -> dict[str, Any]:
    settings, comm = plan.settings, runtime.comm
    runtime.say(f"Device: {runtime.hardware}" + f", {comm.size} ranks" * (comm.size > 1))
    frozen, (train, val) = _samples(plan, model, runtime)
    keep_on_device([train, val], runtime)
    inherited = ModelConfig.read(model_file(settings.init)).train_images if settings.init else ()
    model.config = dataclasses.replace(
        model.config,
        train_images=tuple(sorted({*inherited, *map(fingerprint, train.digests.tolist())})),
        val_images=tuple(sorted(set(map(fingerprint, val.digests.tolist())))),
    )
    trainer = Trainer(settings, train, val, frozen, runtime, journal)
    journal.inputs = hashlib.sha256(
        train.keys.tobytes() + val.keys.tobytes() + frozen.cache_key["weights"].encode()
    ).hexdigest()
    saved = comm.from_main(lambda: load_newest(run.checkpoints, runtime.say))
    if saved:
        if saved["inputs"] != journal.inputs:
            raise UserError(
                f"An image or the backbone's weights changed since {run.path} began. Restore it, "
                "or choose another --out."
            )
        trainer.learner.load_state_dict(saved["learner"])
        trainer.progress = Progress(**saved["progress"])
        runtime.say(f"Resuming at step {trainer.progress.step} of {trainer.learner.total_steps}")
    else:
        trainer.calibrate()
    journal.open(trainer.progress, saved["events"] if saved else {})
    runtime.publish(step=trainer.progress.step, total_steps=trainer.learner.total_steps)
    trainer.run()
    return _finish(run, trainer)


def _finish(run: RunFolder, trainer: Trainer) -> dict[str, Any]:
    progress, model, runtime = trainer.progress, trainer.model, trainer.runtime
    runtime.publish(phase="reporting")
    model.load_state_dict(progress.best_weights, strict=False)
    min_score = progress.epochs[progress.best_epoch - 1]["val"]["min_score"]
    scored = run_over(trainer.val, trainer.frozen, runtime)
    if scored is None:
        raise Stopped

    def write() -> dict[str, Any]:
        trainer.journal.count_time(progress)
        review = Review(model, trainer.val.records, scored.detections, min_score)
        model.save(run.model, min_score)
        trainer.journal.log_review(review, progress.step)
        metrics = conclude(run, review, metrics_of(scored, trainer.val, model, min_score), progress.seconds)
        if not runtime.context.quiet:
            from detector.report.page import write_report  # matplotlib takes a second that a trial can spare

            write_report(run, review, "val", metrics)
        runtime.publish(state="finished", phase="", step=progress.step)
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
        _samples(plan, first_model(plan), runtime)


def _samples(plan: Plan, model: Model, runtime: Runtime) -> tuple[FrozenBackbone, list[DetectionDataset]]:
    frozen = FrozenBackbone(model.to(runtime.device), runtime.hardware.backbone_dtype, runtime.device)
    return frozen, make_datasets([plan.train, plan.val], frozen, runtime, plan.settings.flip)


def _explained(error: Exception, plan: Plan) -> Exception:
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
    return error
