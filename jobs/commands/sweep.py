"""`detector sweep`."""

from collections.abc import Sequence
from dataclasses import dataclass

from detector.config.settings import Settings, part
from detector.runs.folder import with_out
from detector.training.auto import as_begun, chosen, with_unfreeze
from detector.training.plan import located
from jobs.cluster.job import ClusterFlags
from jobs.flags import TrainFlags, defaults_for, parse_over, recipe_for, typed_names
from jobs.tuning.space import Search, planned_points, read_space
from jobs.tuning.start import run_sweep
from jobs.tuning.state import SweepState, Trial


@dataclass(frozen=True, kw_only=True)
class SweepFlags(ClusterFlags, TrainFlags, Search):
    """Find good settings with Ray Tune: here, or with --partition as one Slurm job."""


def main(arguments: Sequence[str]) -> int:
    recipe = recipe_for(arguments)
    in_recipe = recipe.values.pop("space", None)
    flags = parse_over(defaults_for(SweepFlags, arguments, recipe), "sweep", arguments)
    search = part(Search, flags)
    space, settings = read_space(part(Settings, flags), flags.space, in_recipe, recipe.origin, typed_names(arguments))
    # Decided once, as a trial sees only its own share of the hardware.
    has_gpus = False if "unfreeze" in space else flags.gpus > 0 if flags.wants_slurm else None
    settings = chosen(settings, unfreeze=with_unfreeze(as_begun(settings), has_gpus).unfreeze)
    points = planned_points(space, search, settings)
    trials = [Trial(number, {} if search.search == "optuna" else point) for number, point in enumerate(points)]
    if not flags.wants_slurm:
        flags.refuse_without_slurm()
    return run_sweep(SweepState(located(with_out(settings)), space, search, trials), flags, flags.wants_slurm)
