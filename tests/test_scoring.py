"""Which images are scored, and how a results file is matched to them."""

import dataclasses
import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
from helpers import cli, metrics, ok, refused
from PIL import Image
from safetensors import safe_open
from safetensors.numpy import load_file, save_file

import detector
from detector.config.source import Source
from detector.data.dataset import open_dataset
from detector.data.splits import hold_out
from detector.inference.provenance import Fingerprints
from detector.runs.model_config import ModelConfig

CLASSES = ("bolt", "nut", "pin")


def box_of(index):
    return [4 + 12 * index, 6, 14 + 12 * index, 30]


def write_yolo(labels):
    """A box of the given class in each image, each at a place of its own. Returns the true boxes as results."""
    Path("data").mkdir()
    Path("data/data.yaml").write_text(f"train: images/train\nval: images/val\nnames: {json.dumps(CLASSES)}\n")
    rows = []
    for index, (name, label) in enumerate({**labels, "train/cam0/1.png": 2}.items()):
        image, text = Path("data/images", name), Path("data/labels", name).with_suffix(".txt")
        for path in (image, text):
            path.parent.mkdir(parents=True, exist_ok=True)
        Image.new("L", (100, 50), index).save(image)
        x0, y0, x1, y1 = box_of(index)
        text.write_text(f"{label} {(x0 + x1) / 200} {(y0 + y1) / 100} {(x1 - x0) / 100} {(y1 - y0) / 50}")
        rows.append({"file_name": str(image), "category_id": label, "bbox": [x0, y0, x1 - x0, y1 - y0], "score": 0.9})
    return rows[:-1]


def write_coco(split, ids, objects):
    """From (file name, class) pairs, with no images. Returns the true boxes as results."""
    rows = [
        {"image_id": 70 + index, "category_id": ids[name], "bbox": [5, 5, 20, 20], "score": 0.9}
        for index, (_, name) in enumerate(objects)
    ]
    content = {
        "images": [
            {"id": 70 + at, "file_name": file, "width": 40, "height": 40} for at, (file, _) in enumerate(objects)
        ],
        "categories": [{"id": number, "name": name} for name, number in ids.items()],
        "annotations": [row | {"id": at} for at, row in enumerate(rows, 1)],
    }
    Path("data").mkdir(exist_ok=True)
    Path(f"data/{split}.json").write_text(json.dumps(content))
    return rows


def scoring(rows, *flags):
    Path("found.json").write_text(json.dumps(rows))
    return "evaluate", "--detections", "found.json", "--data", "data", "--json", *flags


def ap50(rows, *flags):
    return cli(*scoring(rows, *flags)).json()["coco_ap50"]


def changed(rows, key, change):
    return [row | {key: change(row[key])} for row in rows]


def model_copy(run, path, **changes):
    """The model file, saying other things about itself."""
    with safe_open(run / "model.safetensors", "np") as file:
        description = json.loads(file.metadata()["detector"]) | changes
    save_file(load_file(run / "model.safetensors"), path, {"detector": json.dumps(description)})
    return path


def as_coco(records, names, ids):
    """A test split under sparse image ids, in the folder `coco`."""
    Path("coco/test").mkdir(parents=True)
    images = [
        {"id": 900 - 7 * at, "file_name": Path(shutil.copy(path, "coco/test")).name, "width": width, "height": height}
        for at, (path, (width, height)) in enumerate(zip(records.paths.tolist(), records.sizes.tolist(), strict=True))
    ]
    columns = (records.objects.image.tolist(), records.objects.label.tolist(), records.objects.xyxy.tolist())
    annotations = [
        {"id": at, "image_id": images[image]["id"], "category_id": ids[label], "iscrowd": 0}
        | {"bbox": [x0, y0, x1 - x0, y1 - y0], "area": (x1 - x0) * (y1 - y0)}
        for at, (image, label, (x0, y0, x1, y1)) in enumerate(zip(*columns, strict=True), 1)
    ]
    categories = [{"id": number, "name": name} for number, name in zip(ids, names, strict=True)]
    file = Path("coco/test/_annotations.coco.json")
    file.write_text(json.dumps({"info": {}, "images": images, "categories": categories, "annotations": annotations}))
    return file


@pytest.fixture
def splits(shapes, tmp_path):
    return open_dataset(Source(data=(str(shapes),)), tmp_path).splits


NAMESAKES = {"val/cam1/1.png": 0, "val/cam2/1.png": 0, "val/cam2/night/1.png": 1}


@pytest.mark.parametrize(
    "spelled",
    [str, os.path.abspath, lambda name: name[16:], lambda name: "D:\\old\\" + name[12:].replace("/", "\\")],
    ids=["relative", "absolute", "ending", "windows"],
)
def test_namesakes_are_told_apart_by_their_paths(spelled):
    assert ap50(changed(write_yolo(NAMESAKES), "file_name", spelled)) == 1


def test_a_name_that_fits_two_images_or_another_splits_is_refused():
    rows = write_yolo(NAMESAKES | {"val/cam1/2.png": 1})
    assert "'1.png' could be" in refused(*scoring(changed(rows, "file_name", os.path.basename)))
    assert "not in the val split" in refused(*scoring([rows[0] | {"file_name": "train/cam0/1.png"}]))
    assert "cannot both be" in refused(*scoring([rows[3], rows[3] | {"file_name": "cam7/2.png"}]))


def test_devkit_files_name_namesakes_by_path():
    write_yolo({"val/cam1/1.png": 0, "val/cam2/1.png": 0})
    file = Path("comp4_det_val_bolt.txt")
    file.write_text("cam1/1 0.9 5 7 14 30\ncam2/1.png 0.8 17 7 26 30\n")
    assert cli("evaluate", "--detections", file, "--data", "data", "--json").json()["coco_ap"] == 1
    file.write_text("1 0.9 5 7 14 30\n")
    assert "line 1: image '1' could be" in refused("evaluate", "--detections", file, "--data", "data")


def test_ids_are_those_of_the_scored_splits_file():
    write_coco("train", {"bolt": 1, "nut": 2}, [("a.png", "bolt"), ("b.png", "nut")])
    rows = write_coco("val", {"nut": 1, "bolt": 2}, [("cam1/1.png", "bolt"), ("cam2/1.png", "nut")])
    assert ap50(rows) == ap50([row | {"file_name": "1.png"} for row in rows]) == 1
    swapped = cli(*scoring(changed(rows, "category_id", lambda number: 3 - number))).json()
    assert "Only 0 of the 2 objects" in swapped["notes"][0]


def test_odd_results_are_read_or_named():
    rows = write_yolo({"val/a.png": 0, "val/b.png": 0})
    assert ap50([rows[0] | {"label": " bolt "}, rows[1] | {"label": "bolt"}]) == 1
    assert cli(*scoring([rows[0] | {"label": "screw"}])).json()["left_out_classes"] == ["screw"]
    assert cli(*scoring([])).json()["notes"] == ["found.json holds no detections."]
    assert "row 2: it needs a `category_id`" in refused(*scoring([rows[0], rows[1] | {"category_id": None}]))


def test_ids_from_1_against_data_from_0():
    rows = changed(write_yolo({"val/a.png": 0, "val/b.png": 1, "val/c.png": 2}), "category_id", lambda at: at + 1)
    proven = cli(*scoring(rows)).json()
    assert proven["coco_ap50"] == 1
    assert "count from 1" in proven["notes"][0]
    assert "--category-ids" in refused(*scoring(rows[:2]))
    assert ap50(rows[:2], "--category-ids", "from-1") == pytest.approx(2 / 3)
    assert ap50(rows[:2], "--category-ids", "declared") == 0


@pytest.mark.parametrize("ids", [{"bolt": 1, "nut": 2, "pin": 3}, {"bolt": 1, "nut": 5, "pin": 9}], ids=str)
def test_ids_from_0_against_data_from_1(ids):
    rows = write_coco("val", ids, [(f"{name}.png", name) for name in CLASSES])
    assert ap50([row | {"category_id": at} for at, row in enumerate(rows)]) == 1


def test_ids_from_0_against_an_export_with_a_parent_category():
    rows = write_coco("val", {"parts": 0, "bolt": 1, "nut": 2}, [("a.png", "bolt"), ("b.png", "nut")])
    assert ap50(rows) == 1
    rows = changed(rows, "category_id", lambda number: number - 1)
    assert "seem to count from 0" in refused(*scoring(rows))
    assert ap50(rows, "--category-ids", "from-0") == 1


def test_cocos_scorer_gives_exported_results_the_ap_of_evaluate(trained, splits):
    coco, cocoeval = pytest.importorskip("pycocotools.coco"), pytest.importorskip("pycocotools.cocoeval")
    names = splits["test"].classes
    truth = coco.COCO(as_coco(splits["test"], names, range(40, 0, -9)[: len(names)]))
    shown = cli("predict", trained, "--data", "coco", "--split", "test", "--format", "coco", "--out", "out", "--json")
    scorer = cocoeval.COCOeval(truth, truth.loadRes("out/coco_results.json"), "bbox")
    for step in (scorer.evaluate, scorer.accumulate, scorer.summarize):
        step()
    ours = detector.evaluate(trained, "coco")
    assert ours["coco_ap50"] > 0.3
    assert scorer.stats[:3] == pytest.approx([ours["coco_ap"], ours["coco_ap50"], ours["coco_ap75"]], abs=1e-3)
    written = json.loads(Path("out/coco_results.json").read_text())
    assert min(row["score"] for row in written) < ours["min_score"] <= min(row["score"] for row in shown.json())


@pytest.mark.parametrize("names", [("car/van", "car_van", "car van"), ("CO", "Co", "50%2F")], ids=str)
def test_odd_class_names_survive_each_format(trained, splits, names):
    model = model_copy(trained, "odd.safetensors", classes=names, class_ids=dict(zip(names, (1, 4, 9), strict=True)))
    as_coco(splits["test"][:6], names, (1, 4, 9))
    expected = {name: each["voc_ap"] for name, each in detector.evaluate(model, "coco")["per_class"].items()}
    for kind, results in (("voc", "voc"), ("coco", "coco-out/coco_results.json"), ("json", "json/predictions.json")):
        flags = ("--format", kind, "--out", results.split("/")[0], "--min-score", 0, "--no-draw")
        ok("predict", model, "--data", "coco", *flags)
        scored = cli("evaluate", "--detections", results, "--data", "coco", "--json").json()["per_class"]
        assert {name: each["voc_ap"] for name, each in scored.items()} == pytest.approx(expected, abs=1e-3)
    assert len({path.name.lower() for path in Path("voc").glob("*.txt")}) == 3
    ok("predict", model, "--data", "coco", "--format", "yolo", "--out", "yolo")
    assert Path("yolo/classes.txt").read_text().splitlines() == list(names)
    assert cli("inspect", "--data", "yolo", "--json").json()["classes"] == list(names)


def leak(data, count):
    for index in range(count):
        for folder, suffix in (("JPEGImages", "jpg"), ("Annotations", "xml")):
            shutil.copy(data / folder / f"train{index:04}.{suffix}", data / folder / f"test{index:04}.{suffix}")


def test_copies_of_training_images_are_left_out_and_every_note_is_told(trained, own_shapes):
    leak(own_shapes, 3)
    file = own_shapes / "Annotations/test0005.xml"
    stray = (
        "<object><name>star</name><bndbox><xmin>9</xmin><ymin>9</ymin><xmax>{}</xmax><ymax>40</ymax></bndbox></object>"
    )
    file.write_text(file.read_text().replace("</annotation>", stray.format(40) + stray.format(9) + "</annotation>"))
    run = Path(shutil.copytree(trained, "run"))
    model_copy(trained, run / "model.safetensors", notes=[f"<b>repair {number}" for number in range(30)])
    result = cli("evaluate", run, "--data", own_shapes, "--json").json()
    assert result["images"] == 17
    assert [Path(path).stem for path in result["left_out_images"]] == ["test0000", "test0001", "test0002"]
    assert result["left_out_classes"] == ["star"]
    text = ok("evaluate", run, "--data", own_shapes).out
    ok("report", run, "--data", own_shapes)
    page = (run / "report.html").read_text()
    for words in ("3 of the 20 test images are copies", "does not know them: star", "test0005.xml", "repair 0"):
        assert all(words in place for place in (" ".join(result["notes"]), text, page))
    assert f"And {len(result['notes']) - 10} more notes" in text
    assert "&lt;b&gt;repair 29" in page
    assert detector.evaluate(run, own_shapes, keep_copies=True)["images"] == 20


def test_the_training_split_may_be_asked_for(trained):
    result = detector.evaluate(trained, split="train")
    assert (result["images"], result["left_out_images"]) == (40, [])


def test_a_model_file_knows_its_hold_out_in_moved_and_renamed_data(trained, splits, tmp_path):
    train, val = hold_out(splits["train"])
    lists = {"train_images": Fingerprints(tmp_path).of(train), "val_images": Fingerprints(tmp_path).of(val)}
    model = model_copy(trained, "alone.safetensors", **lists)
    Path("renamed").mkdir()
    paths = [shutil.copy(path, f"renamed/{at}.jpg") for at, path in enumerate(splits["train"].paths.tolist())]
    records = dataclasses.replace(splits["train"], paths=np.array(paths))
    as_coco(records, records.classes, (1, 2, 3))
    os.rename("coco/test", "coco/train")
    rows = cli("predict", model, "--data", "coco", "--min-score", 0, "--json").json()
    assert {Path(row["image"]).read_bytes() for row in rows} == {Path(path).read_bytes() for path in val.paths}
    result = detector.evaluate(model, "coco")
    assert (result["split"], result["images"], result["left_out_images"]) == ("val", 6, [])


def test_a_model_that_lists_no_images_gets_them_from_its_run(trained, shapes, own_shapes):
    leak(own_shapes, 2)
    run = Path(shutil.copytree(trained, "run"))
    model_copy(trained, run / "model.safetensors", train_images=[], val_images=[], format_version=1)
    assert not ModelConfig.read(run / "model.safetensors").train_images
    (run / "config.toml").write_text((run / "config.toml").read_text().replace(str(shapes), "/moved/away"))
    assert detector.evaluate(run, own_shapes)["images"] == 18
    edited = own_shapes / "Annotations/train0009.xml"
    edited.write_text(edited.read_text().replace("<xmin>", "<xmin>0.", 1))
    result = detector.evaluate(run, own_shapes)
    assert result["images"] == 18
    assert "no longer reads as it did" in result["notes"][0]
    alone = detector.evaluate(shutil.copy(run / "model.safetensors", "alone.safetensors"), shapes, "val")
    assert alone["voc07_map"] == pytest.approx(metrics(trained)["voc07_map"], abs=0.01)
    assert "does not list its training images" in alone["notes"][0]


def test_the_report_shows_the_namesake_that_is_named(trained):
    write_yolo(NAMESAKES)
    Path("data/data.yaml").write_text("train: images/train\nval: images/val\nnames: [circle, square, triangle]\n")
    run = Path(shutil.copytree(trained, "run"))
    assert "could be" in refused("report", run, "--data", "data", "--images", "1")
    ok("report", run, "--data", "data", "--images", "cam1/1", "cam2/1.png")
    shown = (run / "report.html").read_text().partition("Worst mistakes")[0]
    assert [f"<b>{name}</b>" in shown for name in NAMESAKES] == [True, True, False]
    assert len(list(run.glob("report/val-val_cam*"))) == 3


@pytest.mark.parametrize("name", ["stack.tif", "film.gif"])
def test_frames_are_never_dropped_in_silence(trained, name):
    Image.new("L", (64, 64)).save(name, save_all=True, append_images=[Image.new("L", (64, 64), 200)])
    assert f"{name}: it has 2 frames" in refused("predict", trained, name, "--threads", 1)
    with pytest.raises(detector.UserError, match="2 frames"), Image.open(name) as picture:
        detector.Detector.load(trained).predict(picture)


def test_file_names_that_are_not_utf_8(trained, own_shapes):
    name, out = os.fsdecode(b"caf\xe9"), os.fsdecode(b"r\xe9sultats")
    for folder, suffix in (("JPEGImages", "jpg"), ("Annotations", "xml")):
        Path("data", folder).mkdir(parents=True)
        shutil.copy(own_shapes / folder / f"test0001.{suffix}", f"data/{folder}/{name}.{suffix}")
    assert "caf%E9.jpg" in ok("predict", trained, "data").out
    expected = detector.evaluate(trained, "data")["voc_map"]
    for kind, results in (("json", "predictions.json"), ("coco", "coco_results.json"), ("voc", "")):
        ok("predict", trained, "--data", "data", "--format", kind, "--out", out, "--min-score", 0)
        scored = cli("evaluate", "--detections", Path(out, results), "--data", "data", "--json").json()
        assert scored["voc_map"] == pytest.approx(expected)
    ok("report", shutil.copytree(trained, "run"), "--data", "data", "--images", name)
    assert "<b>caf%E9</b>" in Path("run/report.html").read_text()
