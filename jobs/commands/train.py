"""`detector train`."""

from collections.abc import Sequence

from detector.config.settings import Settings, part
from jobs.flags import TrainFlags, parse
from jobs.local import train


def main(arguments: Sequence[str]) -> int:
    return train(part(Settings, parse(TrainFlags, "train", arguments)))
