"""From a finished run to predictions, reports and other runtimes."""

import json
import os
import re
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
import torch
from formats import read
from helpers import DETECTOR, TINY, cli, metrics, ok, plain_iou, refused
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import detector
from detector import Detector
from detector.data.images import read_image
from detector.data.transforms.pixels import cut_views
from detector.data.transforms.views import ResizePolicy
from detector.tasks.model import Model


def test_the_model_file_alone_predicts_offline(trained, shapes, tmp_path):
    shutil.copy(trained / "model.safetensors", "copy.safetensors")
    image = shapes / "JPEGImages/test0001.jpg"
    bare = os.environ | {
        "HF_HOME": str(tmp_path / "none"),
        "HF_HUB_OFFLINE": "1",
        "DETECTOR_CACHE": str(tmp_path / "none"),
    }
    rows = json.loads(
        subprocess.run(
            [*DETECTOR, "predict", "copy.safetensors", image, "--json"], env=bare, capture_output=True, check=True
        ).stdout
    )
    objects = read(shapes).splits["test"].objects.of_image(1)
    best, classes = rows[0], read(shapes).classes
    assert any(
        classes[label] == best["label"] and plain_iou(best["box"], box) > 0.5
        for label, box in zip(objects.label, objects.xyxy, strict=True)
    )
    assert min(row["score"] for row in rows) >= metrics(trained)["min_score"]


@pytest.mark.parametrize(
    ("kind", "results"), [("json", "out/predictions.json"), ("coco", "out/coco_results.json"), ("voc", "out")]
)
def test_written_predictions_score_as_the_model_does(trained, shapes, kind, results):
    ok(
        "predict",
        trained,
        *shapes.glob("JPEGImages/test*"),
        "--out",
        "out",
        "--format",
        kind,
        *(("--min-score", 0, "--precision", "auto") if kind == "json" else ()),
        "--no-draw",
    )
    theirs = cli("evaluate", "--detections", results, "--data", shapes, "--json").json()
    assert theirs["voc_map"] == pytest.approx(detector.evaluate(trained)["voc_map"], abs=0.002)


def test_yolo_predictions_read_back_as_a_data_set(trained, shapes):
    image = shapes / "JPEGImages/test0001.jpg"
    rows = cli("predict", trained, image, "--out", "out", "--format", "yolo", "--json").json()
    assert read("out").splits["train"].objects.xyxy == pytest.approx(np.array([row["box"] for row in rows]), abs=0.02)
    assert np.abs(read_image("out/images/test0001.jpg").astype(int) - read_image(image)).max() > 100


def test_one_unreadable_image_loses_no_other(trained, shapes):
    for folder in ("in/a", "in/b"):
        Path(folder).mkdir(parents=True)
        shutil.copy(shapes / "JPEGImages/test0001.jpg", f"{folder}/same.JPG")
    Path("in/a/broken.png").write_text("no")
    result = cli("predict", trained, "in", "--out", "out", "--json")
    assert result.code == 2
    assert "broken.png" in result.err
    assert {row["image"] for row in json.loads(result.out)} == {"in/a/same.JPG", "in/b/same.JPG"}
    assert len(list(Path("out/images").rglob("*.jpg"))) == 2


def test_paths_pictures_arrays_and_tensors_give_the_same(trained, shapes):
    path, model = shapes / "JPEGImages/test0001.jpg", Detector.load(trained, device="cpu")
    array = np.array(Image.open(path))
    tensor = torch.from_numpy(array).permute(2, 0, 1)
    first, *others = model.predict([path, str(path), Image.open(path), array, tensor, tensor / 255, tensor[None]])
    assert first.found
    assert len(others) == 6
    for other in others:
        assert [each.box for each in other.found] == [pytest.approx(each.box, abs=0.01) for each in first.found]
    with pytest.raises(detector.UserError, match="floats from 0 to 1"):
        model.predict(tensor - 0.5)


def test_init_carries_a_model_over_to_new_classes(trained, shapes):
    still = {"init": trained, "epochs": 1, "lr": 1e-9, "image_size": 128, "device": "cpu", "threads": 1}
    run = detector.train(shapes, "run", classes=["square"], **still)
    before, after = Model.load(trained), Model.load(run)
    assert after.classes == ("square",)
    outputs = tuple(f"{name}." for name, layer in after.named_modules() if isinstance(layer, detector.OutputLayer))
    kept = [
        {key: each for key, each in model.state_dict().items() if not key.startswith(outputs)}
        for model in (before, after)
    ]
    torch.testing.assert_close(*kept)
    assert metrics(detector.train(shapes, "same", **still))["voc07_map"] == pytest.approx(
        metrics(trained)["voc07_map"], abs=0.01
    )


def test_init_across_strides_leaves_nothing_untrained_in_silence(shapes):
    common = ("train", "--data", shapes, *TINY, "--task", "grid", "--debug", "--epochs", 1)
    ok(*common, "--grid-stride", 8, "--out", "fine")
    assert "start anew" not in ok(*common, "--init", "fine", "--lr", 1e-9, "--out", "same").err
    torch.testing.assert_close(Model.load("same").state_dict(), Model.load("fine").state_dict())
    ok(*common, "--init", "fine", "--grid-stride", 32, "--out", "coarse")
    fine, coarse = (Model.load(run).state_dict() for run in ("fine", "coarse"))
    unmatched = [name for name, each in coarse.items() if name not in fine or fine[name].shape != each.shape]
    assert unmatched
    assert f"{len(unmatched)} of the head's tensors have no match" in Path("coarse/log.txt").read_text()


def test_loading_and_predicting_leave_torchs_threads_alone(trained, shapes):
    before = torch.get_num_threads()
    torch.set_num_threads(7)
    try:
        Detector.load(trained).predict(shapes / "JPEGImages/test0001.jpg")
        assert torch.get_num_threads() == 7
    finally:
        torch.set_num_threads(before)


def test_a_damaged_model_is_named(trained):
    Path("model.safetensors").write_bytes((trained / "model.safetensors").read_bytes()[:5000])
    assert "model.safetensors is damaged" in refused("export", "model.safetensors")


@pytest.mark.parametrize(
    "flags",
    [(), ("--task", "grid"), ("--task", "localize", "--classes", "circle", "--center-crop"), ("--task", "multilabel")],
    ids=str,
)
def test_onnx_gives_torchs_detections(real_data, shapes, flags):
    onnxruntime = pytest.importorskip("onnxruntime")
    backbone = "resnet18" if flags else "dinov2-small"
    ok(
        "train",
        "--data",
        shapes,
        *TINY,
        "--backbone",
        backbone,
        "--image-size",
        192,
        "--epochs",
        3,
        "--no-flip",
        *flags,
        "--out",
        "run",
    )
    ok("export", "run")
    session, model = onnxruntime.InferenceSession("run/model.onnx"), Detector.load("run", device="cpu")
    for path in [*sorted(real_data.glob("voc-mini/JPEGImages/*"))[:4], shapes / "JPEGImages/test0001.jpg"]:
        boxes, scores, labels = session.run(None, {"image": read_image(path)})
        for found in model.predict(path, min_score=0)[0].found[:10]:
            same = (np.abs(scores - found.score) < 1e-3) & (labels == model.classes.index(found.label))
            assert (same & ((np.abs(boxes - found.box).max(1) < 0.5) if found.box else True)).any()


@pytest.mark.skipif(torch.backends.cpu.get_cpu_capability() not in ("AVX2", "AVX512"), reason="torch resizes in floats")
@given(st.integers(1, 900), st.integers(1, 900), st.sampled_from(["whole", "square", "center"]))
def test_onnx_frames_an_image_byte_for_byte(width, height, fit):
    onnxruntime = pytest.importorskip("onnxruntime")
    from detector.inference.onnx_export import chained, resize_graphs

    resize_policy, image = (
        ResizePolicy(fit, 98, 14, 0.875),
        np.random.default_rng(0).integers(256, size=(height, width, 3), dtype=np.uint8),
    )
    session = onnxruntime.InferenceSession(chained(*resize_graphs(resize_policy)).SerializeToString())
    expected = cut_views(image, (width, height), [resize_policy.view(width, height)])
    np.testing.assert_array_equal(session.run(None, {"image": image})[0], expected)


def test_the_report_in_a_browser(own_shapes, tmp_path):
    if not (browser := shutil.which("chromium")):
        pytest.skip("needs Chromium")
    name = "<script>document.title='run'</script>$x$"
    for path in own_shapes.glob("Annotations/*"):
        path.write_text(path.read_text().replace("circle", name.replace("<", "&lt;")))
    ok("train", "--data", own_shapes, *TINY, "--out", "run")
    assert "has no absent" in refused("report", "run", "--images", "absent")
    ok("report", "run", "--images", "test0003", "test0007")
    assert {"test-test0003", "test-test0007", "loss-curves", "confusion-train", "confusion-val"} <= {
        path.stem for path in tmp_path.glob("run/report/*.png")
    }
    quiet = (
        "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking "
        "--disable-component-update --disable-sync"
    )
    command = [
        browser,
        *quiet.split(),
        *["--no-sandbox"] * (os.geteuid() == 0),
        f"--user-data-dir={tmp_path}/profile",
        "--dump-dom",
    ]
    page = subprocess.run(
        [*command, (tmp_path / "run/report.html").as_uri()], capture_output=True, text=True, check=True
    ).stdout
    assert "<title>run: detector report</title>" in page
    assert "<script" not in page
    assert "&lt;script&gt;" in page
    assert "20 test images" in page
    assert all(source.startswith("data:") for source in re.findall('(?:src|href)="([^"]*)', page))


def test_tab_completion():
    script = (
        ok("completion", "bash").out
        + '\nCOMP_WORDS=(detector sweep --unf); COMP_CWORD=2; _detector; echo "${COMPREPLY[@]}"'
    )
    assert subprocess.run(["bash", "-c", script], capture_output=True, text=True, check=True).stdout == "--unfreeze\n"
