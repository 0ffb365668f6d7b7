"""A researcher's own task, backbone, augmentation and data."""

import csv
import importlib
import os
import shutil
import subprocess
import sys
import sysconfig
import tomllib
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import (
    ROOT,
    TINY,
    assert_identical,
    cli,
    last_weights,
    local_slurm,
    metrics,
    model_weights,
    ok,
    refused,
    until,
    until_step,
)
from safetensors.torch import save_file

import detector
from detector.config import code
from detector.data.images import read_image
from detector.runs.folder import RunFolder
from detector.runs.model_config import ModelConfig
from slurm.jobfolder import JobFolder

SMALL = ("--image-size", 64, "--epochs", 1, "--device", "cpu", "--threads", 1)
SMALL_SETTINGS = {"image_size": 64, "epochs": 1, "device": "cpu", "threads": 1}
TASK, BACKBONE = ("--task", "own_task.py:OwnTask"), ("--backbone", "own_backbone.py:own_backbone")
DATA, AUGMENT = ("--data", "own_data.py:own_data"), ("--augment", "own_augment.py:own_augment")
OWN = (*TASK, *BACKBONE, *DATA, *SMALL)
FILES = ("own_task.py", "own_backbone.py", "own_data.py", "own_augment.py")


@pytest.fixture(autouse=True)
def examples(in_scratch_folder):
    """Copies in the working folder, each of which leaves the file `ran` there when it is imported."""
    for name in FILES:
        Path(name).write_text((ROOT / "examples" / name).read_text() + '\nopen("ran", "w").close()\n')


def break_the_files():
    for name in FILES:
        Path(name).write_text("raise SystemExit('edited')")


def forget_loaded_code():
    """Leave this process as a new one would be."""
    code._loaded.clear()
    for name in [name for name in sys.modules if name.startswith("_own_")]:
        del sys.modules[name]
    Path("ran").unlink(missing_ok=True)


def assert_same_weights(first, second):
    torch.testing.assert_close(last_weights(first), last_weights(second), rtol=0, atol=0)


def test_own_task_learns_the_demo_data():
    ok("train", "--data", "demo", *TINY, *TASK, "--image-size", 128, "--epochs", 3, "--no-flip", "--out", "run")
    assert detector.evaluate("run")["voc07_map"] > 0.6


def test_flags_objects_and_a_script_train_the_same_model(monkeypatch):
    ok("train", *OWN, *AUGMENT, "--unfreeze", "all", "--width", 16, "--out", "flags")
    settings = SMALL_SETTINGS | {"unfreeze": "all", "width": 16}
    script = "".join(Path(name).read_text() for name in FILES) + (
        "import detector\n"
        "forward = OwnTask.forward\n"
        "for _ in range(2):  # as in a notebook, the same call continues\n"
        "    detector.train(own_data, 'script', task=OwnTask, backbone=own_backbone,\n"
        f"        augment=own_augment, **{settings})\n"
        "assert OwnTask.forward is forward"
    )
    Path("script.py").write_text(script)
    subprocess.run([sys.executable, "script.py"], check=True)
    Path("script.py").unlink()
    assert_same_weights("flags", "script")
    assert detector.evaluate("script")["per_class"] == detector.evaluate("flags")["per_class"]

    monkeypatch.syspath_prepend(Path.cwd())
    task, backbone, data, augment = (importlib.import_module(Path(name).stem) for name in FILES)
    objects = {"task": task.OwnTask, "backbone": backbone.own_backbone, **settings}
    assert_same_weights("flags", detector.train(data.own_data(), "objects", augment=augment.own_augment, **objects))
    assert metrics(detector.train(data.own_data(), "plain", **objects))["last_loss"] != metrics("flags")["last_loss"]

    model = detector.Detector.load(detector.train(data.Shapes(range(20)), "one", **objects)).model
    assert model.classes == ("disc", "block")
    assert len(model.config.train_images) + len(model.config.val_images) == 20


def test_a_tasks_settings_are_flags_and_recipe_keys():
    assert "Channels of the head" in ok("train", *TASK, "--help").out
    assert "--width is 4; it must be from 8 to 1024" in refused("train", *OWN, "--width", 4)
    assert "--width" in refused("train", *DATA, "--width", 16)
    assert "--grid-stride" in refused("train", *OWN, "--grid-stride", 8)
    Path("mine.toml").write_text('task = "own_task.py:OwnTask"\nwidth = 24\nradius = 0.3')
    ok("train", "--recipe", "mine.toml", *BACKBONE, *DATA, *SMALL, "--debug", "--radius", 0.4, "--out", "run")
    task = detector.Detector.load("run").model.task
    assert (task.settings.width, task.settings.radius, task.scores.in_features) == (24, 0.4, 24)
    assert "--radius was 0.4, now 0.2" in refused("resume", "run", "--radius", 0.2)
    ok("train", "--init", "run", *DATA, *SMALL, "--debug", "--out", "next")
    inherited = tomllib.loads(Path("next/config.toml").read_text())
    assert (inherited["width"], inherited["radius"]) == (24, 0.25)  # only the width is architecture


def test_local_imports_are_copied_and_belong_to_the_stores_key():
    Path("parts").mkdir()
    Path("parts/acts.py").write_text("from torch.nn import ReLU as Act")
    Path("unused.py").touch()
    Path("net.py").write_text(
        "from own_backbone import own_backbone\n"
        "def net():\n    from parts.acts import Act\n    return own_backbone().append(Act())"
    )
    command = ("train", *TASK, *DATA, *SMALL, "--backbone", "net.py:net", "--debug", "--cache", "store")
    ok(*command, "--out", "first")
    assert {path.name for path in Path("first/code").rglob("*.py")} == {"net.py", "acts.py", *FILES[:3]}
    Path("own_task.py").write_text(Path("own_task.py").read_text().replace("nn.GELU", "nn.ReLU"))
    assert "all are in the store" in ok(*command, "--out", "other-head").err
    Path("parts/acts.py").write_text("from torch.nn import Tanh as Act")  # the weights stay the same
    assert "storing" in ok(*command, "--out", "other-backbone").err
    assert len(cli("cache", "--cache", "store", "--json").json()) == 2
    assert "the code of --backbone has changed" in refused(*command, "--out", "first")

    break_the_files()
    forget_loaded_code()
    scores = cli("evaluate", "first", "--json").json()
    assert scores["images"] == 32
    next(Path("first/code").rglob("acts.py")).write_text("Act = None")
    assert "was edited since" in refused("resume", "first")


def test_another_account_runs_nothing_without_trust_and_everything_with_it(shapes, monkeypatch):
    onnxruntime = pytest.importorskip("onnxruntime")
    ok("train", *OWN, *AUGMENT, "--debug", "--epochs", 2, "--out", "theirs")
    for copy in ("run", "stopped"):
        shutil.copytree("theirs", copy)
    max(Path("stopped/checkpoints").iterdir()).unlink()
    RunFolder("stopped").set_status(state="interrupted")
    break_the_files()
    monkeypatch.setenv("XDG_STATE_HOME", os.path.abspath("other-account"))
    image, recipe = shapes / "JPEGImages/test0001.jpg", ("--recipe", "run/config.toml")
    commands = [
        ("evaluate", "run"),
        ("predict", "run/model.safetensors", image),
        ("report", "run"),
        ("export", "run"),
        ("resume", "stopped"),
        ("train", *recipe, "--out", "again"),
        ("train", "--init", "run", "--data", shapes, *SMALL, "--debug", "--out", "next"),
        ("features", *recipe, "--out", "features.pt"),
        ("submit", *recipe, "--profile", "aimos-npl", "--dry-run"),
        ("sweep", *recipe, "--profile", "aimos-npl", "--dry-run"),
    ]
    calls = [
        lambda **trust: detector.evaluate("run", **trust),
        lambda **trust: detector.train(recipe="run/config.toml", out="again", **trust),
        lambda **trust: detector.Detector.load("run", **trust),
    ]
    for command in commands:
        forget_loaded_code()
        assert "--trust-code" in refused(*command), command
        assert not Path("ran").exists(), command
        ok(*command, "--trust-code")
        assert Path("ran").exists(), command
    for command in (("status", "run"), ("cancel", "run"), ("logs", "run")):
        forget_loaded_code()
        cli(*command)
        assert not Path("ran").exists(), command
    for call in calls:
        forget_loaded_code()
        with pytest.raises(detector.UserError, match="trust_code=True"):
            call()
        assert not Path("ran").exists()
        model = call(trust_code=True)

    shutil.copytree("theirs", "swapped")
    config = ModelConfig.read(Path("swapped/model.safetensors"))
    for each in config.settings.code.values():
        each.files["unseen.py"] = b""
    save_file(model_weights("theirs"), "swapped/model.safetensors", config.metadata())
    assert "holds other code" in refused("predict", "swapped", image, "--trust-code")

    assert_identical("theirs", "stopped")
    assert_identical("theirs", "again")
    assert "32 test images" in Path("run/report.html").read_text()
    best = model.predict(image, min_score=0)[0].found[0]
    boxes, scores, _ = onnxruntime.InferenceSession("run/model.onnx").run(None, {"image": read_image(image)})
    assert ((np.abs(scores - best.score) < 1e-4) & (np.abs(boxes - best.box).max(1) < 0.5)).any()


@pytest.mark.parametrize(
    ("flag", "source", "cause"),
    [
        ("--task", None, "there is no file"),
        ("--task", "def mine(:", "bad.py: invalid syntax"),
        ("--task", "other = 1", "has no attribute 'mine'"),
        ("--task", "\nimport absent_library", 'bad.py", line 2'),
        ("--task", "class mine: pass", "must be a subclass of detector.Task"),
        ("--task", "import detector\nclass mine(detector.Task): pass", "lacks candidates and forward and losses"),
        ("--task", "from own_task import *\nclass mine(OwnTask):\n class Settings(TrainConfig): a = 1", "@dataclass"),
        ("--backbone", "def mine(): return 3", "must return a torch.nn.Module"),
        ("--backbone", "import torch\ndef mine(): return torch.nn.Conv2d(1, 8, 1)", "failed on an image"),
        ("--backbone", "from torch.nn import *\ndef mine(): return Sequential(Conv2d(3, 1, 1), Flatten())", "shape"),
        ("--augment", "def mine(image): return image", "must take and return (image, target)"),
        ("--augment", "def mine(image, target): return image / 255, target", "must return a uint8 image"),
        ("--data", "def mine(): return 1 / 0", "ZeroDivisionError"),
        ("--data", "def mine(): return 3", "must give a Dataset"),
    ],
)
def test_bad_code_is_refused_with_its_cause(flag, source, cause):
    if source:
        Path("bad.py").write_text(source)
    others = [word for pair in (TASK, BACKBONE, DATA) if pair[0] != flag for word in pair]
    assert cause in refused("train", *others, *SMALL, "--debug", flag, "bad.py:mine")


@pytest.mark.parametrize(
    ("target", "cause"),
    [
        ([1, 2], "its target is a list"),
        ({"boxes": [(0, 0, 9, 9)]}, "it has no 'labels'"),
        ({"boxes": [(0, 0, 9)], "labels": ["a"]}, "four finite numbers"),
        ({"boxes": [(0, 0, 9, float("nan"))], "labels": ["a"]}, "four finite numbers"),
        ({"boxes": [(20, 20, 9, 9)], "labels": ["a"]}, "a box ends before it begins"),
    ],
)
def test_a_bad_sample_is_named(target, cause):
    image = np.zeros((32, 32, 3), np.uint8)
    with pytest.raises(detector.UserError, match=f"sample 1 of 'train': .*{cause}"):
        detector.train([(image, {"boxes": [], "labels": []}), (image, target)], "run")
    assert not Path("run").exists()


def test_a_requeued_job_and_a_sweep_run_the_code_as_it_was_submitted(offline, monkeypatch):
    Path("slurm").mkdir()
    for mine in ("jobs.py", "slurm/__init__.py"):
        Path(mine).write_text("raise SystemExit('shadowed')")
    with local_slurm(offline) as configuration:
        # The checkout comes second, in case the installed command belongs to another one.
        environment = os.environ | {"SLURM_CONF": configuration, "PYTHONPATH": f".:{ROOT}"}

        def run(*command):
            result = subprocess.run([*offline, *map(str, command)], env=environment, capture_output=True, text=True)
            assert result.returncode == 0, result.stderr
            return result.stdout

        def release_and_finish(out, midway=lambda job: None):
            job = JobFolder(Path(out, "slurm")).record().job_id
            run("scontrol", "release", job)
            midway(job)
            log = run(installed, "logs", out, "--follow")
            assert RunFolder(out).status().state == "finished", log
            return log

        def requeue(job):
            until_step("job", 1)
            run("scontrol", "requeue", job)
            until(lambda: run("squeue", "-h", "-j", job, "-o", "%T").strip() == "PENDING")

        installed = Path(sysconfig.get_path("scripts"), "detector")
        held = ("--partition", "gpu", "--nodes", 2, "--cpus", 1, "--mem", "4G", "--sbatch", "hold")
        run(installed, "submit", *OWN, "--unfreeze", "all", "--epochs", 6, *held, "--out", "job")
        run(installed, "sweep", *OWN, "--space", "width=16,24", *held, "--out", "sweep")
        break_the_files()
        assert "Resuming at step" in release_and_finish("job", requeue)
        release_and_finish("sweep")
    assert "2 ranks" in Path("job/log.txt").read_text()
    assert metrics("job")["steps"] == 6 * 12
    rows = list(csv.DictReader(Path("sweep/trials.csv").read_text().splitlines()))
    assert sorted((row["width"], row["state"]) for row in rows) == [("16", "finished"), ("24", "finished")]
    for row in rows:
        task = detector.Detector.load(RunFolder("sweep").trial(int(row["trial"])).path).model.task
        assert task.scores.in_features == int(row["width"])

    forget_loaded_code()
    ok("train", "--recipe", "sweep/best.toml", "--device", "cpu", "--threads", 1, "--out", "best")
    assert Path("best/model.safetensors").read_bytes() == Path("sweep/model.safetensors").read_bytes()
    forget_loaded_code()
    monkeypatch.setenv("XDG_STATE_HOME", os.path.abspath("other-account"))
    for command in (("evaluate", "job"), ("resume", "sweep"), ("train", "--recipe", "sweep/best.toml")):
        assert "--trust-code" in refused(*command)
    assert not Path("ran").exists()
