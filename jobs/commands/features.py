"""`detector features`."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from detector.config.settings import Compute, Settings, TrainConfig, cache_folder
from detector.config.source import Source
from detector.data.dataset import open_dataset
from detector.data.formats.layout import split_name
from detector.runtime.context import RankContext
from detector.training.plan import make_plan
from detector.utils.errors import UserError
from detector.utils.outputs import OutputFolder
from jobs.flags import parse
from jobs.output import shown, table


@dataclass(frozen=True, kw_only=True)
class FeaturesFlags(Compute, TrainConfig, Source):
    """Write one split's features, labels and boxes for torch.load and TensorDataset."""

    out: str | None = None
    """The file to write."""
    split: str = "train"
    """Which images."""
    recipe: str | None = None
    """A TOML file of settings, or the name of a built-in one."""


def main(arguments: Sequence[str]) -> int:
    flags = parse(FeaturesFlags, "features", arguments)
    if not flags.out or Path(flags.out).is_dir():
        raise UserError("--out must name the file to write, such as features.pt.")
    out = Path(flags.out)
    outputs = OutputFolder(out.parent)
    outputs.check([out.name])
    plan = make_plan(
        Settings(**{name: value for name, value in vars(flags).items() if name in vars(Settings())}), has_gpus=False
    )
    records = {"train": plan.train, "val": plan.val}.get(split_name(flags.split))
    if records is None:
        records = (
            open_dataset(flags, cache := cache_folder(flags.cache))
            .usable(cache, check_images=False)
            .split(flags.split, "--split")
            .with_classes(plan.train.classes)
        )
    import torch

    from detector.features.tensors import split_tensors
    from detector.runtime.runtime import Runtime
    from detector.training.train import first_model

    with Runtime(plan.settings, RankContext()) as runtime:
        tensors = split_tensors(first_model(plan), records, runtime)
    with outputs.replacing(out.name) as partial:
        torch.save(tensors, partial)
    print(
        f"{shown(flags.out)}\n"
        + table([name, tuple(each.shape) if torch.is_tensor(each) else len(each)] for name, each in tensors.items())
    )
    return 0
