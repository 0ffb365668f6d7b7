"""Jobs on a real two-node Slurm cluster."""

import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

import pytest
from helpers import (
    ROOT,
    TINY,
    assert_identical,
    cli,
    event_steps,
    ok,
    profile_with_distinct_addresses,
    refused,
    status,
    until,
    until_step,
)

import detector
from detector.runs.folder import RunFolder
from slurm.commands import call, queued_state
from slurm.errors import SlurmError
from slurm.request import minutes
from slurm.worker import MOST_IDLE_ATTEMPTS

JOB = ("--partition", "gpu", "--cpus", 1, "--mem", "4G")


def submit(*arguments, out):
    ok("submit", *JOB, *arguments, "--out", out)
    return status(out)["job_id"]


def until_restarted(job, restarts):
    until(lambda: (now := queued_state(job)).restarts == restarts and now.state == "PENDING")
    time.sleep(1.1)  # slurmd refuses a job that starts again within the second that it was stopped
    subprocess.run(["scontrol", "update", f"JobId={job}", "StartTime=now"], check=False)  # it may have started already


def ending(run):
    return until(lambda: (now := status(run))["state"] not in ("pending", "running") and now, seconds=400)


@pytest.mark.parametrize(
    ("more", "events"),
    [
        (("--epochs", 5), ["requeue"]),
        (("--epochs", 8, "--unfreeze", "all", "--workers", 2), ["warning", "requeue", "preemption"]),
    ],
    ids=["frozen", "unfrozen"],
)
def test_warning_requeue_and_preemption_leave_the_same_weights(slurm, shapes, more, events):
    common = ("--data", shapes, *TINY, *more, "--nodes", 2, *profile_with_distinct_addresses())
    submit(*common, "--wait", out="calm")
    job, step = submit(*common, out="rough"), 0
    blows = {
        "warning": ("scancel", "-s", "USR2", job),
        "requeue": ("scontrol", "requeue", job),
        "preemption": ("sbatch", "-p", "urgent", "-N2", "--gres=gpu:2", "-o", "/dev/null", "--wrap", "true"),
    }
    for restarts, event in enumerate(events, 1):
        until_step("rough", step + 2)
        call(*blows[event])
        until_restarted(job, restarts)
        saved = RunFolder("rough").status()
        assert saved.state == "interrupted"
        step = saved.step
        assert step == int(max(Path("rough/checkpoints").glob("*.pt")).name.split("-")[1])
    assert ending("rough") | {"step": 0, "total_steps": 0} == {
        "state": "finished", "job_id": job, "step": 0, "total_steps": 0, "restarts": len(events), "message": "",
    }  # fmt: skip
    assert_identical("calm", "rough")
    assert all(steps == sorted(set(steps)) for steps in event_steps("rough/tensorboard").values())
    assert Path(f"rough/slurm/.{job}.0.address").read_text().startswith("127.0.0.11 ")
    assert ok("logs", "rough").out.count("Resuming at step") == len(events)


def test_a_real_time_limit_requeues(slurm, shapes):
    # Sleeping through the minute leaves the CPUs to other tests.
    Path("slow.py").write_text("import time\ndef slow(*sample):\n    time.sleep(0.1)\n    return sample")
    job = submit("--data", shapes, *TINY, "--epochs", 5000, "--augment", "slow.py:slow", "--time", 1, out="run")
    until_restarted(job, 1)
    assert "Saved. Requeueing." in ok("logs", "run").out
    until_step("run", RunFolder("run").status().step + 1)
    assert status("run")["restarts"] == 1


def test_scancel_saves_and_stays_cancelled_and_resume_submits_again(slurm, shapes):
    common = ("--data", shapes, *TINY, "--epochs", 10)
    ok("train", *common, "--out", "here")
    job = submit(*common, out="run")
    assert f"belongs to job {job}" in refused("train", *common, "--out", "run")
    until_step("run", 2)
    call("scancel", job)
    assert (ending("run")["state"], status("run")["restarts"]) == ("cancelled", 0)
    assert f"Resuming at step {status('run')['step']} " in ok("resume", "run", "--wait").err
    assert status("run")["job_id"] != job
    assert_identical("here", "run")


def test_two_jobs_on_one_node_share_a_cold_store(slurm, shapes, tmp_path):
    # Names that a shell or sbatch would like to interpret, and a user's own modules named like ours.
    odd = 'it\'s a "run"; $(touch ran) `touch ran` #1 100%'
    (tmp_path / "jobs.py").write_text("raise SystemExit('shadowed')")
    (tmp_path / "slurm.py").write_text("raise SystemExit('shadowed')")
    (tmp_path / "mine.toml").write_text(
        f'setup = ["echo set up"]\nscratch = "{tmp_path}"\nlocal_disk = "{tmp_path}/disk/$SLURM_JOB_ID"'
    )
    common = ("--data", shapes, *TINY, "--procs", 2)  # two ranks each, so that both jobs need a port
    for out in ("first", odd):
        submit(
            *common,
            "--gpus",
            0,
            "--cache",
            f"cold {odd}",
            "--profile",
            "mine.toml",
            "--sbatch",
            "nodelist=node1",
            f"comment={odd}",
            out=out,
        )
    ok("train", *common, "--out", "here")
    for out in ("first", odd):
        assert ending(out)["state"] == "finished"
        assert_identical("here", out)
    log = ok("logs", odd).out
    assert "set up" in log
    assert f"copied to {tmp_path}/disk/{status(odd)['job_id']}" in log
    assert not list(tmp_path.rglob("ran"))
    assert not list(tmp_path.glob("disk/*/*"))


def test_a_queued_job_keeps_its_code_its_store_and_its_folder(slurm, shapes, tmp_path):
    for package in ("detector", "slurm", "jobs"):
        shutil.copytree(ROOT / package, tmp_path / "checkout" / package)
    ok("train", "--data", shapes, *TINY, "--cache", "store", "--out", "earlier")
    arguments = (*JOB, "--data", shapes, *TINY, "--cache", "store", "--sbatch", "hold", "--out", "run")
    Path("run/slurm/code").mkdir(parents=True)
    Path("run/slurm/code/mine.py").write_text("mine")
    subprocess.run([sys.executable, "checkout/jobs/submit.py", *map(str, arguments)], check=True)
    (tmp_path / "checkout/detector/training/trainer.py").write_text("raise SystemExit('edited')")
    assert status("run")["state"] == "pending"
    with pytest.raises(detector.UserError, match=f"belongs to job {status('run')['job_id']}, which is pending"):
        detector.train(recipe="run/config.toml", out="run")
    assert len(cli("cache", "prune", "--cache", "store", "--json").json()) == 1
    call("scontrol", "release", status("run")["job_id"])
    assert "Epoch 2/2" in ok("logs", "run", "--follow").out
    assert_identical("earlier", "run")
    assert [(path.name, path.read_text()) for path in Path("run/slurm/code").iterdir()] == [("mine.py", "mine")]


def test_granted_gpus_are_never_passed_over_and_the_cause_outlives_slurms_memory(slurm, shapes, tmp_path, monkeypatch):
    result = cli("submit", *JOB, "--backbone", "resnet18", "--nodes", 2, "--wait", "--out", "run")
    assert "trial job" in result.out.splitlines()[0]
    assert result.code == 1
    with monkeypatch.context() as patch:
        patch.setenv("PATH", str(tmp_path))  # no squeue, no sacct
        after = status("run")
    assert after["state"] == "failed"
    assert "cannot use the GPU" in after["message"]
    assert "--device cpu" in after["message"]


def test_requeues_end_when_they_bring_no_progress(slurm, tmp_path):
    (tmp_path / "idle.py").write_text("from slurm.errors import Paused\ndef work(allocation):\n    raise Paused(7)\n")
    script = """
import idle, pathlib
from slurm.profiles import Profile
from slurm.request import Request
from slurm.submission import Submission
job = Submission(pathlib.Path("job").absolute(), "idle", Request(partition="gpu"), Profile(), {})
print(job.submit(idle.work, ["slurm"]))
"""
    environment = os.environ | {"PYTHONPATH": str(tmp_path)}
    job = subprocess.run(
        [sys.executable, "-c", script], env=environment, check=True, capture_output=True, text=True
    ).stdout.strip()
    for restarts in range(1, MOST_IDLE_ATTEMPTS + 1):
        until_restarted(job, restarts)
    until(lambda: queued_state(job).state == "FAILED")
    assert "made no progress" in (tmp_path / f"job/{job}_0_log.out").read_text()


def test_evaluate_and_predict_as_jobs(slurm, trained, shapes):
    model = shutil.copy(trained / "model.safetensors", ".")
    for command in (("evaluate", model, "--data", shapes), ("predict", model, shapes / "JPEGImages/test0001.jpg")):
        here, there = (cli(*command, "--device", "cpu", "--json", *more).json() for more in ((), (*JOB, "--wait")))
        if command[0] == "evaluate":
            assert there["voc07_map"] == pytest.approx(here["voc07_map"])
        else:
            assert [each["score"] for each in there] == pytest.approx([each["score"] for each in here], abs=1e-4)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (("--partition", "gpus"), "This cluster has: gpu, urgent"),
        (("--gpus", 3), "Slurm refuses the job"),
        (("--time", "soon"), "--time soon"),
        (("--sbatch", "ntasks=4"), "use --gpus"),
        (("--sbatch", "comment=a\n#SBATCH --exclusive"), "line break"),
        (("--profile", "typo.toml"), "unknown field `acount`"),
        (("--out", "typo.toml/run"), "not a folder that you can write to"),
        (("--classes", "cat"), "no class 'cat'"),
    ],
)
def test_mistakes_are_caught_before_the_queue(slurm, shapes, tmp_path, arguments, cause):
    (tmp_path / "typo.toml").write_text('acount = "x"')
    assert cause in refused("submit", *JOB, "--data", shapes, *TINY, *arguments)
    assert not call("squeue", "--noheader", "--states=PENDING")
    assert not (tmp_path / "runs").exists()


def test_a_missing_image_is_caught_before_the_queue(slurm, own_shapes):
    (own_shapes / "JPEGImages/train0007.jpg").unlink()
    assert "image 'train0007.jpg' is missing" in refused("submit", *JOB, "--data", own_shapes, *TINY)


def test_without_slurm_submit_names_train(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    assert "`detector train`" in refused("submit", "--partition", "gpu")


def test_aimos_scripts(tmp_path):
    script = ok(
        "submit",
        "--profile",
        "aimos-dcs",
        "--nodes",
        2,
        "--gpus",
        6,
        "--data",
        "demo",
        "--mail",
        "a@b.edu",
        "--dry-run",
    ).out
    wanted = (
        "gres=gpu:6,nvme time=360 partition=dcs-2024 nodes=2 ntasks-per-node=6 cpus-per-task=6 mem=384G signal=USR2@120"
    )
    assert {f"#SBATCH --{option}" for option in [*wanted.split(), "requeue", "mail-user=a@b.edu"]} <= set(
        script.splitlines()
    )
    assert "export HF_HUB_OFFLINE=1" in script
    assert "a node has 8" in refused("submit", "--profile", "aimos-npl", "--gpus", 9, "--dry-run")
    assert not list(tmp_path.iterdir())


def test_slurms_time_forms():
    assert [minutes(text) for text in ("90", "1:30", "6:00:00", "1-12", "1-0:30", "2-00:00:01")] == [
        90,
        2,
        360,
        2160,
        1470,
        2881,
    ]
    with pytest.raises(SlurmError):
        minutes("0")
