"""Whole `detector train` commands, each from an empty store: the `fast` recipe for one epoch, and for its own four."""

from collections.abc import Iterator

from measure import detector

from contenders import IMAGE_SIZE, Contest
from detector.config.settings import Compute
from detector.inference.evaluate import evaluate_saved
from detector.runtime.context import RankContext


def compete(contest: Contest) -> Iterator[tuple[float, float]]:
    data = ("--data", contest.data, "--train-split", "trainval")
    model = ("--recipe", "fast", "--backbone", "resnet18", "--image-size", IMAGE_SIZE)
    for epochs in (1, 4):
        run, cache = contest.folder / f"epochs-{epochs}", contest.folder / f"cache-{epochs}"
        training = detector("train", *data, *model, "--epochs", epochs, "--cache", cache, "--out", run)
        print(f"detector, --epochs {epochs}: {training}", flush=True)
        _, metrics = evaluate_saved(run / "model.safetensors", contest.test, Compute(cache=str(cache)), RankContext())
        yield training.seconds, metrics["voc07_map"]
