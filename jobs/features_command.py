"""`detector features`."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from detector.data.dataset import open_dataset
from detector.data.layout import split_name
from detector.errors import UserError
from detector.files import replacing
from detector.plan import make_plan
from detector.settings import Compute, Learning, Settings, Source, cache_folder
from detector.training.launch import Seat
from jobs.flags import parse, recipe_settings
from jobs.output import shown, table


@dataclass(frozen=True, kw_only=True)
class FeaturesFlags(Compute, Learning, Source):
    """Write one split's features, labels and boxes for torch.load and TensorDataset."""

    out: str | None = None
    """The file to write."""
    split: str = "train"
    """Which images."""
    recipe: str | None = None
    """A TOML file of settings, or the name of a built-in one."""


def main(arguments: Sequence[str]) -> int:
    flags = parse(FeaturesFlags, "features", arguments, recipe_settings(arguments))
    if not flags.out or Path(flags.out).is_dir():
        raise UserError("--out must name the file to write, such as features.pt.")
    plan = make_plan(Settings(**{name: value for name, value in vars(flags).items() if hasattr(Settings, name)}))
    records = {"train": plan.train, "val": plan.val}.get(split_name(flags.split))
    if records is None:
        records = (
            open_dataset(flags, cache_folder(flags.cache))
            .split(flags.split, "--split")
            .with_classes(plan.train.classes)
        )
    import torch

    from detector.training.session import Session
    from detector.training.tensors import split_tensors
    from detector.training.train import first_model

    with Session(plan.settings, Seat()) as session:
        tensors = split_tensors(first_model(plan), records, session)
    with replacing(Path(flags.out)) as partial:
        torch.save(tensors, partial)
    print(
        f"{shown(flags.out)}\n"
        + table([name, tuple(each.shape) if torch.is_tensor(each) else len(each)] for name, each in tensors.items())
    )
    return 0
