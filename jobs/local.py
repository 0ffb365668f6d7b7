"""A run on this machine, and what is said when a run is over."""

import os

from detector.config.settings import Settings
from detector.runs.folder import RunFolder, with_out
from detector.training.plan import make_plan
from detector.training.start import announce, start
from detector.utils.errors import Stopped, UserError
from detector.utils.progress import duration, say
from jobs.output import cell, shown
from slurm.allocation import current_attempt
from slurm.commands import attempt_is_alive


def train(settings: Settings) -> int:
    under_torchrun = "TORCHELASTIC_RUN_ID" in os.environ
    if under_torchrun and not settings.out:
        raise UserError("Under torchrun, name the run folder with --out, so that all ranks agree on it.")
    is_main = not under_torchrun or os.environ["RANK"] == "0"
    plan = make_plan(with_out(settings), check_images=is_main)
    run = plan.spec.run
    if is_main and not announce(plan, plan.spec, current_attempt()):
        return nothing_to_do(run)
    try:
        start(plan, job=current_attempt(), job_is_alive=attempt_is_alive)
    except Stopped:
        if is_main:
            say(f"Saved at step {run.status().step}. Continue with: detector resume {shown(run.path)}")
        raise
    if is_main:
        print(summary(run))
    return 0


def nothing_to_do(run: RunFolder) -> int:
    print(f"Nothing to do: this run is finished. To train longer, start a new one with --init.\n{summary(run)}")
    return 0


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
