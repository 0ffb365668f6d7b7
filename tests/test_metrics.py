"""Metrics against published answers, and against plain loops."""

import json
import tarfile

import pytest
import torch
from helpers import cli, detections_of, plain_iou, records_of, refused
from hypothesis import given
from hypothesis import strategies as st

from detector.evaluation.matching import match_voc
from detector.evaluation.metrics import detection_metrics
from detector.model.boxes import pairwise_iou

# Few places and sizes, so that overlaps and ties are common.
boxes = st.builds(lambda x, y, w, h: (x, y, x + w, y + h), *[st.integers(0, 3)] * 2, *[st.integers(4, 8)] * 2)
truths = st.lists(st.tuples(st.integers(0, 2), boxes, st.integers(0, 1), st.booleans()), max_size=25)
guesses = st.lists(st.tuples(st.integers(0, 2), boxes, st.integers(0, 2), st.floats(0.01, 1)), max_size=50)


def test_voc_oracle(real_data, tmp_path):
    with tarfile.open(real_data / "oracles/voc07-test.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    result = cli("evaluate", "--detections", "voc07-test/detections", "--data", "voc07-test/VOC2007", "--json").json()
    assert result["voc07_map"] == pytest.approx(0.539744, abs=1e-4)
    assert result["voc_map"] == pytest.approx(0.544145, abs=1e-4)
    expected = json.loads((tmp_path / "voc07-test/expected.json").read_text())["published_ap_voc07_11pt"]
    assert {name: each["voc07_ap"] for name, each in result["per_class"].items()} == pytest.approx(expected, abs=1e-4)
    assert sum(each["objects"] for each in result["per_class"].values()) == 12032


def test_coco_oracle(real_data):
    folder = real_data / "oracles/coco"
    result = cli(
        "evaluate", "--detections", folder / "detections.json", "--data", folder / "ground_truth.json", "--json"
    )
    figures = [result.json()[key] for key in ("coco_ap", "coco_ap50", "coco_ap75")]
    assert figures == pytest.approx([0.503647, 0.696973, 0.571667], abs=1e-6)


def test_known_ious():
    others = torch.tensor([[0, 5, 11, 15], [2, -3, 11, 4], [3, 12, 9, 15.0]])
    assert pairwise_iou(torch.tensor([[2, 9, 12, 18.0]]), others)[0].tolist() == pytest.approx(
        [0.370, 0, 0.2], abs=1e-3
    )


@given(truths, guesses)
def test_voc_matching_agrees_with_a_plain_loop(truth, found):
    truth, taken, verdicts = sorted(truth, key=lambda row: row[0]), set(), {}
    for index in sorted(range(len(found)), key=lambda index: -found[index][3]):
        image, box, label, _ = found[index]
        rivals = [(plain_iou(box, row[1]), -at) for at, row in enumerate(truth) if (row[0], row[2]) == (image, label)]
        iou, at = max(rivals, default=(0, 0))
        verdicts[index] = (
            "wrong" if iou < 0.5 else "ignored" if truth[-at][3] else "wrong" if at in taken else "correct"
        )
        taken |= {at} if iou >= 0.5 else set()
    matches = match_voc(detections_of(found), records_of(truth, 3).objects)
    ours = [
        "correct" if right else "ignored" if ignored else "wrong" for right, ignored in zip(*matches[:2], strict=True)
    ]
    assert ours == [verdicts[index] for index in range(len(found))]


@given(truths, guesses)
def test_ap_at_10_agrees_with_a_plain_loop(truth, found):
    truth, aps = [(image, box, label, False) for image, box, label, _ in truth], []
    for image in {row[0] for row in truth}:
        free = [row for row in truth if row[0] == image]
        count, right, total = len(free), 0, 0
        best = sorted((row for row in found if row[0] == image), key=lambda row: -row[3])[:10]
        for place, (_, box, label, _) in enumerate(best, 1):
            match = max((row for row in free if row[2] == label), key=lambda row: plain_iou(box, row[1]), default=None)
            if match and plain_iou(box, match[1]) >= 0.5:
                free.remove(match)
                right += 1
                total += right / place
        aps.append(total / min(count, 10))
    result = detection_metrics(detections_of(found), records_of(truth, 3))
    assert result["image_map_at_10"] == (pytest.approx(sum(aps) / len(aps)) if aps else None)


def test_difficult_objects_and_absent_classes_do_not_count():
    records = records_of([(0, (0, 0, 10, 10), 0, False), (0, (50, 50, 60, 60), 0, True), (1, (0, 0, 9, 9), 1, True)], 2)
    found = detections_of([(0, (50, 50, 60, 60), 0, 0.9), (0, (0, 0, 10, 10), 0, 0.8), (1, (0, 0, 5, 5), 2, 0.9)])
    result = detection_metrics(found, records)
    assert [each["voc_ap"] for each in result["per_class"].values()] == [1, None, None]
    assert [result[key] for key in ("voc07_map", "coco_ap", "image_map_at_10")] == pytest.approx([1, 1, 1])


def test_no_detections_score_zero():
    result = detection_metrics(detections_of([]), records_of([(0, (0, 0, 10, 10), 0, False)], 1))
    assert [result[key] for key in ("voc07_map", "voc_map", "coco_ap", "image_map_at_10")] == [0, 0, 0, 0]


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("test0000 0.5 1 2 3", "line 1 is not"),
        ("test0000 nan 1 2 3 4", "line 1 is not"),
        ("cat 0.5 1 2 3 4", "'cat' is not in"),
    ],
)
def test_bad_detection_files_are_named(shapes, tmp_path, line, cause):
    (tmp_path / "comp4_det_test_circle.txt").write_text(line)
    message = refused("evaluate", "--detections", tmp_path, "--data", shapes)
    assert "comp4_det_test_circle.txt" in message
    assert cause in message
