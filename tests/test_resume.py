"""Stopping, being killed, and going on."""

import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest
import torch
from helpers import (
    ROOT,
    TINY,
    assert_identical,
    assert_same_up_to_rounding,
    cli,
    event_steps,
    ok,
    refused,
    spawn,
    status,
    until,
    until_step,
)

from detector.config.settings import Settings
from detector.runs.folder import RunFolder
from detector.tasks.model import Model
from detector.training.plan import make_plan
from detector.training.start import start
from detector.utils.errors import Stopped, TrainingError, UserError
from detector.utils.lease import EXPIRY_SECONDS, Lease, current_holder

LONG = (*TINY, "--epochs", 8)


@pytest.fixture(scope="module")
def undisturbed(shapes, tmp_path_factory):
    run = tmp_path_factory.mktemp("undisturbed")
    ok("train", "--data", shapes, *LONG, "--out", run)
    return run


def stop_at(step, shapes, out, phase="", **more):
    """Train in this process, and ask for a stop once the run has reached this step and phase. Returns its status."""
    settings = Settings(
        data=(str(shapes),), out=out, backbone="resnet18", image_size=64, epochs=8, device="cpu", threads=1, **more
    )
    run = RunFolder(out)
    with pytest.raises(Stopped):
        start(make_plan(settings), should_stop=lambda: (now := run.status()).step >= step and phase in now.phase)
    return run.status()


def test_a_stop_in_every_phase_resumes_exactly(shapes, undisturbed):
    assert stop_at(0, shapes, "run", "storing", cache="cold").step == 0
    # With a checkpoint at every step, the status is never behind.
    assert 2 <= stop_at(2, shapes, "run", cache="cold", checkpoint_seconds=0).step < 5
    assert stop_at(10, shapes, "run", "validating", cache="cold").step == 10
    assert len(RunFolder("run").read_history()["epochs"]) == 1
    stop_at(40, shapes, "run", "reporting", cache="cold")
    assert (status("run")["state"], status("run")["step"]) == ("interrupted", 40)
    ok("resume", "run")
    assert_identical(undisturbed, "run")
    assert RunFolder("run").read_history()["confusion"] == RunFolder(undisturbed).read_history()["confusion"]


def test_a_finished_run_is_not_made_longer(undisturbed):
    message = refused("resume", undisturbed, "--epochs", 48)
    assert "--epochs was 8, now 48" in message
    assert f"--init {undisturbed}" in message


def test_ctrl_c_saves_and_a_second_writer_is_refused(shapes, undisturbed):
    command = ("train", "--data", shapes, *LONG, "--out", "run")
    process = spawn(*command, "--workers", 2)
    until_step("run", 3)
    os.killpg(process.pid, signal.SIGSTOP)
    assert f"being written by process {process.pid}" in refused(*command)
    assert status("run")["state"] == "running"
    os.killpg(process.pid, signal.SIGINT)
    os.killpg(process.pid, signal.SIGCONT)
    output = process.communicate()[0]
    assert process.returncode == 130
    assert "detector resume run" in output
    assert "Traceback" not in output
    assert status("run")["state"] == "interrupted"
    ok(*command)
    assert_identical(undisturbed, "run")
    before = Path("run/model.safetensors").stat().st_mtime_ns
    assert "Nothing to do" in ok(*command).out
    assert Path("run/model.safetensors").stat().st_mtime_ns == before


def test_kills_at_random_moments():
    subprocess.run([sys.executable, ROOT / "benchmarks/kills.py", "--kills", "4"], check=True)


def test_begun_on_two_ranks_and_finished_on_three(shapes):
    common = ("train", "--data", shapes, *TINY, "--epochs", 3)
    ok(*common, "--out", "one")
    process = spawn(*common, "--out", "moved", "--procs", 2)
    until_step("moved", 1)
    assert "Cancelled" in ok("cancel", "moved").out
    process.communicate()
    assert status("moved")["state"] == "cancelled"
    assert 0 < status("moved")["step"] < 15
    ok("resume", "moved", "--procs", 3)
    assert_same_up_to_rounding("one", "moved")


def test_a_dead_rank_ends_the_others(shapes):
    process = spawn("train", "--data", shapes, *TINY, "--epochs", 500, "--procs", 2, "--out", "run")
    until_step("run", 6)
    ranks = [child for child in psutil.Process(process.pid).children() if "spawn_main" in " ".join(child.cmdline())]
    ranks[1].kill()
    assert "Rank 1 died" in process.communicate(timeout=30)[0]
    assert not ranks[0].is_running()
    assert status("run")["state"] == "failed"
    assert list(Path("run/checkpoints").glob("*.pt"))


@pytest.mark.parametrize(
    "damage", [lambda data: data[: len(data) // 2], lambda data: data[:99_999] + b"rot" + data[100_002:]]
)
def test_a_damaged_checkpoint_falls_back_and_curves_never_double_back(shapes, undisturbed, damage):
    stop_at(10, shapes, "run")
    newest = max(Path("run/checkpoints").glob("*.pt"))
    newest.write_bytes(damage(newest.read_bytes()))
    time.sleep(1)  # event files are named by the second
    assert "is damaged; falling back" in ok("resume", "run").err
    assert_identical(undisturbed, "run")
    assert all(steps == sorted(set(steps)) for steps in event_steps("run/tensorboard").values())


def test_what_a_run_learns_may_not_change(own_shapes):
    stop_at(5, own_shapes, "run")
    before = {path: path.read_bytes() for path in Path("run").rglob("*") if path.is_file()}
    assert "--lr was 0.002, now 0.01" in refused("train", "--data", own_shapes, *LONG, "--lr", 0.01, "--out", "run")
    assert "--epochs was 8, now 9" in refused("resume", "run", "--epochs", 9)
    annotation = own_shapes / "Annotations/train0001.xml"
    original = annotation.read_text()
    annotation.write_text("<annotation/>")
    assert "annotations have changed" in refused("resume", "run")
    assert before == {path: path.read_bytes() for path in Path("run").rglob("*") if path.is_file()}
    annotation.write_text(original)
    (own_shapes / "JPEGImages/train0001.jpg").write_bytes((own_shapes / "JPEGImages/train0002.jpg").read_bytes())
    assert "An image or the backbone's weights changed" in refused("resume", "run")


def test_divergence_says_what_to_change_and_saves_nothing_bad(shapes):
    result = cli("train", "--data", shapes, *LONG, "--lr", 1e9, "--checkpoint-seconds", 0, "--out", "run")
    assert result.code == 1
    assert "lower --lr" in result.err
    assert status("run")["state"] == "failed"
    for path in Path("run/checkpoints").glob("*.pt"):
        assert all(each.isfinite().all() for each in torch.load(path)["learner"]["weights"].values())


def test_out_of_memory_keeps_the_checkpoint_and_names_accumulation(shapes, undisturbed, monkeypatch):
    stop_at(10, shapes, "run")
    with monkeypatch.context() as patch:
        patch.setattr(Model, "forward", lambda *_: torch.empty(1 << 50))
        result = cli("resume", "run")
    assert result.code == 1
    assert "--accumulate 2" in result.err
    ok("resume", "run")
    assert_identical(undisturbed, "run")


def test_a_full_disk_loses_nothing(shapes, undisturbed, small_disk):
    run = small_disk / "run"
    stop_at(10, shapes, str(run))
    saved = {path: path.read_bytes() for path in (run / "model.safetensors", *run.glob("checkpoints/*"))}
    (small_disk / "filler").write_bytes(bytes(psutil.disk_usage(str(small_disk)).free - 1_000_000))
    result = cli("resume", run)
    assert result.code == 1
    assert "The disk is full" in result.err
    assert saved == {path: path.read_bytes() for path in saved}
    (small_disk / "filler").unlink()
    ok("resume", run)
    assert_identical(undisturbed, run)


def test_a_lease_from_another_node_holds_until_its_job_ends_or_it_falls_silent(tmp_path):
    folder = tmp_path / "lease"
    first = Lease(folder)
    first.path.write_text(json.dumps({"host": "elsewhere", "pid": 1, "started": 0, "job": "7.0"}))
    with pytest.raises(UserError, match="job 7"):
        Lease(folder, job_is_alive=lambda _: True)
    assert current_holder(folder, lambda _: False) is None
    os.utime(first.path, (0, time.time() - EXPIRY_SECONDS - 1))
    Lease(folder).close()
    with pytest.raises(TrainingError, match="took over"):
        first.confirm()


def test_prune_spares_a_store_in_use(shapes):
    ok("train", "--data", shapes, *TINY, "--image-size", 32, "--cache", "store", "--out", "old")
    process = spawn("train", "--data", shapes, *TINY, "--epochs", 500, "--cache", "store", "--out", "live")
    try:
        until_step("live", 1)
        assert len(cli("cache", "list", "--cache", "store", "--json").json()) == 2
        assert [each["image_size"] for each in cli("cache", "prune", "--cache", "store", "--json").json()] == [64]
        assert {"old", "live"} <= {Path(each["run"]).name for each in cli("status", "--json").json()}
    finally:
        process.kill()
        process.communicate()
    until(lambda: status("live")["state"] == "interrupted")
    assert cli("cache", "prune", "--cache", "store", "--json").json() == []


@pytest.mark.parametrize("command", [["--help"], ["status"], ["train", "--help"], ["submit", "--dry-run"]])
def test_light_commands_never_import_torch(command):
    process = spawn(*command, env=os.environ | {"PYTHONPROFILEIMPORTTIME": "1"})
    assert " torch\n" not in process.communicate()[0]
    assert process.returncode == 0
