"""What the first release wrote still predicts the same, and resumes. The release's own code writes it here."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from helpers import ROOT, TINY, cli, last_weights, metrics, model_weights, ok, spawn, status

from detector.data.demo import write_shapes
from detector.model.weights import find_weights

RELEASE = "fa45ce2"


@pytest.fixture(scope="module")
def released(offline, tmp_path_factory):
    """The folder that tests/tools/as_released.py has filled."""
    folder = tmp_path_factory.mktemp("released")
    archive = subprocess.run(["git", "archive", RELEASE, "detector", "slurm", "jobs"], cwd=ROOT, capture_output=True)
    if archive.returncode:
        pytest.skip(f"needs commit {RELEASE} in the git history: git fetch --unshallow")
    (folder / "code").mkdir()
    subprocess.run(["tar", "x"], cwd=folder / "code", input=archive.stdout, check=True)
    write_shapes(folder / "data", {"train": 16, "val": 4, "test": 2})
    find_weights("resnet18", None)
    environment = os.environ | {"PYTHONPATH": str(folder / "code"), "DETECTOR_CACHE": str(folder / "cache")}
    command = [*offline, sys.executable, ROOT / "tests/tools/as_released.py", *TINY]
    subprocess.run(command, cwd=folder, env=environment, check=True)
    return folder


def assert_same_weights(first, second):
    for weights in (model_weights, last_weights):
        torch.testing.assert_close(weights(first), weights(second), rtol=0, atol=0)
    assert metrics(first)["last_loss"] == metrics(second)["last_loss"]


# One test, so that parallel workers do not each make the folder.
def test_its_models_predict_the_same_and_its_runs_and_sweeps_resume(released, offline):
    for name in ("region", "grid", "localize", "multilabel", "sweep"):
        run, then = released / name, json.loads(Path(released, f"{name}.json").read_text())
        assert then, name
        now = cli("predict", run, then[0]["image"], "--min-score", 0, "--json", "--device", "cpu").json()
        assert [row["label"] for row in now] == [row["label"] for row in then], name
        for ours, theirs in zip(now, then, strict=True):
            assert ours["score"] == pytest.approx(theirs["score"], abs=1e-4), name
            assert ours.get("box") == pytest.approx(theirs.get("box"), abs=0.02), name
        assert "Nothing to do" in ok("resume", run).out
        headline = metrics(run)["headline"]
        scores = cli("evaluate", run, "--split", "val", "--json").json()
        assert scores[headline] == pytest.approx(metrics(run)[headline], abs=1e-6), name

    stopped = status(released / "stopped")
    assert (stopped["state"], 0 < stopped["step"] < stopped["total_steps"]) == ("interrupted", True)
    assert f"Resuming at step {stopped['step']} " in ok("resume", released / "stopped").err
    assert_same_weights(released / "region", released / "stopped")

    assert status(released / "stopped-sweep")["state"] == "interrupted"
    process = spawn("resume", released / "stopped-sweep", before=offline)
    output = process.communicate()[0]
    assert process.returncode == 0, output
    for trial in ("trials/000", "trials/001"):
        assert_same_weights(released / "sweep" / trial, released / "stopped-sweep" / trial)
    assert metrics(released / "stopped-sweep")["best_trial"] == metrics(released / "sweep")["best_trial"]
    assert (released / "stopped-sweep/trials.csv").read_text().count("finished") == 2
    ok("report", released / "sweep")
