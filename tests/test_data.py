"""People's own data, as they have it."""

import functools
import hashlib
import http.server
import re
import shutil
import tarfile
import tempfile
import threading
from pathlib import Path

import numpy as np
import pytest
from formats import read, voc_xml, write_coco, write_yolo
from helpers import TINY, cli, ok, refused
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageOps
from torchvision.datasets.voc import DATASET_YEAR_DICT

from detector.data.images import read_image
from detector.data.splits import training_splits


def contents(dataset):
    def image(records, index):
        objects = records.objects.of_image(index)
        return records.sizes[index].tolist(), [dataset.classes[label] for label in objects.label], objects.xyxy.tolist()

    splits = {name: records for name, records in dataset.splits.items() if name != "trainval"}
    return {
        split: {name: image(each, index) for index, name in enumerate(each.ids.tolist())}
        for split, each in splits.items()
    }


def one_image(folder, xml, name="a.jpg", size=(100, 80)):
    Path(folder).mkdir(parents=True, exist_ok=True)
    Image.new("RGB", size).save(Path(folder, name), "PNG")
    Path(folder, name).with_suffix(".xml").write_bytes(xml.encode() if isinstance(xml, str) else xml)
    return folder


def test_voc_mini_is_the_same_in_every_format(real_data):
    voc = read(real_data / "voc-mini")
    assert [len(voc.splits[name]) for name in ("train", "val", "test")] == [800, 200, 400]
    for other in (write_coco(voc, "coco"), write_coco(voc, "split", official=False), write_yolo(voc, "yolo")):
        assert read(other).classes == voc.classes
        assert contents(read(other)) == contents(voc)


def test_one_model_scores_the_same_in_every_format(shapes, trained):
    folders = (shapes, write_coco(read(shapes), "coco"), write_yolo(read(shapes), "yolo") / "data.yaml")
    results = [cli("evaluate", trained, "--data", folder, "--json").json() for folder in folders]
    assert results[0] == results[1] == results[2]


def test_bccds_two_boxes_with_no_area_are_left_out_and_counted(real_data):
    found = cli("inspect", "--data", real_data / "bccd", "--json").json()
    assert (found["format"], found["classes"]) == ("voc", ["Platelets", "RBC", "WBC"])
    assert sum("1 box with no area" in problem["message"] for problem in found["problems"]) == 2


@given(
    st.lists(
        st.tuples(
            st.sampled_from(["cat", "big dog", "café", "a<b"]), *[st.integers(1, 40)] * 2, *[st.integers(41, 80)] * 2
        ),
        min_size=1,
        unique=True,
    ),
    st.integers(0, 3),
)
def test_voc_boxes_are_converted_once_however_the_file_was_saved(rows, saving):
    xml = voc_xml(*((name.replace("<", "&lt;"), box) for name, *box in rows))
    xml = [
        xml,
        "\ufeff" + xml.replace("\n", "\r\n"),
        re.sub(r"(\d+)<", r" \1.0 <", xml),
        "\n" + re.sub(r"<(/?\w+)>", lambda tag: tag[0].upper(), xml),
    ][saving]
    with tempfile.TemporaryDirectory() as folder:
        expected = ([100, 80], [row[0] for row in rows], [[x0 - 1, y0 - 1, x1, y1] for _, x0, y0, x1, y1 in rows])
        assert contents(read(one_image(folder, xml, "a.JPG"))) == {"train": {"a": expected}}


def test_sibling_folders_links_and_split_names(shapes, tmp_path):
    for split, name in (("train", "Training"), ("val", "validation")):
        for kind, folder, suffix in (("JPEGImages", "pics", "jpg"), ("Annotations", "marks", "xml")):
            (tmp_path / "real" / name / folder).mkdir(parents=True)
            shutil.copy(shapes / kind / f"{split}0001.{suffix}", tmp_path / "real" / name / folder / f"same.{suffix}")
    (tmp_path / "data").mkdir()
    (tmp_path / "data/linked").symlink_to(tmp_path / "real")
    (tmp_path / "data/circle").symlink_to(tmp_path / "data")
    splits = read("data").splits
    assert {name: Path(records.paths[0]).parts[-3] for name, records in splits.items()} == {
        "train": "Training",
        "val": "validation",
    }


def test_repairs_are_made_and_told():
    objects = [
        ("Car", (1, 1, 50, 50)),
        ("car ", (-5, 1, 120, 50)),
        ("car", (7, 7, 7, 30)),
        ("car", (200, 1, 220, 9)),
        ("car", (30, 30, 11, 11)),
    ]
    dataset = read(one_image("data", voc_xml(*objects)))
    assert contents(dataset)["train"]["a"][1:] == (["car"] * 3, [[0, 0, 50, 50], [0, 0, 100, 50], [10, 10, 30, 30]])
    messages = " | ".join(problem.message for problem in dataset.problems)
    assert all(
        part in messages
        for part in ("'Car' (1 in all) is taken as 'car'", "2 boxes with no area", "1 box over the image's edge")
    )


@pytest.mark.parametrize("orientation", [0, *range(1, 10)])
@pytest.mark.parametrize("drawn_on_stored", [False, True])
def test_boxes_stay_on_their_objects_in_every_orientation(orientation, drawn_on_stored):
    stored, exif = Image.new("RGB", (120, 80)), Image.Exif()
    stored.paste("white", (8, 16, 40, 32))
    exif[0x0112] = orientation
    stored.save("a.jpg", exif=exif, quality=100)
    # Where the stated size cannot tell, the rule is the upright picture.
    drawn_on = stored if drawn_on_stored and 5 <= orientation <= 8 else ImageOps.exif_transpose(Image.open("a.jpg"))
    x0, y0, x1, y1 = drawn_on.convert("L").point(lambda value: value > 127).getbbox()
    Path("a.xml").write_text(voc_xml(("thing", (x0 + 1, y0 + 1, x1, y1)), size=drawn_on.size))
    rows, columns = np.nonzero(read_image("a.jpg")[..., 0] > 127)
    assert read(".").splits["train"].objects.xyxy.tolist() == [
        [columns.min(), rows.min(), columns.max() + 1, rows.max() + 1]
    ]


@pytest.mark.parametrize(
    ("mode", "kind"),
    [
        ("L", "JPEG"),
        ("P", "PNG"),
        ("RGBA", "PNG"),
        ("LA", "PNG"),
        ("CMYK", "JPEG"),
        ("I;16", "PNG"),
        ("I;16", "TIFF"),
        ("RGB", "WEBP"),
    ],
)
def test_every_kind_of_image_gives_the_same_pixels(mode, kind):
    grey = np.kron(np.array([[0, 51], [153, 255]], np.uint8), np.ones((16, 16), np.uint8))
    image = Image.fromarray(grey.astype(np.uint16) * 257) if mode == "I;16" else Image.fromarray(grey).convert(mode)
    image.save("a.jpg", kind, quality=100) if kind in ("JPEG", "WEBP") else image.save("a.jpg", kind)
    assert np.abs(read_image("a.jpg").astype(int) - grey[..., None]).max() <= 3


def test_all_broken_files_are_named_in_one_list_before_training(own_shapes, tmp_path):
    (own_shapes / "Annotations/train0001.xml").write_text("<annotation><object>")
    (own_shapes / "Annotations/train0002.xml").write_text(voc_xml(("a", (1, 1, "1,5", 9))))
    (own_shapes / "Annotations/train0003.xml").write_text(
        '<!DOCTYPE a [<!ENTITY x SYSTEM "file:///etc/hostname">]>' + voc_xml(("&x;", (1, 1, 9, 9)))
    )
    (own_shapes / "JPEGImages/train0004.jpg").write_bytes((own_shapes / "JPEGImages/train0004.jpg").read_bytes()[:1500])
    (own_shapes / "JPEGImages/train0005.jpg").write_text("not a picture")
    (own_shapes / "JPEGImages/train0006.jpg").write_bytes(b"P5 20000 20000 255 ")
    (own_shapes / "Annotations/train0007.xml").write_bytes(b" " * (17 << 20))
    causes = ("not well-formed", "'1,5'", "entities", "truncated", "not an image", "limit of 178", "limit of 16 MiB")
    for text in (refused("train", "--data", own_shapes, *TINY), ok("inspect", "--data", own_shapes).out):
        for number, cause in enumerate(causes, 1):
            assert re.search(f"train000{number}.*{cause}", text), text
    assert not (tmp_path / "runs").exists()


@pytest.mark.parametrize("name", ["train.json", "data.yaml"])
def test_deep_nesting_is_refused(name):
    Path(name).write_text(('{"images": [], "categories": [], "x": ' if "json" in name else "names: ") + "[" * 100_000)
    assert re.search(f"{name}: .*nested too deeply", refused("train", "--data", "."))


def test_yolo_names_polygons_and_background_images():
    for name in "abc":
        Image.new("RGB", (200, 100)).save(f"{name}.png")
    Path("a.txt").write_bytes(b"\xef\xbb\xbf1 0.1 0.2 0.5 0.2 0.3 0.8\r\n\r\n0\t0.5 0.5 0.2 0.2\r\n")
    Path("b.txt").write_text("")
    expected = {
        "a": ([200, 100], ["01", "no"], [[20, 20, 100, 80], [80, 40, 120, 60]]),
        "b": ([200, 100], [], []),
        "c": ([200, 100], [], []),
    }
    Path("classes.txt").write_text("no\n01\n")
    assert contents(read(".")) == {"train": expected}
    Path("classes.txt").unlink()
    Path("set.yaml").write_text("names:\n  0: no\n  1: 01\n")
    assert contents(read(".")) == {"train": expected}
    Path("b.txt").write_text("0 50 50 20 20")
    assert "b.txt: line 1 has 50, but YOLO coordinates are fractions" in refused("train", "--data", ".")


def test_two_formats_in_one_folder_need_a_choice_and_sets_combine(own_shapes):
    write_coco(read(own_shapes), "coco")
    shutil.copytree("coco/annotations", own_shapes / "json")
    assert "--format voc" in refused("inspect", "--data", own_shapes)
    assert contents(read(own_shapes, format="coco")) == contents(read(own_shapes, format="voc"))
    both = read("coco", one_image("more", voc_xml(("Circle", (1, 1, 9, 9)), ("star", (1, 1, 9, 9)))))
    assert (both.classes, len(both.splits["train"])) == (("circle", "square", "triangle", "star"), 41)


def test_a_made_validation_split_is_stable_and_keeps_copies_together(shapes):
    Path("data").mkdir()
    for index in range(40):
        shutil.copy(shapes / f"JPEGImages/train{index % 20:04}.jpg", f"data/{index}.jpg")
        shutil.copy(shapes / f"Annotations/train{index % 20:04}.xml", f"data/{index}.xml")
    held = training_splits(read("data"), "train").val.ids.tolist()
    assert len(held) == 6
    assert len({int(name) % 20 for name in held}) == 3
    assert training_splits(read(shutil.copytree("data", "moved")), "train").val.ids.tolist() == held
    assert {
        name: each["images"] for name, each in cli("inspect", "--data", "data", "--json").json()["splits"].items()
    } == {"train": 34, "val": 6}


def test_inspect_finds_repeats_and_draws(own_shapes):
    shutil.copy(own_shapes / "JPEGImages/train0001.jpg", own_shapes / "JPEGImages/test0002.jpg")
    found = cli(
        "inspect",
        "--data",
        own_shapes,
        "--recipe",
        "classic-grid",
        "--classes",
        "circle",
        "--out",
        "pictures",
        "--json",
    ).json()
    assert [Path(problem["file"]).name for problem in found["problems"]] in (["train0001.jpg"], ["test0002.jpg"])
    assert found["grid"]["objects"] > 0
    assert {path.stem for path in Path("pictures").glob("*.png")} == {
        "samples",
        "classes",
        "box-sizes",
        "preprocessed",
        "grid",
        "targets",
    }


def test_voc_is_downloaded_once_and_checked(shapes, tmp_path, monkeypatch):
    (tmp_path / "site").mkdir()
    archive, requests = tmp_path / "site" / Path(DATASET_YEAR_DICT["2012"]["url"]).name, []
    with tarfile.open(archive, "w") as file:
        file.add(shapes, DATASET_YEAR_DICT["2012"]["base_dir"])

    class Handler(http.server.SimpleHTTPRequestHandler):
        def log_message(self, *_):
            requests.append(self.path)

    with http.server.ThreadingHTTPServer(
        ("127.0.0.1", 0), functools.partial(Handler, directory=archive.parent)
    ) as server:
        server.handle_error = lambda *_: None  # torchvision hangs up on its first request
        threading.Thread(target=server.serve_forever, daemon=True).start()
        monkeypatch.setenv("DETECTOR_VOC_MIRROR", f"http://127.0.0.1:{server.server_port}")
        assert re.search(
            "checksum is wrong.*DETECTOR_VOC_MIRROR", refused("inspect", "--data", "voc2012", "--cache", "cache")
        )
        monkeypatch.setitem(DATASET_YEAR_DICT["2012"], "md5", hashlib.md5(archive.read_bytes()).hexdigest())
        assert "circle" in ok("inspect", "--data", "voc2012", "--cache", "cache").out
        requests.clear()
        ok("inspect", "--data", "voc2012", "--cache", "cache")
        assert not requests
        server.shutdown()
    monkeypatch.setenv("DETECTOR_VOC_MIRROR", str(archive.parent))
    assert "circle" in ok("inspect", "--data", "voc2012", "--cache", "other").out


def test_our_own_output_inside_a_data_folder_is_not_data(trained, shapes):
    folder = write_yolo(read(shapes), "data")
    (folder / "data.yaml").unlink()
    (folder / "classes.txt").write_text("circle\nsquare\ntriangle\n")
    before = contents(read(folder))
    ok("train", "--data", folder, *TINY, "--out", folder / "runs/first")
    ok("predict", trained, folder / "test", "--format", "yolo", "--out", folder / "predictions")
    assert contents(read(folder)) == before
