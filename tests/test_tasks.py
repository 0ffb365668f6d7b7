"""The four tasks and the classic recipes."""

import json
import os
import re
from pathlib import Path

import numpy as np
import pytest
import torch
from formats import read
from helpers import TINY, assert_same_up_to_rounding, cli, metrics, ok, plain_iou, refused

from detector.data.images import read_image
from detector.data.proposals import selective_search
from detector.tasks.model import Model

TASKS = {
    "grid": (("--task", "grid"), "voc07_map", 0.7),
    "localize": (("--task", "localize", "--classes", "circle"), "mean_iou", 0.5),
    "multilabel": (("--task", "multilabel"), "map", 0.9),
    "gumbel": (("--task", "multilabel", "--loss", "gumbel"), "map", 0.9),
}


@pytest.mark.parametrize("name", TASKS)
def test_each_task_learns_scores_and_predicts(shapes, name):
    flags, metric, least = TASKS[name]
    ok("train", "--data", shapes, *TINY, *flags, "--image-size", 128, "--epochs", 15, "--out", "run")
    assert cli("evaluate", "run", "--json").json()[metric] > least
    rows = cli("predict", "run", shapes / "JPEGImages/test0001.jpg", "--min-score", 0, "--json").json()
    assert set(rows[0]) == {"image", "label", "score"} | (set() if "multilabel" in flags else {"box"})


@pytest.mark.parametrize("name", ["localize", "gumbel"])
def test_each_task_is_the_same_under_ddp(shapes, name):
    for procs in (1, 2):
        ok("train", "--data", shapes, *TINY, *TASKS[name][0], "--procs", procs, "--out", procs)
    assert_same_up_to_rounding("1", "2")


@pytest.fixture(scope="module")
def course(shapes, tmp_path_factory):
    """Both editions of the course's format, with selective-search regions."""
    pytest.importorskip("cv2")
    folder, dataset = tmp_path_factory.mktemp("course") / "new", read(shapes)
    for split, name in (("train", "train"), ("val", "valid"), ("test", "test")):
        (folder / name).mkdir(parents=True)
        records, entries = dataset.splits[split], {}
        for index, path in enumerate(records.paths.tolist()[:16]):
            os.symlink(path, folder / name / f"{index}.png")
            objects = records.objects.of_image(index)
            truth = [
                {"bbox": box, "class": label + 2}
                for box, label in zip(objects.xyxy.tolist(), objects.label.tolist(), strict=True)
            ]
            boxes, regions = selective_search(read_image(path), records.sizes[index])[:40].tolist(), []
            for box in boxes:
                near = [each for each in truth if plain_iou(box, each["bbox"]) >= 0.5] or [
                    {"bbox": [0, 0, 0, 0], "class": 0}
                ]
                regions.append({"bbox": box, "gt_bbox": near[0]["bbox"], "class": near[0]["class"]})
            entries[f"{index}.png"] = {"candidate_bboxes": boxes, "gt_bboxes": truth} if split == "test" else regions
        text = json.dumps(entries)
        (folder / f"{name}.json").write_text(text)
        (folder.parent / "old").mkdir(exist_ok=True)
        (folder.parent / "old" / name).symlink_to(folder / name)
        older = (
            text.replace("gt_bboxes", "ground_truth_regions")
            .replace("gt_bbox", "correct_bbox")
            .replace("candidate_bboxes", "candidate_regions")
        )
        (folder.parent / "old" / f"{name}.json").write_text(older)
    return folder


def test_both_editions_of_the_course_format_read_the_same(course):
    new, old = read(course), read(course.parent / "old")
    assert (new.format, new.classes) == ("course", ("bicycle", "car", "motorbike", "person"))
    assert {name: each.digest() for name, each in new.splits.items()} == {
        name: each.digest() for name, each in old.splits.items()
    }
    assert Path(new.splits["val"].paths[0]).parent.name == "valid"


@pytest.mark.parametrize(
    "more", [(), ("--pooling", "none", "--hidden-layers", 1), ("--features", "roi", "--image-size", 128)]
)
def test_classic_rcnn(course, more):
    ok("train", "--recipe", "classic-rcnn", "--data", course, *TINY, "--epochs", 25, *more, "--out", "run")
    result = cli("evaluate", "run", "--json").json()
    assert result["image_map_at_10"] > 0.4
    assert result["proposal_recall"] > 0.6
    assert cli("predict", "run", course / "test/1.png", "--min-score", 0, "--json").json()


def test_a_box_weight_of_zero_trains_the_classifier_alone(course):
    ok("train", "--recipe", "classic-rcnn", "--data", course, *TINY, "--box-weight", 0, "--out", "run")
    task = Model.load("run").task
    assert not any(each.any() for name, each in task.refiner.named_parameters() if name.endswith("bias"))
    assert all(each.any() for each in task.classifier.parameters())


def test_selective_search_is_stored_and_a_file_can_stand_in(shapes, tmp_path):
    pytest.importorskip("cv2")
    common = ("train", "--data", shapes, *TINY, "--debug", "--cache", "cache")
    ok(*common, "--proposals", "selective-search", "--out", "searched")
    assert len(list(tmp_path.glob("cache/selective-search-1/*"))) == 32
    assert metrics("searched")["proposal_recall"] > 0.8
    Path("boxes.json").write_text(json.dumps({path.name: [[0, 0, 5, 5]] for path in shapes.glob("JPEGImages/*")}))
    ok(*common, "--proposals", "boxes.json", "--out", "given")
    assert metrics("given")["proposal_recall"] == 0


def test_the_courses_checker_file():
    found = [(1, 0.9, [0, 0, 10, 10]), (1, 0.8, [0, 0, 10, 9]), (2, 0.7, [20, 20, 30, 30]), (0, 0.99, [0, 0, 5, 5])]
    true = [(1, [0, 0, 10, 10]), (2, [20, 20, 30, 31]), (2, [50, 50, 60, 60])]
    content = {
        "region_predictions": [{"class": label, "a": score, "rectangle": box} for label, score, box in reversed(found)],
        "gt_detections": [{"class": label, "rectangle": box} for label, box in true],
    }
    Path("one.json").write_text(json.dumps(content))
    result = cli("evaluate", "--detections", "one.json", "--json").json()
    assert result["image_map_at_10"] == pytest.approx((1 + 2 / 3) / 3)
    assert [[each["a"] for each in result[key]] for key in ("correct", "wrong")] == [[0.9, 0.7], [0.8]]
    assert result["missed"] == [{"class": 2, "rectangle": [50, 50, 60, 60]}]
    assert re.search(r"missed +2 +\[50, 50, 60, 60\]", ok("evaluate", "--detections", "one.json").out)


@pytest.mark.parametrize(
    ("flags", "shapes_after_rows"),
    [
        (("--recipe", "classic-localize", "--classes", "circle"), {"features": (960,), "labels": (), "boxes": (4,)}),
        (
            ("--recipe", "classic-localize", "--classes", "circle", "--pooling", "none", "--feature-maps", 1),
            {"features": (960, 7, 7)},
        ),
        (("--recipe", "classic-multilabel"), {"features": (512,), "labels": (3,)}),
        (("--recipe", "classic-grid"), {"features": (960, 7, 7)}),
    ],
)
def test_features_make_a_tensor_dataset(shapes, flags, shapes_after_rows):
    ok("features", "--data", shapes, *flags, "--split", "val", "--out", "features.pt")
    saved = torch.load("features.pt")
    assert {name: saved[name].shape[1:] for name in shapes_after_rows} == shapes_after_rows
    assert len(torch.utils.data.TensorDataset(*filter(torch.is_tensor, saved.values()))) == len(saved["paths"])
    if "circle" in flags:
        assert 0 <= saved["boxes"].min() <= saved["boxes"].max() <= 1
        assert torch.equal(saved["boxes"].any(1), saved["labels"] > 0)


@pytest.mark.parametrize("recipe", ["fast", "classic-grid", "classic-localize", "classic-multilabel"])
def test_recipes_run(shapes, recipe):
    ok("train", "--recipe", recipe, "--data", shapes, "--classes", "square", "--debug", "--out", "run")
    assert np.isfinite(metrics("run")["last_loss"])


def test_localize_needs_one_class(shapes):
    assert "--classes" in refused("train", "--data", shapes, *TINY, "--task", "localize")
