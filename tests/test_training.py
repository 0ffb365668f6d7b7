"""Training on one machine."""

import http.server
import json
import os
import re
import subprocess
import sys
import threading
import time
import tomllib

import numpy as np
import psutil
import pytest
import torch
from formats import read
from helpers import (
    TINY,
    assert_identical,
    assert_same_up_to_rounding,
    cli,
    event_steps,
    metrics,
    model_weights,
    ok,
    refused,
    spawn,
)
from PIL import Image

from detector.data.loading.dataset import DetectionDataset
from detector.data.loading.sampler import epoch_batches
from detector.data.records import Records
from detector.data.transforms.views import ResizePolicy
from detector.model.backbones import Backbone
from detector.runtime.loader import loading


def test_a_run_learns_and_leaves_its_files(trained):
    assert cli("evaluate", trained, "--json").json()["voc07_map"] > 0.8
    assert {"config.toml", "model.safetensors", "metrics.json", "checkpoints", "report.html"} <= {
        each.name for each in trained.iterdir()
    }
    assert {"last_loss", "voc07_map", "coco_ap", "image_map_at_10", "region_accuracy", "mean_iou"} <= metrics(
        trained
    ).keys()
    terms = ("total", "region_class", "region_box", "cell_class", "cell_box")
    wanted = {f"{group}/{term}" for group in ("train_loss", "val_loss") for term in terms}
    wanted |= {"learning_rate/head", "speed/images_per_second", "val/voc07_map", "confusion/train", "confusion/val"}
    assert wanted | {"precision_recall/circle", "detections/val0000"} <= event_steps(trained / "tensorboard").keys()


def test_the_saved_model_is_the_chosen_epochs(trained):
    scores = [epoch["score"] for epoch in json.loads((trained / "history.json").read_text())["epochs"]]
    score = cli("evaluate", trained, "--split", "val", "--json").json()[metrics(trained)["headline"]]
    assert score == pytest.approx(scores[metrics(trained)["best_epoch"] - 1], abs=1e-6)
    assert score >= max(scores) - tomllib.loads((trained / "config.toml").read_text())["select_margin"]


def test_two_ranks_learn_what_one_does_though_one_has_only_empty_images(own_shapes):
    # Rank 1's half of every batch loses its objects. The last batch has one image, so rank 1 then has none.
    (own_shapes / "ImageSets/Main/train.txt").write_text("".join(f"train{index:04}\n" for index in range(25)))
    for batch in epoch_batches(np.zeros(25, int), 8, seed=0, epoch=0):
        for index in batch[4:]:
            (own_shapes / f"Annotations/train{index:04}.xml").write_text("<annotation/>")
    common = ("train", "--data", own_shapes, *TINY, "--epochs", 1, "--batch-size", 8)
    ok(*common, "--out", "one")
    ok(*common, "--out", "two", "--procs", 2)
    ok(*common, "--out", "passes", "--accumulate", 3)
    assert_same_up_to_rounding("one", "two")
    assert_same_up_to_rounding("one", "passes")


def test_torchrun_with_an_unfrozen_transformer_block(shapes):
    common = (
        "train",
        "--data",
        shapes,
        *TINY,
        "--backbone",
        "dinov2-small",
        "--unfreeze",
        1,
        "--epochs",
        1,
        "--precision",
        "fp32",
    )
    ok(*common, "--out", "one")
    launcher = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--nproc-per-node=2",
        "--master-addr=127.0.0.1",
        "-m",
        "jobs",
    ]
    subprocess.run([*launcher, *map(str, common), "--out", "two"], check=True)
    assert_same_up_to_rounding("one", "two")


def test_metrics_are_identical_on_one_two_and_three_ranks(trained):
    # The 20 test images make two batches, so the third rank has nothing to do.
    outputs = [spawn("evaluate", trained, "--json", "--procs", procs).communicate()[0] for procs in (2, 3)]
    results = [cli("evaluate", trained, "--json").json(), *(json.loads(each.splitlines()[-1]) for each in outputs)]
    assert results[0]["images"] == 20
    assert results[0] == results[1] == results[2]


def test_a_second_run_does_no_backbone_work_and_streaming_gives_the_same(shapes, monkeypatch):
    common = ("train", "--data", shapes, *TINY)
    assert re.search(r"storing 100 views, [\d.]+ MB", ok(*common, "--cache", "store", "--out", "first").err)
    ok(*common, "--cache", "none", "--out", "streamed")
    monkeypatch.setattr(Backbone, "forward", None)
    ok(*common, "--cache", "store", "--out", "second")
    assert_identical("first", "second")
    assert_identical("first", "streamed")


def test_the_store_follows_content_and_mends_itself(own_shapes, tmp_path):
    def stored(out, *more):
        found = re.search(
            r"storing (\d+) views",
            ok("train", "--data", own_shapes, *TINY, "--epochs", 1, "--cache", "store", "--out", out, *more).err,
        )
        return int(found[1]) if found else 0

    image = own_shapes / "JPEGImages/val0003.jpg"
    Image.open(image).save(image, "BMP")
    assert stored("a") == 100
    size = image.stat().st_size
    Image.open(image).rotate(180).save(image, "BMP")
    assert image.stat().st_size == size
    assert stored("b") == 1
    max(tmp_path.glob("store/features/*/*.safetensors"), key=lambda path: path.stat().st_size).write_bytes(b"torn")
    assert stored("c") in (15, 16)  # 15 if it held the image that was replaced
    assert stored("d", "--unfreeze", 1) == 100


def test_a_disk_too_small_for_the_store_stops_the_run_early(shapes, small_disk):
    assert "The features need" in refused("train", "--data", shapes, *TINY, "--cache", small_disk, "--out", "run")
    assert not list(small_disk.glob("features/*/*.safetensors"))


@pytest.mark.parametrize(("unfreeze", "stages"), [("1", {4}), ("all", {0, 1, 2, 3, 4})])
def test_unfreezing_trains_just_the_last_stages(shapes, trained, unfreeze, stages):
    ok("train", "--data", shapes, *TINY, "--epochs", 1, "--unfreeze", unfreeze, "--workers", 2, "--out", "run")
    before, after = model_weights(trained), model_weights("run")
    changed = [name for name in before if name.startswith("backbone.") and not torch.equal(before[name], after[name])]
    assert {int(name.split(".")[2]) for name in changed} == stages
    assert not [name for name in changed if "running" in name]


def test_flags_win_over_a_recipe_and_a_config_is_a_recipe(shapes, tmp_path):
    (tmp_path / "mine.toml").write_bytes(b'\xef\xbb\xbflr = 0.001\r\nhidden-layers = 2\r\nclasses = ["Square"]\r\n')
    ok("train", "--recipe", "mine.toml", "--data", shapes, *TINY, "--lr", 0.004, "--out", "first")
    config = tomllib.loads((tmp_path / "first/config.toml").read_text())
    assert (config["lr"], config["hidden_layers"], config["batch_size"], config["format_version"]) == (0.004, 2, 8, 2)
    assert list(metrics("first")["per_class"]) == ["square"]
    ok("train", "--recipe", "first/config.toml", "--out", "second")
    assert_identical("first", "second")


def test_debug_is_small_and_needs_no_out(tmp_path):
    assert (
        "16 training and 16 validation"
        in ok("train", "--data", "demo", "--backbone", "resnet18", "--debug", "--procs", 2).err
    )
    (run,) = tmp_path.glob("runs/*")
    assert metrics(run)["steps"] == 4


def test_training_on_trainval_validates_on_unseen_images(shapes):
    assert (
        "9 images of 'trainval' are held out"
        in ok("train", "--data", shapes, *TINY, "--train-split", "trainval", "--out", "run").err
    )
    assert cli("evaluate", "run", "--split", "val", "--json").json()["images"] == 9


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (("--data", "nowhere"), "nowhere does not exist"),
        (("--colour", "red"), "--colour"),
        (("--recipe", "typo.toml"), "typo.toml: there is no setting 'epoch'. Did you mean 'epochs'?"),
        (("--recipe", "wrong.toml"), "wrong.toml: lr = 'fast'"),
        (("--recipe", "missing"), "classic-rcnn"),
        (("--classes", "circel"), "Did you mean 'circle'?"),
        (("--train-split", "extra"), "no split 'extra'"),
        (("--lr", "nan"), "--lr is nan"),
        (("--epochs", "0"), "--epochs is 0"),
        (("--backbone", "resnet19"), "resnet19"),
        (("--weights", "absent.pt"), "absent.pt is not a file"),
        (("--weights", "typo.toml"), "typo.toml does not hold weights"),
        (("--unfreeze", "9"), "has 5 stages"),
        (("--features", "crop"), "--proposals"),
    ],
)
def test_bad_input_is_refused_before_anything_is_written(shapes, tmp_path, arguments, cause):
    (tmp_path / "typo.toml").write_text("epoch = 3")
    (tmp_path / "wrong.toml").write_text('lr = "fast"')
    assert cause in refused("train", "--data", shapes, *TINY, "--out", "run", *arguments)
    assert not (tmp_path / "run").exists()


def test_a_folder_of_other_files_is_not_overwritten(shapes, tmp_path):
    (tmp_path / "config.toml").write_text("mine = true")
    assert "would be overwritten" in refused("train", "--data", shapes, *TINY, "--out", tmp_path)
    assert (tmp_path / "config.toml").read_text() == "mine = true"


def test_absent_weights_fail_at_once_offline(shapes, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    process = spawn("train", "--data", shapes)
    assert "this machine is offline" in process.communicate()[0]
    assert process.returncode == 2


@pytest.mark.parametrize("flags", [("--classes", "absent"), ("--lr", 1e9)], ids=["refused", "diverging"])
def test_a_failure_behind_a_closed_pipe_is_no_success(shapes, flags):
    process = spawn("train", "--data", shapes, *TINY, *flags)
    process.stdout.close()  # as `head` does
    assert process.wait() != 0


def test_loading_weights_runs_no_code(shapes, tmp_path):
    class Payload:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    torch.save({"conv1.weight": Payload()}, "weights.pt")
    assert "more than tensors" in refused("train", "--data", shapes, *TINY, "--weights", "weights.pt")
    assert not (tmp_path / "ran").exists()


def test_processes_that_want_the_same_weights_download_them_once(tmp_path):
    downloads = []

    class Hub(http.server.BaseHTTPRequestHandler):
        def do_HEAD(self):
            self.send_response(200 if self.path.endswith("model.safetensors") else 404)
            for header, value in (("X-Repo-Commit", "a" * 40), ("ETag", '"b"'), ("Content-Length", "7")):
                self.send_header(header, value)
            self.end_headers()

        def do_GET(self):
            downloads.append(self.path)
            self.do_HEAD()
            time.sleep(0.5)
            self.wfile.write(b"weights")

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        environment = os.environ | {"HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}", "HF_HOME": str(tmp_path)}
        code = "from detector.model.weights import *; assert find_weights('resnet18', None).read_text() == 'weights'"
        processes = [subprocess.Popen([sys.executable, "-c", code], env=environment) for _ in range(3)]
        assert [process.wait() for process in processes] == [0, 0, 0]
        server.shutdown()
    assert sum(path.endswith("model.safetensors") for path in downloads) == 1


def test_loader_workers_do_not_copy_the_records(shapes):
    records = read(shapes).splits["train"]
    records = Records.joined([records] * 2500)
    samples = DetectionDataset(records, ResizePolicy("whole", 32, 32), [""] * len(records))
    batches, private = np.array_split(np.random.default_rng(0).permutation(len(records))[:2400], 300), []
    with loading(samples.batch, batches, workers=1) as loaded:
        for step, _ in enumerate(loaded):
            if step in (30, 290):
                private.append(max(psutil.Process().children(), key=psutil.Process.create_time).memory_full_info().uss)
    assert private[1] - private[0] < 5e6
