"""Writing a set in one format, and reading it back from any."""

import json
import os
import tempfile
from contextlib import chdir
from pathlib import Path

import pytest
from formats import boxes, coco_json, pictures, read, voc_xml, write
from helpers import ok, refused
from hypothesis import given
from hypothesis import strategies as st

from detector.data.convert import convert

CORNERS = st.tuples(*[st.integers(0, 30)] * 2, *[st.integers(40, 80)] * 2)
OBJECTS = st.lists(
    st.builds(lambda name, box: (name, *box), st.sampled_from(["car/van", "a, b", "é"]), CORNERS),
    max_size=2,
    unique=True,
)
# Every image's split, camera and name, with its objects. Names repeat.
SETS = st.dictionaries(
    st.tuples(
        st.sampled_from(["train", "val", "test"]), st.sampled_from(["cam0", "cam1", "night"]), st.sampled_from("12")
    ),
    OBJECTS,
    min_size=2,
    max_size=6,
).filter(lambda images: any(images.values()))
FORMATS = st.sampled_from(["voc", "yolo", "labelme", "coco", "csv", "cvat"])
# Where the images lie, and where the files for single images do.
LAYOUTS = st.sampled_from(
    [
        ("{split}/{camera}", "{split}/{camera}"),
        ("images/{split}/{camera}", "labels/{split}/{camera}"),
        ("{split}/JPEGImages/{camera}", "{split}/Annotations/{camera}"),
        ("export/{camera}/{split}_images", "export/{camera}/{split}_labels"),
    ]
)


def write_set(images, kind, layout):
    """Returns each image's path with its split and objects."""
    classes, tables, expected = ["car/van", "a, b", "é"], {}, {}
    for (split, camera, name), objects in images.items():
        image, label = (f"{folder.format(split=split, camera=camera)}/{name}" for folder in layout)
        pictures(image := f"{image}.png")
        expected[image] = (split, objects)
        tables.setdefault(split, {})[image] = objects
        if kind == "voc":
            write({f"{label}.xml": voc_xml(*((each, (x + 1, y + 1, *rest)) for each, x, y, *rest in objects))})
        elif kind == "yolo":
            rows = [
                f"{classes.index(each)} {(x0 + x1) / 200} {(y0 + y1) / 160} {(x1 - x0) / 100} {(y1 - y0) / 80}"
                for each, x0, y0, x1, y1 in objects
            ]
            write({f"{label}.txt": "\n".join(rows), "data.yaml": f"names: {classes}"})
        elif kind == "labelme":
            shapes = [
                {"label": each, "points": [box[:2], box[2:]], "shape_type": "rectangle"} for each, *box in objects
            ]
            write({f"{label}.json": json.dumps({"shapes": shapes, "imagePath": f"{name}.png"})})
    for split, table in tables.items():
        if kind == "coco":
            write({f"{split}.json": coco_json(table)})
        elif kind == "csv":
            rows = [[image, *each] for image, objects in table.items() for each in objects or [[""] * 5]]
            lines = [",".join(f'"{cell}"' for cell in row) for row in rows]
            write({f"{split}.csv": "\n".join(["file,class,x1,y1,x2,y2", *lines])})
        elif kind == "cvat":
            box = '<box label="{}" xtl="{}" ytl="{}" xbr="{}" ybr="{}"/>'
            entries = [
                f'<image name="{image}">{"".join(box.format(*each) for each in objects)}</image>'
                for image, objects in table.items()
            ]
            write({f"{split}.xml": f"<annotations>{''.join(entries)}</annotations>"})
    return expected


def found(dataset):
    return {
        image: (split, objects) for split in dataset.splits for image, objects in boxes(dataset, split).items() if image
    }


def by_content(images):
    return sorted((Path(image).read_bytes(), *rest) for image, rest in images.items())


@given(SETS, FORMATS, LAYOUTS, st.sampled_from(["coco", "yolo", "voc"]))
def test_a_set_reads_back_the_same_in_any_format_and_layout(images, kind, layout, to):
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        expected = write_set(images, kind, layout)
        dataset = read(".")
        assert found(dataset) == expected
        convert(dataset, to, Path("converted"))
        assert by_content(found(read("converted"))) == by_content(expected)
        assert found(read(".")) == expected


@given(SETS, FORMATS, LAYOUTS)
def test_deleting_any_one_image_moves_no_box(images, kind, layout):
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        expected = write_set(images, kind, layout)
        for image in expected:
            os.rename(image, ".away")
            assert found(read(".")) == {other: each for other, each in expected.items() if other != image}
            os.rename(".away", image)


@pytest.mark.parametrize("to", ["coco", "yolo", "voc"])
def test_odd_names_survive(to):
    latin = os.fsdecode(b"set/caf\xe9")
    pictures(f"{latin}.png", "set/b.jpg.png")
    write(
        {
            f"{latin}.txt": "0 .3 .5 .4 .5\n1 .3 .5 .4 .5",
            "set/b.jpg.txt": "2 .3 .5 .4 .5",
            "set/classes.txt": "CO\nCo\nno",
        }
    )
    assert "Files: 5 used" in ok("inspect", "--data", "set", "--list").out
    assert "renamed" in ok("convert", "--data", "set", "--to", to, "--out", "out").err
    assert by_content(found(read("out"))) == by_content(found(read("set")))


def test_what_a_format_cannot_hold_is_told():
    pictures("set/a.png")
    write({"set/all.json": coco_json({"a.png": [("cat", 1, 1, 9, 9)]}).replace('"bbox"', '"iscrowd": 1, "bbox"')})
    told = ok("convert", "--data", "set", "--to", "yolo", "--out", "out", "--json").json()["notes"]
    assert told == ["yolo cannot hold crowds, so these are left out: 1"]
    assert boxes(read("out")) == {"out/images/train/a.png": []}


def test_only_unchanged_files_of_an_earlier_conversion_are_replaced():
    pictures("set/a.png")
    write({"set/a.xml": voc_xml(("cat", (1, 1, 9, 9))), "mine/data.yaml": "mine"})
    assert "data.yaml is not from detector" in refused("convert", "--data", "set", "--to", "yolo", "--out", "mine")
    assert os.listdir("mine") == ["data.yaml"]
    assert "holds the data itself" in refused("convert", "--data", "set", "--to", "yolo", "--out", "set")
    for to in ("coco", "yolo"):
        ok("convert", "--data", "set", "--to", to, "--out", "out")
        assert read("out").format == to
    write({"out/labels/train/a.txt": "corrected"})
    assert "a.txt was changed" in refused("convert", "--data", "set", "--to", "yolo", "--out", "out")
