"""Sweeps under real Ray Tune. Ray only ever starts in a network namespace that has nothing but loopback."""

import csv
import os
import signal
import subprocess
import tomllib
from pathlib import Path

import psutil
import pytest
import torch
from helpers import (
    TINY,
    assert_identical,
    cli,
    event_steps,
    local_slurm,
    metrics,
    model_weights,
    ok,
    profile_with_distinct_addresses,
    refused,
    spawn,
    status,
    until,
)
from hypothesis import given
from hypothesis import strategies as st

from detector.config.settings import Settings
from detector.runs.folder import RunFolder
from detector.utils.lease import current_holder
from jobs.tuning.halving import next_trial, rung_epoch, rung_share
from jobs.tuning.space import Search, planned_points, read_space
from jobs.tuning.state import SweepState, Trial


def finished(process):
    output = process.communicate(timeout=600)[0]
    assert process.returncode == 0, output
    assert "Traceback" not in output
    return output


def rows(run):
    with open(Path(run, "trials.csv")) as file:
        return list(csv.DictReader(file))


def trials(run):
    return SweepState.read(RunFolder(run)).trials if Path(run, "sweep.json").exists() else []


def processes_in(offline):
    namespace, found = os.readlink(offline[1].partition("=")[2]), []
    for process in psutil.process_iter(["cmdline"]):
        link = Path(f"/proc/{process.pid}/ns/net")
        if "ray" in " ".join(process.info["cmdline"] or ()) and link.exists() and os.readlink(link) == namespace:
            found.append(process)
    return found


def test_two_sweeps_at_once_and_each_value_reaches_its_trial(offline, shapes, tmp_path):
    common = ("sweep", "--data", shapes, *TINY, "--cache", "store", "--concurrent", 1)
    (tmp_path / "space.toml").write_text(
        'unfreeze = ["none", 1]\nhidden_layers = [0, 2]\nlr = {loguniform = [1e-3, 5e-3]}'
    )
    grid = spawn(*common, "--space", "space.toml", "--trials", 4, "--no-early-stop", "--out", "grid", before=offline)
    optuna = spawn(*common, "--space", "lr=choice:0.002,1e9", "--search", "optuna", "--out", "optuna", before=offline)
    until(lambda: any(trial.scores for trial in trials("grid")))
    listening = subprocess.run(
        [*offline, "ss", "-Hltn"], check=True, capture_output=True, text=True
    ).stdout.splitlines()
    assert listening
    assert all("127.0.0.1" in line.split()[3] for line in listening), listening
    finished(grid)
    finished(optuna)
    assert not processes_in(offline)
    assert len(list(tmp_path.glob("store/features/*"))) == 2

    assert {(row["lr"], row["state"]) for row in rows("optuna")} == {("0.002", "finished"), ("1000000000.0", "failed")}
    assert len({(row["unfreeze"], row["hidden_layers"]) for row in rows("grid")}) == 4
    sizes = {}
    for row in rows("grid"):
        run = RunFolder("grid").trial(int(row["trial"]))
        sizes[row["hidden_layers"]] = sum(each.numel() for each in model_weights(run.path).values())
        trained = torch.load(max(run.checkpoints.glob("*.pt")))["learner"]["weights"]
        assert any(name.startswith("backbone.") for name in trained) == (row["unfreeze"] == "1")
        assert {"confusion/val", "val/voc07_map", "_hparams_/session_start_info"} <= event_steps(run.tensorboard).keys()
    assert sizes["0"] < sizes["2"]

    # Bit for bit, so the learning rate reached the optimiser as `train` would give it.
    best = max(rows("grid"), key=lambda row: float(row["score"]))
    assert tomllib.loads(Path("grid/best.toml").read_text())["lr"] == float(best["lr"])
    ok("train", "--recipe", "grid/best.toml", "--threads", 1, "--device", "cpu", "--out", "alone")
    assert_identical("alone", RunFolder("grid").trial(int(best["trial"])).path)
    assert Path("grid/model.safetensors").read_bytes() == Path("alone/model.safetensors").read_bytes()
    assert cli("evaluate", "grid", "--split", "val", "--json").json()[metrics("grid")["headline"]] == pytest.approx(
        float(best["score"]), abs=1e-6
    )
    assert status("grid")["state"] == "finished"
    assert Path("grid/report/sweep.png").exists()
    assert "<h2>Trials</h2>" in Path("grid/report.html").read_text()
    assert "holds a sweep" in refused("train", "--data", shapes, *TINY, "--out", "grid")


def test_a_killed_sweep_goes_on_and_asha_stops_poor_trials(offline, shapes):
    command = (
        "sweep",
        "--data",
        shapes,
        *TINY,
        "--epochs",
        8,
        "--space",
        "lr=0.002,1e-8,1e-7",
        "--concurrent",
        1,
        "--out",
        "run",
    )
    process = spawn(*command, before=offline)
    until(lambda: any(len(trial.scores) >= 2 for trial in trials("run")))
    os.killpg(process.pid, signal.SIGKILL)
    process.communicate()
    until(lambda: not processes_in(offline), seconds=20)
    assert status("run")["state"] == "interrupted"
    assert "holds another sweep" in refused(*command, "--space", "hidden_layers=0,1")
    finished(spawn("resume", "run", before=offline))
    assert [row["state"] for row in rows("run")] == ["finished", "stopped", "stopped"]
    assert "Resuming at step" in Path("run/trials/000/log.txt").read_text()
    ok("train", "--data", shapes, *TINY, "--epochs", 8, "--out", "alone")
    assert_identical("alone", "run/trials/000")


def test_a_trial_whose_worker_dies_is_recorded_and_the_rest_go_on(offline, shapes):
    arguments = ("--epochs", 12, "--space", "seed=0,1", "--no-early-stop", "--concurrent", 1)
    process = spawn("sweep", "--data", shapes, *TINY, *arguments, "--out", "run", before=offline)
    until(lambda: any(trial.scores for trial in trials("run")))
    os.kill(current_holder(RunFolder("run").trial(0).leases).pid, signal.SIGKILL)
    finished(process)
    assert [row["state"] for row in rows("run")] == ["failed", "finished"]
    assert "died" in rows("run")[0]["message"]


def test_a_time_budget_ends_a_sweep_whose_trials_have_two_ranks(offline, shapes):
    arguments = (
        "--epochs",
        2000,
        "--space",
        "lr=0.001,0.002",
        "--procs",
        2,
        "--budget-minutes",
        0.1,
        "--concurrent",
        1,
    )
    finished(spawn("sweep", "--data", shapes, *TINY, *arguments, "--out", "run", before=offline))
    assert [row["state"] for row in rows("run")] == ["stopped", "skipped"]
    assert "2 ranks" in Path("run/trials/000/log.txt").read_text()
    assert metrics("run")["best_trial"] == 0


@pytest.fixture
def environment(offline):
    with local_slurm(offline) as configuration:
        yield os.environ | {"SLURM_CONF": configuration}


def test_a_requeued_sweep_on_two_nodes_ends_every_trial_once(offline, environment, shapes):
    inside = {"env": environment, "check": True, "capture_output": True, "text": True}
    job = (
        "--partition",
        "gpu",
        "--nodes",
        2,
        "--cpus",
        1,
        "--no-early-stop",
        "--wait",
        *profile_with_distinct_addresses(),
    )
    process = spawn(
        "sweep",
        "--data",
        shapes,
        *TINY,
        "--epochs",
        10,
        "--space",
        "seed=0,1,2,3",
        *job,
        "--out",
        "run",
        before=offline,
        env=environment,
    )
    until(lambda: sum(trial.state == "running" and len(trial.scores) > 0 for trial in trials("run")) == 2)
    commands = [each.info["cmdline"] for each in processes_in(offline) if "--block" in each.info["cmdline"]]
    assert all({"--num-cpus=1", "--num-gpus=1"} <= set(command) for command in commands)
    assert {word for command in commands for word in command if "node-ip" in word} == {
        f"--node-ip-address=127.0.0.{last}" for last in (11, 12)
    }
    job_id = subprocess.run([*offline, "squeue", "-h", "-o", "%A"], **inside).stdout.strip()
    subprocess.run([*offline, "scontrol", "requeue", job_id], **inside)
    finished(process)
    assert [(row["state"], row["epochs_run"]) for row in rows("run")] == [("finished", "10")] * 4
    assert {node for row in rows("run") for node in row["nodes"].split()} == {"node1", "node2"}
    logs = [path.read_text() for path in Path("run/trials").glob("*/log.txt")]
    assert [log.count("Epoch 10/10") for log in logs] == [1] * 4
    assert any("Resuming at step" in log for log in logs)
    until(lambda: not processes_in(offline), seconds=20)


@pytest.mark.parametrize(
    ("space", "cause"),
    [
        ("learning_rate=1,2", "no setting 'learning_rate'"),
        ("lr=", "no values"),
        ("lr=0.01..0.001", "0 < LOW < HIGH"),
        ("lr=0..1", "--lr is 0"),
        ("hidden_layers=1,many", "is not valid"),
        ("unfreeze=1,40", "has 5 stages"),
        ("task=region,multilabel", "cannot be compared"),
        ("workers=1,2", "cannot be swept"),
        ("epochs=1,2", "both swept and fixed"),
    ],
)
def test_a_bad_space_is_refused_before_anything_starts(shapes, tmp_path, space, cause):
    assert cause in refused("sweep", "--data", shapes, *TINY, "--space", space)
    assert not list(tmp_path.iterdir())


def test_the_points_of_a_space():
    def points(*items, **search):
        return planned_points(read_space(Settings(), items, None, "", [])[0], Search(**search), Settings())

    assert len({repr(point) for point in points()}) == 12
    assert points()[0] == {"lr": Settings.lr, "unfreeze": "none", "hidden_layers": Settings.hidden_layers}
    drawn = points("lr=1e-4..1e-2", "epochs=2..50", "flip=choice:true,false", search="random", trials=30)
    assert len(drawn) == 30
    assert all(
        1e-4 <= each["lr"] <= 1e-2 and type(each["epochs"]) is int and type(each["flip"]) is bool for each in drawn
    )
    assert 8 < sum(each["lr"] < 1e-3 for each in drawn) < 22


@given(
    st.lists(st.floats(0, 1), min_size=1, max_size=30, unique=True),
    st.integers(1, 30),
    st.integers(1, 5),
    st.booleans(),
)
def test_halving_takes_the_best_trial_to_its_end(qualities, epochs, slots, is_eager):
    search = Search(budget_minutes=1 if is_eager else None)
    sweep, running = SweepState(Settings(), {}, search, [Trial(number, {}) for number in range(len(qualities))]), []
    while True:
        while len(running) < slots and (trial := next_trial(sweep)):
            trial.state = "running"
            running.append(trial)
        if not running:
            break
        trial = running.pop(0)
        trial.scores, trial.epochs = (
            [qualities[trial.number]] * rung_epoch(rung_share(search, trial.rung), epochs),
            epochs,
        )
        trial.state = "finished" if len(trial.scores) == epochs else "paused"
    assert sweep.trials[qualities.index(max(qualities))].state == "finished"
    assert all(len(trial.scores) >= search.grace * epochs for trial in sweep.trials)
    if len(qualities) >= 12 <= epochs and not is_eager:
        assert sum(len(trial.scores) for trial in sweep.trials) < 0.5 * epochs * len(qualities)


def test_a_sweep_keeps_the_users_files(offline, shapes):
    Path("project").mkdir()
    mine = {Path("project", name): "mine" for name in ("trials.csv", "best.toml")}
    for path, text in mine.items():
        path.write_text(text)
    process = spawn("sweep", "--data", shapes, *TINY, "--space", "seed=0", "--out", "project", before=offline)
    assert f"trials.csv in {Path('project').absolute()} is not from a run" in process.communicate()[0]
    assert process.returncode == 2
    assert {path: path.read_text() for path in Path("project").iterdir()} == mine
