"""The refined head, what `auto` chooses for it, and which epoch is kept."""

import json
import tomllib
from pathlib import Path

import numpy as np
import pytest
import torch
from formats import read
from helpers import TINY, metrics, ok, plain_iou, refused
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from detector.config.settings import Settings
from detector.config.values import with_values
from detector.data.loading.batch import collate
from detector.data.records import Boxes
from detector.data.similarity import among, perceptual_hashes
from detector.data.transforms.views import View
from detector.inference.predictor import Detector
from detector.model.boxes import take
from detector.runtime.context import RankContext
from detector.runtime.hardware import choose_hardware
from detector.tasks.cascade import distribution_focal_loss
from detector.tasks.grid import assign_aligned, cell_centres
from detector.training.averaging import WeightAverage
from detector.training.head_choice import HEAD_FILE
from detector.training.optimizer import make_optimizer
from detector.training.plan import make_plan
from detector.training.selection import chosen_epoch
from detector.training.train import first_model


def plan_for(data, has_gpus=False, **values):
    return make_plan(with_values(Settings(data=(str(data),), image_size=64), values), has_gpus=has_gpus)


def config(run):
    return tomllib.loads(Path(run, "config.toml").read_text())


@given(wanted=st.floats(-0.5, 0.5, width=32))
def test_the_best_distribution_of_a_side_has_its_shift_as_its_mean(wanted):
    values, logits = torch.tensor([-0.5, -0.1, 0, 0.1, 0.5]), torch.zeros(5, requires_grad=True)
    distribution_focal_loss(logits, torch.tensor(wanted), values).backward()
    weights = 0.2 - logits.grad
    assert float(weights @ values) == pytest.approx(wanted, abs=1e-6)
    assert (weights > 1e-6).sum() <= 2


@given(x=st.floats(0, 120), y=st.floats(0, 120), side=st.floats(1, 100), seed=st.integers(0, 99))
def test_any_object_gets_its_best_cells_and_no_more_than_ten(x, y, side, seed):
    box = np.array([[x, y, min(x + side, 128), min(y + side, 128)]])
    objects = Boxes.of(np.zeros(1), box, np.zeros(1, int))
    batch = collate([[]], [View((0, 0, 128, 128), (128, 128))], [objects], [objects[:0]])
    points, draws = cell_centres((8, 8), (128, 128), "cpu")[None], torch.Generator().manual_seed(seed)
    reach = 16 + 30 * torch.rand(1, 64, 4, generator=draws)
    boxes = torch.cat([points - reach[..., :2], points + reach[..., 2:]], -1)
    (owner, held, _), shares, _ = assign_aligned(batch, (8, 8), torch.randn(1, 64, 1, generator=draws), boxes)
    assert 1 <= held.sum() <= 10
    assert shares.max() == 1
    owned = take(batch.boxes, owner)[held]
    assert ((points[held] > owned[:, :2] - 10) & (points[held] < owned[:, 2:] + 10)).all()


def test_an_early_epoch_is_chosen_only_if_it_leads_by_more_than_the_margin():
    assert chosen_epoch([0.3, 0.56, 0.5, 0.53], 0.04) == 4
    assert chosen_epoch([0.3, 0.56, 0.53, 0.4], 0.04) == 3
    assert chosen_epoch([0.3, 0.56, 0.5, 0.53], 0) == 2


def test_a_detector_is_chosen_by_coco_ap_unless_told_otherwise(trained, shapes):
    assert (metrics(trained)["headline"], config(trained)["head"]) == ("coco_ap", "refined")
    assert "mAP50" in (trained / "log.txt").read_text().splitlines()[-1]
    ok("train", "--data", shapes, *TINY, "--head", "classic", "--select-by", "coco_ap50", "--out", "run")
    for epoch in json.loads(Path("run/history.json").read_text())["epochs"]:
        assert epoch["score"] == epoch["val"]["coco_ap50"]
    assert "coco_ap75" in refused("train", "--data", shapes, *TINY, "--select-by", "map75")


def test_unfreeze_follows_the_gpus_and_a_run_keeps_what_it_began_with(shapes):
    frozen, tuned = (plan_for(shapes, has_gpus, backbone="resnet18") for has_gpus in (False, True))
    assert (frozen.settings.unfreeze, frozen.settings.ema_decay) == ("none", 0)
    assert (tuned.settings.unfreeze, tuned.settings.epochs) == ("all", 3 * frozen.settings.epochs)
    assert "fine-tuned" in tuned.description()
    assert plan_for(shapes, True, backbone="resnet18", device="cpu").settings.unfreeze == "none"
    assert "stays frozen" in ok("train", "--data", shapes, *TINY, "--epochs", 1, "--out", "run").err
    assert plan_for(shapes, True, backbone="resnet18", out="run").settings.unfreeze == "none"


def test_each_earlier_stage_learns_more_slowly(shapes):
    plan = plan_for(shapes, backbone="resnet18", unfreeze=3, lr=0.01, backbone_lr_scale=0.1, layer_decay=0.5)
    groups = make_optimizer(first_model(plan), plan.settings, torch.device("cpu")).param_groups
    assert sorted({group["peak"] for group in groups}) == pytest.approx([0.00025, 0.0005, 0.001, 0.01])


def test_the_average_is_lent_to_the_model_and_taken_back():
    weight = torch.nn.Parameter(torch.zeros(1))
    average = WeightAverage([weight], 0.75)
    weight.data += 4
    average.update(step=1000)
    with average.applied():
        assert weight.item() == 1
    assert weight.item() == 4


@pytest.mark.parametrize("task", ["region", "grid"])
def test_the_pretrained_head_finds_boxes_before_any_training(real_data, shapes, task):
    plan, photographs = plan_for(shapes, task=task, image_size=256), read(real_data / "voc-mini").splits["test"]
    model = Detector(first_model(plan), choose_hardware(plan.settings, RankContext()))
    alone = photographs[photographs.object_counts() == 1][:6]
    fits = [
        max(plain_iou(found.box, box) for found in prediction.found[:10])
        for prediction, box in zip(
            model.predict(alone.paths.tolist(), 0), alone.objects.xyxy[~alone.objects.ignored], strict=True
        )
    ]
    assert np.mean(fits) > 0.65
    assert HEAD_FILE.stat().st_size < 5e6


def test_the_pretrained_head_is_not_used_on_data_that_scores_on_its_images(real_data, shapes):
    assert plan_for(shapes, image_size=224).settings.task_values["pretrained_head"] is True
    assert plan_for(shapes, backbone="resnet18").settings.task_values["pretrained_head"] is False
    # These are VOC 2007 images that were saved anew. The 400 test images are not among the head's.
    plan = plan_for(real_data / "voc-mini", image_size=224)
    assert plan.settings.task_values["pretrained_head"] is False
    assert "has seen 200 of the images" in plan.description()


def test_a_picture_is_known_again_after_resizing(real_data):
    paths = sorted(real_data.glob("voc-mini/JPEGImages/*"))[:60]
    for path in paths[:30]:
        Image.open(path).resize((416, 416)).save(path.name, quality=60)
    copies = perceptual_hashes([*(path.name for path in paths[:30]), *map(str, paths[30:])])
    assert among(copies, perceptual_hashes(list(map(str, paths[:30])))).tolist() == [True] * 30 + [False] * 30
