"""Boxes follow their objects through every augmentation."""

import numpy as np
import pytest
import torch
from helpers import TINY, assert_identical, assert_same_up_to_rounding, ok, records_of, refused
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from detector.data.loading.dataset import Augmentation, DetectionDataset
from detector.data.records import Records
from detector.data.transforms.augmentation import PixelAugmentation
from detector.data.transforms.pixels import oriented
from detector.data.transforms.views import ResizePolicy, View, orientations

BOXES = [(10, 20, 50, 44), (70, 8, 110, 70), (40, 50, 80, 76)]


@pytest.fixture(scope="module")
def blocks(tmp_path_factory):
    """Black images with one block each, in the colour channel of its class."""
    folder, paths = tmp_path_factory.mktemp("blocks"), []
    for label, (x0, y0, x1, y1) in enumerate(BOXES):
        pixels = np.zeros((80, 120, 3), np.uint8)
        pixels[y0:y1, x0:x1, label] = 255
        paths.append(str(folder / f"{label}.png"))
        Image.fromarray(pixels).save(paths[-1])
    records = records_of([(at, box, at, False) for at, box in enumerate(BOXES)], 3, size=(120, 80))
    return DetectionDataset(
        Records(**vars(records) | {"paths": np.array(paths)}), ResizePolicy("whole", 96, 16), list("abc"), range(8)
    )


@given(
    seed=st.integers(0, 1000), epoch=st.integers(0, 7), scale=st.sampled_from([0, 0.5]), mosaic=st.sampled_from([0, 1])
)
def test_the_boxes_cover_exactly_the_objects(blocks, seed, epoch, scale, mosaic):
    batch = blocks.batch(np.array([seed % 3]), Augmentation(seed, epoch, 0, PixelAugmentation(scale, 0, mosaic)))
    inner, outer = torch.zeros(2, 3, *batch.shape, dtype=torch.bool)
    for box, label in zip(batch.boxes[0].round().int().tolist(), batch.labels[0].tolist(), strict=True):
        for mask, slack in ((inner, -1), (outer, 1)) if label >= 0 else ():
            mask[
                label, max(0, box[1] - slack) : max(0, box[3] + slack), max(0, box[0] - slack) : max(0, box[2] + slack)
            ] = True
    is_lit = batch.inputs[0][0] > 127
    assert is_lit[inner].all()
    assert not is_lit[~outer].any()


@given(orientation=st.integers(0, 7))
def test_a_view_takes_boxes_there_and_back(orientation):
    view, boxes = View((5, 3, 125, 83), (64, 112), orientation), np.array(BOXES, float)
    np.testing.assert_allclose(view.to_image(view.from_image(boxes)), boxes)


def test_stored_views_are_the_streamed_ones(blocks):
    rows = np.arange(len(blocks.keys))
    assert len(set(blocks.keys)) == 24
    for row, pixels in zip(rows, blocks.pixels_of(rows), strict=True):
        assert torch.equal(pixels, blocks.pixels(blocks.rows.image[row], blocks.view(row)))


def test_quarter_turns_alone_mirror_nothing():
    pixels = torch.arange(6).view(2, 3)
    turned = [oriented(pixels, each).tolist() for each in orientations(False, False, True)]
    assert sorted(turned) == sorted(pixels.rot90(turns).tolist() for turns in range(4))
    assert [len(orientations(*moves)) for moves in ((1, 0, 0), (0, 1, 0), (1, 1, 0), (1, 0, 1))] == [2, 2, 4, 8]


def test_fine_tuning_with_every_augmentation_is_the_same_on_two_ranks_and_with_workers(shapes):
    common = ("train", "--data", shapes, *TINY, "--recipe", "finetune", "--mosaic", 0.5, "--quarter-turns")
    common += ("--batch-size", 20, "--ema-decay", 0.5)
    ok(*common, "--out", "one")
    ok(*common, "--out", "workers", "--workers", 2)
    ok(*common, "--out", "two", "--procs", 2)
    assert_identical("one", "workers")
    assert_same_up_to_rounding("one", "two")


def test_a_frozen_backbone_stores_turns_and_streams_what_it_cannot_store(shapes):
    common = ("train", "--data", shapes, *TINY, "--epochs", 1)
    assert "storing 180 views" in ok(*common, "--vertical-flip", "--cache", "a", "--out", "flipped").err
    assert "storing 20 views" in ok(*common, "--scale-jitter", 0.3, "--cache", "b", "--out", "zoomed").err
    assert "--mosaic is for detectors" in refused(*common, "--task", "multilabel", "--mosaic", 0.5)
