"""No command changes or deletes a file that it did not write, or that was changed since."""

import shutil
from pathlib import Path

import pytest
from helpers import cli, ok, refused

from detector.data.walk import walk_files
from detector.utils.errors import UserError
from detector.utils.files import OUTPUT_MARKER
from detector.utils.outputs import OutputFolder


def contents(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def listed(folder):
    return [Path(path).relative_to(folder).as_posix() for path in walk_files(Path(folder))]


def make(*names):
    for name in names:
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(name)


@pytest.fixture
def photos(shapes):
    Path("set/images").mkdir(parents=True)
    for name, number in (("a", 1), ("b", 2)):
        shutil.copy(shapes / f"JPEGImages/test000{number}.jpg", f"set/images/{name}.jpg")
    return "set/images"


def test_only_the_last_content_written_is_ours():
    earlier, folder = OutputFolder(Path("out")), OutputFolder(Path("out"))
    folder.write("a.txt", "one")
    folder.write("a.txt", "two")
    assert earlier.may_write("a.txt")
    Path("out/a.txt").write_text("one")
    with pytest.raises(UserError, match=r"a\.txt was changed"):
        OutputFolder(Path("out")).write("a.txt", "three")
    assert folder.remove(["a.txt"]) == 0
    assert Path("out/a.txt").read_text() == "one"


def test_links_folders_and_files_in_the_way_are_the_users():
    folder = OutputFolder(Path("out"))
    folder.write("a.txt", "one")
    Path("out/a.txt").rename("kept.txt")
    Path("out/a.txt").symlink_to("../kept.txt")
    make("out/b.txt/inside", "out/labels")
    assert not any(map(folder.may_write, ("a.txt", "b.txt", "labels/a.txt")))


def test_a_record_that_was_cut_short_still_serves():
    OutputFolder(Path("out")).write("a.txt", "one")
    with Path("out", OUTPUT_MARKER).open("a") as record:
        record.write('\n["b.txt", [["12')
    OutputFolder(Path("out")).write("c.txt", "one")
    assert OutputFolder(Path("out")).remove(["a.txt", "c.txt"]) == 2


def test_labelling_a_folder_in_place_keeps_photographs_and_corrections(trained, photos):
    before = contents("set")
    assert "--no-draw" in refused("predict", trained, photos, "--out", "set")
    assert contents("set") == before
    command = ("predict", trained, photos, "--out", "set", "--format", "yolo", "--no-draw")
    ok(*command)
    ok(*command)
    assert listed("set") == ["classes.txt", "images/a.jpg", "images/b.jpg", "labels/a.txt", "labels/b.txt"]
    assert before.items() <= contents("set").items()
    Path("set/labels/b.txt").write_text("0 0.5 0.5 0.2 0.2\n")
    corrected = contents("set")
    assert "b.txt was changed" in refused(*command)
    assert contents("set") == corrected


def test_drawn_copies_never_join_other_photographs(trained, shapes, photos):
    assert "among the images" in refused("predict", trained, shapes / "JPEGImages/test0003.jpg", "--out", "set")
    assert sorted(path.name for path in Path(photos).iterdir()) == ["a.jpg", "b.jpg"]


def test_earlier_results_do_not_pass_for_new_ones(trained, photos):
    ok("predict", trained, photos, "--out", "out", "--format", "yolo")
    ok("predict", trained, f"{photos}/b.jpg", "--out", "out", "--format", "yolo")
    assert listed("out") == ["classes.txt", "images/b.jpg", "labels/b.txt"]
    OutputFolder(Path("out")).write("comp4_det_test_star.txt", "a 0.9 1 1 9 9\n")
    ok("predict", trained, photos, "--out", "out", "--format", "voc", "--no-draw")
    assert not Path("out/comp4_det_test_star.txt").exists()
    make("out/comp3_det_test_moon.txt")
    assert "moon" in refused("predict", trained, photos, "--out", "out", "--format", "voc")


def test_predictions_do_not_replace_a_converted_data_set(trained, photos):
    OutputFolder(Path("converted"), "dataset").write("labels/a.txt", "0 0.5 0.5 0.2 0.2\n")
    assert "holds a data set" in refused("predict", trained, photos, "--out", "converted", "--format", "yolo")


@pytest.mark.parametrize("out", ["", "JPEGImages", "predictions"])
def test_data_reads_the_same_after_it_was_used_as_out(trained, own_shapes, out):
    before = listed(own_shapes)
    for kind in ("coco", "yolo"):
        ok("predict", trained, own_shapes / "JPEGImages/test0001.jpg", "--out", own_shapes / out, "--format", kind)
    assert listed(own_shapes) == before


def test_data_in_a_run_folder_stays_data(trained, photos):
    shutil.copytree(trained, "set", dirs_exist_ok=True)
    make("set/notes.json", "set/trials/c.jpg", "set/slurm/code/d.png")
    assert listed("set") == ["images/a.jpg", "images/b.jpg", "notes.json", "trials/c.jpg"]
    assert listed(".") == [f"set/{name}" for name in listed("set")]


def test_a_folder_with_no_record_is_neither_replaced_nor_data(trained, photos):
    make("old/predictions.json", "old/images/a.jpg", "old/samples.png", "old/mine/c.png")
    Path("old", OUTPUT_MARKER).touch()
    assert "an earlier release" in refused("predict", trained, photos, "--out", "old")
    ok("predict", trained, photos, "--out", "old", "--format", "coco", "--no-draw")
    assert listed("old") == ["mine/c.png"]
    assert Path("old/predictions.json").read_text() == "old/predictions.json"


def test_an_edited_report_and_its_pictures_stay(trained):
    run = Path(shutil.copytree(trained, "run"))
    (run / "report/loss-curves.png").write_text("marked up")
    assert "loss-curves.png as it is" in ok("report", run).err
    assert (run / "report/loss-curves.png").read_text() == "marked up"
    assert "20 test images" in (run / "report.html").read_text()
    (run / "report.html").write_text("edited")
    message = refused("report", run)
    assert "report.html was changed" in message
    assert "Reporting on" not in message


def test_training_ends_well_beside_an_edited_report(trained):
    run = Path(shutil.copytree(trained, "run"))
    (run / "status.json").write_text('{"state": "interrupted"}')
    (run / "report.html").write_text("edited")
    assert "report.html as it is" in ok("resume", run).err
    assert (run / "report.html").read_text() == "edited"
    assert cli("status", run, "--json").json()["state"] == "finished"


def test_export_keeps_a_file_that_it_did_not_write(trained):
    pytest.importorskip("onnxscript")
    make("mine.onnx")
    assert "mine.onnx is not from detector" in refused("export", trained, "--out", "mine.onnx")
    assert Path("mine.onnx").read_text() == "mine.onnx"
