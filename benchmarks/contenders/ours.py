"""Whole `detector train` commands, each from an empty store: one short, and one with the defaults."""

from collections.abc import Iterator

from measure import detector

from contenders import Contest
from detector.evaluation.evaluate import evaluate_saved
from detector.settings import Compute
from detector.training.launch import Seat


def compete(contest: Contest) -> Iterator[tuple[float, float]]:
    for name, flags in (("short", ("--epochs", 1, "--no-flip")), ("default", ())):
        run, cache = contest.folder / name, contest.folder / f"{name}-cache"
        common = ("--data", contest.data, "--train-split", "trainval", "--backbone", "resnet18")
        training = detector("train", *common, *flags, "--cache", cache, "--out", run)
        print(name, training, flush=True)
        _, metrics = evaluate_saved(run / "model.safetensors", contest.test, Compute(cache=str(cache)), Seat())
        yield training.seconds, metrics["voc07_map"]
