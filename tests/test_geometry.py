"""Boxes, views, cells and sampling."""

import dataclasses
import itertools

import numpy as np
import pytest
import torch
import torchvision
from helpers import plain_iou, records_of
from hypothesis import given
from hypothesis import strategies as st

from detector.data.loading.batch import collate
from detector.data.loading.sampler import epoch_batches, rank_microbatches
from detector.data.transforms.augmentation import zoomed
from detector.data.transforms.pixels import cut_views
from detector.data.transforms.views import ResizePolicy, View
from detector.inference.postprocess import nms
from detector.model import boxes as ops
from detector.model.layers import roi_align
from detector.tasks.base import Candidates
from detector.tasks.grid import assign, cell_centres, decode_boxes, target_tensor

boxes = st.builds(lambda x, y, w, h: (x, y, x + w, y + h), *[st.integers(0, 59)] * 2, *[st.integers(6, 40)] * 2)
fits = st.sampled_from(["whole", "square", "center"])


def batch_of(rows, shape=(100, 100)):
    records = records_of([(0, box, index % 3, False) for index, box in enumerate(rows)], 1)
    return collate([[torch.zeros(1, 1, 1, 1)]], [View((0, 0, 100, 100), shape)], [records.objects], [records.regions])


@given(boxes, fits, st.integers(100, 260), st.integers(100, 260), st.booleans(), st.none() | st.integers(0, 99))
def test_boxes_follow_the_image_through_resize_crop_and_flip(box, fit, width, height, mirrored, zoom_seed):
    pixels = np.zeros((height, width, 3), np.uint8)
    pixels[box[1] : box[3], box[0] : box[2]] = 255
    view = dataclasses.replace(ResizePolicy(fit, 224, 32, 0.875).view(width, height), orientation=int(mirrored))
    view = view if zoom_seed is None else zoomed(view, 0.35, np.random.default_rng(zoom_seed))
    moved = view.from_image(np.array([box], float))
    assert view.to_image(moved)[0] == pytest.approx(box)
    x0, y0, x1, y1 = view.clip(moved)[0]
    rows, columns = np.nonzero(cut_views(pixels, (width, height), [view])[0, 0].numpy() > 127)
    if min(x1 - x0, y1 - y0) > 2:
        assert [columns.min(), rows.min(), columns.max() + 1, rows.max() + 1] == pytest.approx(
            [x0, y0, x1, y1], abs=1.01
        )
    else:
        assert len(rows) <= 3 * max(view.shape)


@given(boxes, boxes)
def test_region_and_localize_boxes_decode_to_themselves(box, region):
    box, region = torch.tensor(box).float(), torch.tensor(region).float()
    torch.testing.assert_close(ops.from_fractions(ops.as_fractions(box, region), region), box, atol=1e-4, rtol=0)
    torch.testing.assert_close(ops.from_image_fractions(ops.image_fractions(box, (96, 128)), (96, 128)), box)


def test_a_crops_box_is_fractions_of_the_region():
    crop = torch.tensor([0, 0, 224, 224.0])
    assert ops.from_fractions(torch.tensor([0.1, 0.25, 0.8, 0.95]), crop).tolist() == pytest.approx(
        [22.4, 56, 179.2, 212.8]
    )


@given(boxes, st.sampled_from(["center", "nearby"]))
def test_every_cell_that_holds_a_box_can_say_it(box, cells):
    held = assign(batch_of([box]), (5, 5), cells, "smallest").held[0]
    points, box = cell_centres((5, 5), (100, 100), torch.device("cpu"))[held], torch.tensor(box).float()
    raw = (torch.cat([points - box[:2], box[2:] - points], dim=1) / 20 + 0.5).log()
    assert held.any()
    torch.testing.assert_close(decode_boxes(raw, points, 20), box.expand(len(points), 4), atol=1e-3, rtol=0)


@given(st.lists(boxes, max_size=12), st.sampled_from(["smallest", "largest", "nearest"]), st.booleans())
def test_cell_targets_agree_with_a_plain_loop(rows, conflict, fractions):
    batch, expected = batch_of(rows), torch.zeros(4, 5, 6)
    for row, column in itertools.product(range(4), range(5)):
        claims = []
        for index, (x0, y0, x1, y1) in enumerate(rows):
            x, y, area = (x0 + x1) / 2, (y0 + y1) / 2, (x1 - x0) * (y1 - y0)
            if (y // 25, x // 20) == (row, column):
                distance = (x - 20 * column - 10) ** 2 + (y - 25 * row - 12.5) ** 2
                claims.append(({"smallest": area, "largest": -area, "nearest": distance}[conflict], index))
        if claims:
            index = min(claims)[1]
            expected[row, column] = torch.tensor(
                [1, *(side / (100 if fractions else 1) for side in rows[index]), index % 3]
            )
    torch.testing.assert_close(
        target_tensor(batch, (4, 5), assign(batch, (4, 5), "center", conflict), fractions)[0], expected
    )


@given(st.lists(st.tuples(boxes, st.integers(0, 1)), min_size=1, max_size=30))
def test_nms_agrees_with_a_plain_loop(rows):
    kept = []
    for box, label in rows:
        if all(label != other_label or plain_iou(box, other) <= 0.5 for other, other_label in kept):
            kept.append((box, label))
    corners, labels = (torch.tensor(column) for column in zip(*rows, strict=True))
    result = nms(Candidates(corners.float(), torch.linspace(1, 0.1, len(rows)), labels), 100)
    assert list(zip(map(tuple, result.boxes.tolist()), result.labels.tolist(), strict=True)) == kept


@given(boxes, st.sampled_from([1, 5]))
def test_roi_align_agrees_with_torchvision(box, bins):
    features, box = torch.randn(1, 3, 14, 16, generator=torch.Generator().manual_seed(0)), torch.tensor([box]) + 4.0
    expected = torchvision.ops.roi_align(features, [box], bins, 1 / 8, sampling_ratio=64, aligned=True)
    torch.testing.assert_close(
        roi_align(features, box[None], (112, 128), bins)[0].permute(0, 3, 1, 2), expected, atol=5e-3, rtol=0
    )


@given(boxes, boxes)
def test_giou_agrees_with_torchvision(first, second):
    first, second = torch.tensor(first).float(), torch.tensor(second).float()
    torch.testing.assert_close(ops.giou_loss(first, second), torchvision.ops.generalized_box_iou_loss(first, second))


@given(st.lists(st.integers(0, 2), min_size=1, max_size=40), st.integers(1, 9), st.integers(1, 5), st.integers(1, 3))
def test_each_image_is_taken_once_an_epoch_on_any_number_of_ranks(shapes, batch_size, ranks, accumulate):
    shapes = np.array(shapes)
    batches = epoch_batches(shapes, batch_size, seed=1, epoch=2)
    assert sorted(np.concatenate(batches)) == list(range(len(shapes)))
    for batch in batches:
        microbatches = [
            each for rank in range(ranks) for each in rank_microbatches(batch, shapes, rank, ranks, accumulate)
        ]
        assert sorted(np.concatenate(microbatches)) == sorted(batch)
        assert all(len(set(shapes[each])) == 1 for each in microbatches)


def test_order_follows_seed_and_epoch():
    orders = [
        np.concatenate(epoch_batches(np.zeros(50, int), 8, *key)).tolist() for key in ((0, 0), (0, 0), (0, 1), (1, 0))
    ]
    assert orders[0] == orders[1]
    assert orders[0] not in orders[2:]
