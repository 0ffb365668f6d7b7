"""What labelling tools write: boxes, classes and images."""

import cProfile
import json
import os
from pathlib import Path

import pytest
from formats import boxes, coco_json, errors, notes, pictures, read, voc_xml, write
from helpers import cli, refused

from detector.config.source import Source
from detector.data.training import training_data
from detector.utils.errors import UserError

BOX = ("cat", 10, 20, 50, 60)  # in a picture of 100 x 80
ROW = "0 0.3 0.5 0.4 0.5"
XML = voc_xml(("cat", (11, 21, 50, 60)))


def yolo(*rows, description="names: [cat]"):
    pictures(*(f"{index}.png" for index in range(len(rows))))
    write({"data.yaml": description} | {f"{index}.txt": row for index, row in enumerate(rows)})


@pytest.mark.parametrize(
    "row",
    [
        f"{ROW} 17",  # a track id
        f"{ROW} 0.93 17",  # a score and a track id
        f"{ROW} 17 0.93",
        f"{ROW} 0.93 17\n{ROW} 0.93",  # not yet tracked
        f"# a comment\n{ROW}",
        f"{ROW} 0.2 0.4 2 0.4 0.6 1",  # keypoints
        f"{ROW} 0.2 0.4 2 0.4 0.6 1\n{ROW} 0.2 0.4 2",
        f"{ROW} 0.2 0.4 2 0 0 0 0.4 0.6 1",
        f"{ROW}\n{ROW}",
        "0 0.3 0.25 0.5 0.5 0.3 0.75 0.1 0.5",  # an oriented box
        "0 0.3 0.25 0.5 0.5 0.3 0.75 0.1 0.5 17",
        "0 0.1 0.25 0.5 0.25 0.3 0.75",
    ],
)
def test_each_kind_of_yolo_row_gives_its_box(row):
    yolo(row, row)
    assert boxes(read(".")) == {"0.png": [BOX], "1.png": [BOX]}


def test_keypoints_without_visibility_need_a_declaration():
    yolo(*[f"{ROW} 0.2 0.4 0.4 0.6 0.3 0.3"] * 2)
    assert "--yolo-rows boxes" in refused("inspect", "--data", ".")
    assert boxes(read(".", yolo_rows="boxes"))["0.png"] == [BOX]
    assert boxes(read(".", yolo_rows="polygons"))["0.png"] == [("cat", 20, 24, 40, 48)]
    write({"data.yaml": "names: [cat]\nkpt_shape: [3, 2]"})
    assert boxes(read("."))["0.png"] == [BOX]


def test_many_rows_that_all_start_with_a_box_are_asked_about():
    yolo("\n".join([f"{ROW} 0.05 0.4 0.4 0.9 0.7 0.3"] * 20))
    assert "--yolo-rows boxes" in refused("inspect", "--data", ".")


def test_yolo_numbers_belong_to_the_nearest_list_of_classes():
    pictures("train/a.png", "val/a.png")
    write({"train/a.txt": ROW, "train/classes.txt": "cat\ndog", "val/a.txt": ROW, "val/classes.txt": "dog\ncat"})
    dataset = read(".")
    assert (boxes(dataset), boxes(dataset, "val")) == ({"train/a.png": [BOX]}, {"val/a.png": [("dog", *BOX[1:])]})
    write({"val/classes.txt": "dog\n\ncat\nowl"})
    assert "the line after 'dog' is empty" in refused("inspect", "--data", ".")


def test_an_angle_after_a_yolo_box_is_not_dropped():
    yolo(f"{ROW} 1.57")
    assert "If it is an angle" in refused("inspect", "--data", ".")


def test_a_label_studio_export_is_yolo():
    pictures("images/a.png")
    write({"labels/a.txt": ROW, "classes.txt": "cat", "notes.json": '{"categories": [{"id": 0, "name": "cat"}]}'})
    assert boxes(read(".")) == {"images/a.png": [BOX]}


def test_cvats_rotation_turns_the_box_in_each_of_its_formats():
    pictures("a.png")
    coco = json.loads(coco_json({"a.png": [("cat", 10, 36, 50, 44)]}))
    coco["annotations"][0]["attributes"] = {"rotation": 90.0}
    attribute = "<attributes><attribute><name>rotation</name><value>270</value></attribute></attributes></object>"
    shape = '<box label="cat" xtl="10" ytl="36" xbr="50" ybr="44" rotation="90"/>'
    write(
        {
            "coco.json": json.dumps(coco),
            "a.xml": voc_xml(("cat", (11, 37, 50, 44))).replace("</object>", attribute),
            "annotations.xml": f'<annotations><image name="a.png">{shape}</image></annotations>',
        }
    )
    for name in ("coco", "voc", "cvat"):
        assert boxes(read(".", format=name)) == {"a.png": [("cat", 26, 20, 34, 60)]}


def test_cvat_shapes_subsets_and_tracks():
    pictures("set/images/Train/a.png", "set/images/Test/a.png", "video/images/frame_000003.PNG")
    shapes = (
        '<polygon label="CO" points="10,20;50,30;20,60"/><ellipse label="Co" cx="30" cy="40" rx="20" ry="5" '
        'rotation="90"/><mask label="CO" left="1" top="2" width="3" height="4"/><points label="CO" points="1,1"/>'
    )
    labels = "<meta><task><labels><label><name>CO</name></label><label><name>Co</name></label></labels></task></meta>"
    track = '<box frame="{}" outside="{}" xtl="10" ytl="20" xbr="50" ybr="60"/>'
    write(
        {
            "set/annotations.xml": f'<annotations>{labels}<image name="a.png" subset="Train">{shapes}</image>'
            '<image name="a.png" subset="Test"/></annotations>',
            "video/annotations.xml": f'<annotations><track label="cat">{track.format(3, 0)}{track.format(4, 1)}</track>'
            "</annotations>",
        }
    )
    dataset = read("set")
    assert boxes(dataset, "train") == {
        "set/images/Train/a.png": [("CO", 10, 20, 50, 60), ("Co", 25, 20, 35, 60), ("CO", 1, 2, 4, 6)]
    }
    assert boxes(dataset, "test") == {"set/images/Test/a.png": []}
    assert "points, with no area" in notes(dataset)
    assert boxes(read("video")) == {"video/images/frame_000003.PNG": [BOX]}


def test_labelme_shapes_and_image_paths():
    def shape(kind, *points, group=None):
        return {"label": "cat", "shape_type": kind, "points": points, "group_id": group}

    shapes = [
        shape("rectangle", (50, 20), (10, 60)),
        shape("circle", (30, 40), (33, 44)),
        shape("polygon", (1, 1), (9, 1), (5, 5), group=1),
        shape("polygon", (20, 1), (30, 1), (25, 9), group=1),
        shape("point", (3, 3)),
    ]
    pictures("photos/b.png", "marks/a.png")
    write({"marks/a.json": json.dumps({"shapes": shapes, "imagePath": "..\\photos\\b.png", "imageData": None})})
    assert boxes(read(".")) == {"photos/b.png": [BOX, ("cat", 25, 35, 35, 45), ("cat", 1, 1, 30, 9)]}


@pytest.mark.parametrize(
    "table",
    [
        "filename,width,height,class,xmin,ymin,xmax,ymax\na.png,100,80,cat,10,20,50,60\nb.png,100,80,,,,,\n",
        "b.png,,,,,\na.png,10,20,50,60,cat\n",
        '"image","xmin","ymin","xmax","ymax","label"\r\n"a.png",10.0,20,50,60,"cat"\r\nb.png\r\n',
        "\ufeffMy boxes\n\nFile Name;Label;X_min;X_max;Y_min;Y_max\na.png;cat;10;50;20;60\n;;;;;\nb.png;;;;;",
        "label_name,bbox_x,bbox_y,bbox_width,bbox_height,image_name\ncat,10,20,40,40,a.png\n,,,,,b.png",
        "sep=,\nb.png,,,,,,\na.png,1e1,20,50,60,cat,\n",
        "name,label,x0,y0,x1,y1\na.png,cat,10,20,50,60\nb.png",
        pytest.param("\n" * 300 + "a.png,10,20,50,60,cat\nb.png", id="Roboflow's empty lines"),
        "cat,10,20,40,40,a.png,100,80\n,,,,,b.png,100,80",
        "ImageID,LabelName,XMin,XMax,YMin,YMax\na,cat,0.1,0.5,0.25,0.75\nb,,,,,",
    ],
)
def test_each_kind_of_table(table):
    pictures("a.png", "b.png")
    write({"boxes.csv": table, "results.csv": "epoch,loss\n1,0.5"})
    assert boxes(read(".")) == boxes(read("boxes.csv")) == {"a.png": [BOX], "b.png": []}


def test_a_table_with_unknown_headings_is_not_taken_for_corners():
    pictures("a.png")
    write({"boxes.csv": "image,x,y,w,h,label\na.png,10,20,40,40,cat"})
    assert "its headings do not say" in errors(read("."))


def test_roboflows_empty_lines_are_its_images_with_no_object():
    pictures("train/a.png", "train/b.png", "valid/c.png", "valid/d.png")
    write({"train/_annotations.csv": "\na.png,10,20,50,60,cat", "valid/_annotations.csv": "\n"})
    assert boxes(read(".")) == {"train/a.png": [BOX], "train/b.png": []}
    assert boxes(read("."), "val") == {"valid/c.png": [], "valid/d.png": []}


def test_a_broken_row_is_named_by_its_line():
    pictures("a.png")
    write({"boxes.csv": "image;class;x1;y1;x2;y2\na.png;cat;10,5;20;50;60"})
    assert "line 2: xmin is '10,5'" in errors(read("."))


def test_corners_given_as_coco_sizes_are_asked_about():
    pictures("a.png", "b.png")
    write({"all.json": coco_json({name: [("cat", 40, 30, 130, 100)] for name in ("a.png", "b.png")})})
    assert "--coco-boxes corners" in refused("inspect", "--data", ".")
    assert boxes(read(".", coco_boxes="corners"))["a.png"] == [("cat", 40, 30, 90, 70)]
    assert boxes(read(".", coco_boxes="sizes"))["a.png"] == [("cat", 40, 30, 100, 80)]
    write({"all.json": Path("all.json").read_text().replace('"bbox"', '"bbox_mode": 0, "bbox"')})
    assert boxes(read("."))["a.png"] == [("cat", 40, 30, 90, 70)]


def test_an_image_resized_after_labelling_is_asked_about():
    pictures("a.png")
    write({"a.xml": voc_xml(("cat", (21, 41, 100, 120)), size=(200, 160))})
    assert "--resized scale" in errors(read("."))
    assert boxes(read(".", resized="scale")) == {"a.png": [BOX]}
    assert boxes(read(".", resized="keep")) == {"a.png": [("cat", 20, 40, 100, 80)]}
    write({"a.xml": voc_xml(("cat", (11, 21, 50, 60)), size=(32, 32))})  # the boxes prove the stated size wrong
    assert boxes(read(".")) == {"a.png": [BOX]}


def test_boxes_that_mostly_miss_their_images_are_refused():
    pictures("a.png")
    write({"a.xml": voc_xml(*(("cat", (left, 1, 300, 200)) for left in range(1, 5)))})
    assert "4 of the data's 4 boxes" in refused("inspect", "--data", ".")


def test_classes_that_one_file_declares_stay_apart_and_ids_stay_with_their_file():
    pictures("train/a.png", "val/a.png")
    write(
        {
            "train.json": coco_json({"a.png": [("Co", *BOX[1:]), BOX]}, {1: "Co", 2: "cat"}),
            "val.json": coco_json(
                {"a.png": [("CO", *BOX[1:]), ("Cat", *BOX[1:])]}, {0: "all", 1: "Cat", 5: "CO", 6: "Co"}
            ),
        }
    )
    dataset = read(".")
    assert dataset.classes == ("Co", "cat", "CO")
    assert boxes(dataset, "val") == {"val/a.png": [("CO", *BOX[1:]), BOX]}
    assert dataset.category_ids == {"train": {"Co": 1, "cat": 2}, "val": {"all": 0, "cat": 1, "CO": 5, "Co": 6}}


def test_a_parent_category_does_not_lend_its_id_to_its_namesake():
    pictures("a.png")
    write({"all.json": coco_json({"a.png": [BOX]}, {0: "cat", 1: "cat"})})
    assert read(".").category_ids == {"train": {"cat": 1}}


@pytest.mark.parametrize(
    "mask", ["masks/a.png", "SegmentationClass/a.png", "annotations/panoptic_train/a.png", "labels/a.png"]
)
def test_a_mask_never_stands_in_for_a_missing_photograph(mask):
    pictures("photos/a.jpg", mask)
    write({"annotations/a.xml": XML, "annotations/all.json": coco_json({"a.jpg": [BOX]})})
    assert boxes(read(".", format="voc")) == boxes(read(".", format="coco")) == {"photos/a.jpg": [BOX]}
    os.remove("photos/a.jpg")
    assert "is missing" in errors(read(".", format="voc"))
    assert "is missing" in errors(read(".", format="coco"))


def test_masks_with_the_photographs_own_names_are_passed_over():
    pictures("coco/train_images/a.jpg", "coco/train_masks/a.jpg", "yolo/images/a.jpg", "yolo/labels/a.png")
    write({"coco/all.json": coco_json({"a.jpg": [BOX]}), "yolo/labels/a.txt": ROW, "yolo/classes.txt": "cat"})
    assert boxes(read("coco")) == {"coco/train_images/a.jpg": [BOX]}
    assert boxes(read("yolo")) == {"yolo/images/a.jpg": [BOX]}


@pytest.mark.parametrize(("here", "gone"), [("cam0", "cam1"), ("day", "night")])
def test_an_unlabelled_namesake_never_stands_in(here, gone):
    pictures(f"{here}/1.png", f"{here}/2.png")
    write({f"{here}/2.xml": XML, f"{gone}/1.xml": XML})
    write({"all.json": coco_json({f"{here}/2.png": [], f"{gone}/1.png": [BOX]})})
    assert f"{gone}/1.xml: image '1' is missing" in errors(read(".", format="voc"))
    assert f"image '{gone}/1.png' is missing" in errors(read(".", format="coco"))


def test_repeated_names_are_found_with_no_more_work_than_unique_ones():
    def calls(folder, step):
        names = [f"video{video}/{video * step + frame}.png" for video in range(100) for frame in range(2)]
        pictures(*(f"{folder}/{name}" for name in names))
        write({f"{folder}/all.json": coco_json({f"C:/old/{name}": [BOX] for name in names})})
        with cProfile.Profile() as profile:
            assert len(read(folder).splits["train"]) == len(names)
        return sum(entry.callcount for entry in profile.getstats())

    assert calls("repeated", 0) < 1.5 * calls("unique", 2)


def test_paths_from_another_computer_and_other_extensions_are_found():
    pictures("shots/cam0/1.png", "shots/cam1/1.png")
    write({"all.json": coco_json({"C:\\work\\cam0\\1.jpg": [], "C:\\work\\cam1\\1.jpg": [BOX]})})
    assert boxes(read(".")) == {"shots/cam0/1.png": [], "shots/cam1/1.png": [BOX]}


def test_filename_is_followed_unless_its_image_is_anothers():
    pictures("photo.png")
    write({"1.xml": voc_xml(("cat", (11, 21, 50, 60)), filename="photo.png")})
    assert boxes(read(".")) == {"photo.png": [BOX]}
    write({"photo.xml": voc_xml(filename="photo.png")})
    assert "1.xml: image '1' is missing" in errors(read("."))


def test_skip_broken_leaves_out_and_lists_each_broken_file(tmp_path):
    pictures(*(f"{name}.png" for name in "abcde"))
    write({f"{name}.xml": XML for name in "abdef"} | {"c.xml": "<annotation><object>", "d.png": "no picture"})
    Path("e.png").write_bytes(Path("e.png").read_bytes()[:60])
    with pytest.raises(UserError, match=r"c\.xml"):
        training_data(Source(data=(".",)), tmp_path / ".cache", "train", "val", (), False)
    for check_images in (False, True):
        data = training_data(
            Source(data=(".",), skip_broken=True), tmp_path / ".cache", "train", "val", (), check_images
        )
        assert sorted([*data.train.ids, *data.val.ids]) == ["a", "b"]
        assert all(f"{name}: left out" in "\n".join(data.notes) for name in ("c.xml", "d.png", "e.png", "f.xml"))


def test_skip_broken_keeps_the_other_images_of_a_coco_file(tmp_path):
    pictures("a.png", "b.png")
    write({"all.json": coco_json({"a.png": [BOX], "b.png": [("cat", 1, 1, 9, 9)]}).replace("[1, 1, 8, 8]", "[]")})
    assert boxes(read(".", skip_broken=True).usable(tmp_path / ".cache", False)) == {"a.png": [BOX]}


def test_inspect_lists_images_and_accounts_for_every_file():
    pictures("train/a.png", "val/a.png", "train/bare.png", "masks/a.png")
    write({"train/a.xml": XML, "val/a.xml": voc_xml(), "README.md": "", ".hidden": ""})
    found = cli("inspect", "--data", ".", "--list", "--json").json()
    assert [(os.path.relpath(each.pop("image")), each) for each in found["images"]] == [
        ("train/a.png", {"split": "train", "objects": [{"label": "cat", "box": [10, 20, 50, 60]}]}),
        ("val/a.png", {"split": "val", "objects": []}),
    ]
    assert {os.path.relpath(each["file"]): each["reason"] for each in found["passed_over"]} == {
        ".hidden": "hidden",
        "README.md": "not an image, and not an annotation of this format",
        "masks/a.png": "a mask",
        "train/bare.png": "an image with no annotation or no split",
    }
    assert "Files: 4 used, 4 passed over" in cli("inspect", "--data", ".").out
