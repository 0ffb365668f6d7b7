"""Which images are for training, and which are held back."""

import os

import pytest
from formats import boxes, coco_json, notes, pictures, read, voc_xml, write
from helpers import refused

from detector.data.splits import training_splits

XML = voc_xml(("cat", (11, 21, 50, 60)))
ROW = "0 0.3 0.5 0.4 0.5"
VOTT_LISTS = {"a_train": "0.png 1\n1.png 1\n2.png -1", "b_train": "0.png -1\n1.png -1", "b_test": "2.png 1"}


def labelled(*folders, text=XML):
    """An image in each folder, named by its position."""
    for index, folder in enumerate(folders):
        pictures(f"{folder}/{index}.png")
        write({f"{folder}/{index}.{'txt' if text == ROW else 'xml'}": text})


def members(*paths, **options):
    dataset = read(*paths or ["."], **options)
    assert not any(problem.fatal for problem in dataset.problems)
    return {name: "".join(sorted(records.ids.tolist())) for name, records in dataset.splits.items()}


@pytest.mark.parametrize(
    "folders",
    [
        ("TrainImages", "TestImages"),
        ("trainset", "testset"),
        ("cats_train", "cats_test"),
        ("traincats", "testcats"),
        ("catstrain", "catstest"),
        ("train", "test_night"),
        ("train_test_split/train", "train_test_split/test"),
        ("training_data/train", "training_data/test"),
        ("my_training/a/train", "my_training/b/test"),
        ("train/test_tube", "test/train"),
        ("train/cam0", "test/cam0"),
        ("photos", "test"),
    ],
)
def test_split_folders_by_any_spelling(folders):
    labelled(*folders)
    assert members() == {"train": "0", "test": "1"}


def test_class_and_camera_folders_are_no_splits():
    labelled("train", "car", "test_tube", "cam1", text=voc_xml(("train", (1, 1, 9, 9)), ("test tube", (1, 1, 9, 9))))
    assert members() == {"train": "0123"}


def test_splits_named_one_by_one():
    labelled("set/train/images", "set/test/images", "more", "set/eval")
    assert members("set/train/images", "set/test/images", "more") == {"train": "02", "test": "1"}
    assert "--split-map eval=val" in refused("inspect", "--data", "set/train", "set/eval")
    assert members("set/train", "set/eval", split_map=("eval=val",)) == {"train": "0", "val": "3"}


def test_folders_named_one_by_one_take_the_split_that_they_lie_in():
    labelled("train/day", "test/day", "test/night")
    assert members("train/day", "test/day") == {"train": "0", "test": "1"}
    assert members("test/day", "test/night") == {"train": "12"}


@pytest.mark.parametrize("layout", ["{}/images", "images/{}"])
def test_yolo_splits_named_one_by_one_keep_their_labels_and_class_names(layout):
    folders = [layout.format(split) for split in ("train", "test")]
    pictures(*(f"{folder}/a.png" for folder in folders))
    write({f"{folder.replace('images', 'labels')}/a.txt": ROW for folder in folders} | {"data.yaml": "names: [cat]"})
    assert boxes(read(*folders), "test") == {f"{folders[1]}/a.png": [("cat", 10, 20, 50, 60)]}


@pytest.mark.parametrize(
    "folders",
    [
        ("train", "eval"),
        ("tr", "te"),
        ("cam0", "holdout"),
        ("train", "extra"),
        ("a/train", "a/dev"),
        ("a/train", "b/eval"),
        ("photos", "testframes"),
    ],
)
def test_a_folder_that_may_be_a_split_is_asked_about(folders):
    labelled(*folders)
    name = os.path.basename(folders[1])
    assert f"--split-map {name}=val" in refused("inspect", "--data", ".")
    assert members(split_map=(f"{name}=test",)) == {"train": "0", "test": "1"}
    assert members(split_map=(f"{name}=skip",)) == {"train": "0"}


def test_loose_files_beside_the_splits_are_left_out():
    labelled("train", "test", ".")
    assert members() == {"train": "0", "test": "1"}
    assert "2.xml: left out: it is in no split" in notes(read("."))


@pytest.mark.parametrize("text", [XML, ROW])
@pytest.mark.parametrize(
    "lists",
    [
        {"train.txt": "0\n1", "test.txt": "2", "all.txt": "0\n1\n2"},
        {"ImageSets/train.txt": "0\n1", "ImageSets/test.txt": "2"},
        {"lists/train_list.txt": "/home/me/obj/0.png\n/home/me/obj/1.png", "lists/test_list.txt": "obj\\2.png"},
        {"test.txt": "./obj/2.png"},
        {"splits/train": "0\n1", "splits/test": "2"},
        {"train.csv": ",file\n2,0.png\n0,1.png", "test.csv": ",file\n1,2.png"},
        {"split.csv": "My splits\nid;split\n0;train\n1;train\n2;test", "results.csv": "epoch,loss\n1,0.5"},
        {"splits.json": '{"seed": 1, "train": ["0.png", "1.png"], "test": ["2.png"]}'},
        {"train.json": '["0", "1"]', "test.json": '["2"]'},
        {f"ImageSets/Main/{name}.txt": lines for name, lines in VOTT_LISTS.items()},
        {"ImageSets/Main/default.txt": "0\n1", "ImageSets/Main/Test.txt": "2"},
        {"ImageSets/Main/cat_train.txt": "0.png 1\n1.png -1", "ImageSets/Main/cat_test.txt": "2.png 1"},
    ],
)
def test_split_lists(lists, text):
    labelled("obj", "obj", "obj", text=text)
    write(lists)
    assert members() == {"train": "01", "test": "2"}


def test_a_list_that_may_be_a_split_is_asked_about():
    labelled("obj", "obj")
    write({"train.txt": "0", "check.txt": "1"})
    assert "check.txt: 'check' may be a split" in refused("inspect", "--data", ".")
    assert members(split_map=("check.txt=val",)) == {"train": "0", "val": "1"}


def test_darknets_data_file_names_the_lists():
    labelled("obj", "obj", text=ROW)
    write({"obj.data": "train = data/a.txt\nvalid = data/b.txt", "a.txt": "data/obj/1.png", "b.txt": "data/obj/0.png"})
    assert members() == {"train": "1", "val": "0"}


def test_darknets_lists_start_at_the_project_and_a_test_list_lies_beside_them():
    labelled(*["data/obj"] * 3, text=ROW)
    write({f"data/{name}.txt": f"data/obj/{index}.png" for index, name in enumerate(("a", "b", "test"))})
    write({"cfg/obj.data": "train = data/a.txt\rvalid = data/b.txt"})
    assert members() == {"train": "0", "val": "1", "test": "2"}


def test_lists_may_name_the_label_files():
    labelled("obj", "obj", text=ROW)
    write({"train.txt": "obj/0.txt", "test.txt": "obj/1.txt"})
    assert members() == {"train": "0", "test": "1"}


def test_a_cvat_task_declares_the_subset_of_its_images():
    pictures("0.png", "1.png")
    task = '<annotations><meta><task><subset>{}</subset></task></meta><image name="{}.png"/></annotations>'
    write({"monday.xml": task.format("Train", 0), "friday.xml": task.format("Test", 1)})
    assert members() == {"train": "0", "test": "1"}


def test_tables_tell_the_splits_of_the_xml_files_that_they_were_made_from():
    labelled("images", "images")
    header, rows = "filename,class,xmin,ymin,xmax,ymax\n", [f"{name}.png,cat,11,21,50,60\n" for name in "01"]
    write(
        {"train_labels.csv": header + rows[0], "test_labels.csv": header + rows[1], "all.csv": header + "".join(rows)}
    )
    assert members() == members(format="csv") == {"train": "0", "test": "1"}
    assert boxes(read("."))["images/0.png"] == [("cat", 10, 20, 50, 60)]


def test_one_file_for_images_in_split_folders():
    pictures("train/0.png", "test/1.png")
    write({"annotations.json": coco_json({"0.png": [], "1.png": []})})
    assert members() == {"train": "0", "test": "1"}


def test_a_coco_file_that_may_be_a_split_is_asked_about():
    pictures("0.png", "1.png")
    write({"train.json": coco_json({"0.png": []}), "eval.json": coco_json({"1.png": []})})
    assert "--split-map eval=val" in refused("inspect", "--data", ".")


@pytest.mark.parametrize(
    ("description", "expected"),
    [
        ("train: images/train\nval: images/val\ntest: ../test/images", {"train": "0", "val": "1"}),
        ("train: images/train\ntest: ../holdout/images", {"train": "0"}),
        ("train: images/train\nval: images/val\ntest: ../images", {"train": "0", "val": "1"}),
        ("path: v2\ntrain: images/train\nval: images/val", {"train": "2", "val": "3"}),
        ("path: ../v2\ntrain: images/train\nval: images/val", {"train": "2", "val": "3"}),
        ("path: ../datasets/gone\ntrain: images/train\nval: images/val", {"train": "0", "val": "1"}),
        ("path: /content/set/images\ntrain: train\nval: val", {"train": "0", "val": "1"}),
        ("train: /content/set/images/train\nval: C:\\set\\images\\val", {"train": "0", "val": "1"}),
        ("train: [images/val/1.png]\nval: [images/train/0.png]", {"train": "1", "val": "0"}),
    ],
)
def test_the_places_in_a_yaml_file(description, expected):
    labelled("v1/images/train", "v1/images/val", "v2/images/train", "v2/images/val", text=ROW)
    write({"v1/data.yaml": f"{description}\nnc: 1"})
    assert members("v1/data.yaml") == expected
    assert len(read("v1").splits["train"].objects) == 1


def test_no_other_folder_stands_in_for_a_yaml_path_that_is_here():
    pictures("v1/images/0.png", "v2/images/0.png", "v3/other/0.png")
    write({"v2/lists/a.txt": "images/0.png", "v1/data.yaml": "path: ../v2\ntrain: lists/a.txt\nnc: 1"})
    assert list(boxes(read("v1"))) == ["v2/images/0.png"]
    write({"v1/data.yaml": "path: ../v3\ntrain: images\nnc: 1"})
    assert "does not exist under `path: ../v3`" in refused("inspect", "--data", "v1")
    write({"v1/data.yaml": "path: ../v4\ntrain: images\nnc: 1"})
    assert "`path: ../v4` is not here" in notes(read("v1"))


def test_val_split_chooses_the_validation_images():
    labelled("train", "val", "eval")
    dataset = read(".", split_map=("eval=night",))
    assert training_splits(dataset, "train", "night").val.ids.tolist() == ["2"]


def test_validation_images_with_no_object_choose_no_model():
    labelled("train", "train")
    labelled("val", text=voc_xml())
    splits = training_splits(read("."), "train")
    assert (len(splits.train), len(splits.val.objects)) == (1, 1)


def test_one_folder_of_labels_for_images_in_split_folders():
    pictures("images/train/0.png", "images/train/1.png", "images/test/2.png")
    write({"labels/0.txt": ROW, "labels/2.txt": ROW})
    assert members() == {"train": "01", "test": "2"}


def test_a_list_of_all_images_does_not_hide_them_from_the_others():
    labelled("obj", "obj")
    write({"all.txt": "obj/0.png\nobj/1.png", "train.txt": "/old/obj/0.png", "test.txt": "/old/obj/1.png"})
    assert members() == {"train": "0", "test": "1"}


def test_a_declared_subset_of_unknown_meaning_is_asked_about():
    pictures("0.png", "1.png")
    write({"boxes.csv": "image,class,x1,y1,x2,y2,split\n0.png,cat,1,1,9,9,A\n1.png,cat,1,1,9,9,B"})
    assert "--split-map A=val" in refused("inspect", "--data", ".")
    assert members(split_map=("A=train", "B=test")) == {"train": "0", "test": "1"}
