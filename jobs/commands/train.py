"""`detector train`."""

import os
from collections.abc import Sequence

from detector.config.settings import Settings, part
from detector.runs.folder import RunFolder, with_out
from detector.training.plan import Plan, make_plan
from detector.training.start import start
from detector.utils.errors import Stopped, UserError
from detector.utils.progress import duration, say
from jobs.flags import TrainFlags, parse, recipe_settings
from jobs.output import cell, shown
from jobs.runs import refuse_if_queued, remember
from slurm.allocation import current_attempt
from slurm.commands import attempt_is_alive


def main(arguments: Sequence[str]) -> int:
    return train(part(Settings, parse(TrainFlags, "train", arguments, recipe_settings(arguments))))


def train(settings: Settings) -> int:
    under_torchrun = "TORCHELASTIC_RUN_ID" in os.environ
    if under_torchrun and not settings.out:
        raise UserError("Under torchrun, name the run folder with --out, so that all ranks agree on it.")
    is_main = not under_torchrun or os.environ["RANK"] == "0"
    plan = make_plan(with_out(settings), check_images=is_main)
    run = RunFolder(str(plan.settings.out))
    if not is_ready(run, plan, is_main):
        return 0
    try:
        start(plan, job=current_attempt(), job_is_alive=attempt_is_alive)
    except Stopped:
        if is_main:
            say(f"Saved at step {run.status().step}. Continue with: detector resume {shown(run.path)}")
        raise
    if is_main:
        print(summary(run))
    return 0


def is_ready(run: RunFolder, plan: Plan, speak: bool = True, is_sweep: bool = False) -> bool:
    """Whether there is work to do in this folder. Refuses one that is another run's or another job's."""
    if run.config.exists() and run.sweep.exists() != is_sweep:
        raise UserError(f"--out: {run.path} holds {'a single run' if is_sweep else 'a sweep'}. Choose another.")
    run.check_usable(plan.settings, plan.annotations_digest)
    refuse_if_queued(run)
    if run.status().state == "finished":
        if speak:
            print(f"Nothing to do: this run is finished. To train longer, start a new one with --init.\n{summary(run)}")
        return False
    if speak:
        remember(run)
        say(plan.description())
    return True


def summary(run: RunFolder) -> str:
    metrics, folder = run.read_metrics(), shown(run.path)
    return "\n".join(
        [
            (
                f"Validation {metrics['headline']} {cell(metrics[metrics['headline']])}, "
                f"after {duration(metrics['seconds'])}."
            ),
            f"  report:  {shown(run.report)}",
            f"  model:   {shown(run.model)}",
            f"  curves:  tensorboard --logdir {folder}",
            f"  score:   detector evaluate {folder}",
            f"  use:     detector predict {folder} IMAGES --out predictions",
        ]
    )
