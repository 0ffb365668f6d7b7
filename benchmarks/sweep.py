"""Twelve frozen ResNet-18 trials, beside one run and beside plain Ray Tune with no store and no early stopping.

tests/tools/loopback-only python benchmarks/sweep.py DATA FOLDER
"""

import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from measure import detector

from detector.runs.folder import RunFolder
from jobs.tuning.state import SweepState
from slurm import ray_cluster

SPACE = ("lr=0.0002,0.0007,0.002,0.005", "hidden_layers=0,1,2")
CORES = 2


def one_streamed_epoch(config: dict, data: str, folder: Path) -> None:
    from ray import tune

    from detector import train

    run = RunFolder(folder / f"plain-{config['lr']}")
    train(
        data,
        run.path,
        backbone="resnet18",
        cache="none",
        epochs=1,
        threads=1,
        weights=config["weights"],
        lr=config["lr"],
    )
    tune.report({"seconds": run.read_history()["epochs"][0]["seconds"]})


def plain_tune_seconds(data: str, folder: Path, trials: int, epochs: int) -> float:
    """One epoch of as many trials as run at once, scaled up. Start-up is left out, in its favour."""
    from detector.model.weights import find_weights

    space = {"weights": str(find_weights("resnet18", None))}
    with ray_cluster.head(ray_cluster.Node(CORES, 0), folder):
        from ray import tune

        trainable = tune.with_parameters(one_streamed_epoch, data=data, folder=folder)
        space["lr"] = tune.grid_search([0.001 * (1 + core) for core in range(CORES)])
        results = tune.Tuner(
            trainable, param_space=space, run_config=tune.RunConfig(storage_path=str(folder), verbose=0)
        ).fit()
    return min(result.metrics["seconds"] for result in results) * epochs * trials / CORES


def main(data: str, name: str) -> None:
    folder = Path(name).absolute()
    folder.mkdir()
    common, run = ("--data", data, "--backbone", "resnet18"), RunFolder(folder / "sweep")
    single = detector("train", *common, "--cache", folder / "cache-1", "--out", folder / "single")
    sweep = detector("sweep", *common, "--cache", folder / "cache-2", "--out", run.path, "--space", *SPACE)
    print(
        f"{sweep.output}\none run: {single}\nsweep: {sweep}, {sweep.seconds / single.seconds:.2f} times one run",
        flush=True,
    )
    sweep = SweepState.read(run)
    plain = plain_tune_seconds(data, folder, len(sweep.trials), sweep.trials[0].epochs)
    print(f"plain Ray Tune, scaled: {plain:.0f} s, {plain / sweep.seconds:.1f} times the sweep", flush=True)

    # A resume is exact, so a stopped trial that is continued ends just as one that was never stopped.
    trials = [run.trial(trial.number) for trial in sweep.trials]
    with ThreadPoolExecutor(CORES) as pool:
        list(pool.map(lambda trial: detector("resume", trial.path, "--threads", 1), trials))
    scores = [trial.read_metrics()[run.read_metrics()["headline"]] for trial in trials]
    print(f"winner: {sweep.best().score:.4f}; all run to their ends: {' '.join(f'{score:.4f}' for score in scores)}")


if __name__ == "__main__":
    main(*sys.argv[1:])
