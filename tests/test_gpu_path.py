"""What a CPU can check of the GPU's path. benchmarks/gpu.py checks the rest."""

from collections import Counter

import numpy as np
import pytest
import torch
from helpers import TINY, assert_identical, ok

from detector.config.settings import Settings
from detector.config.values import with_values
from detector.data.loading.dataset import Augmentation, DetectionDataset
from detector.features.store import FeatureStore
from detector.runtime.hardware import Hardware
from detector.tasks.base import LossNormalizers
from detector.training.plan import make_plan
from detector.training.train import first_model


def test_features_that_fit_on_the_device_are_read_once_and_change_nothing(shapes, monkeypatch):
    common, reads, read = ("train", "--data", shapes, *TINY, "--epochs", 3), Counter(), FeatureStore.read
    monkeypatch.setattr(Hardware, "spare_device_bytes", lambda _: 10_000)
    assert "keeping" not in ok(*common, "--out", "stored").err
    monkeypatch.setattr(Hardware, "spare_device_bytes", lambda _: 10**10)
    monkeypatch.setattr(FeatureStore, "read", lambda store, key: reads.update([key]) or read(store, key))
    assert "keeping" in ok(*common, "--workers", 2, "--out", "resident").err
    assert list(reads.values()) == [1] * 100
    assert_identical("stored", "resident")


@pytest.mark.parametrize(
    "changes",
    [
        {"task": "region"},
        {"task": "grid"},
        {"task": "localize", "classes": ("circle",)},
        {"task": "multilabel", "loss": "gumbel"},
    ],
)
def test_a_pass_never_reads_a_value_back_from_its_device(shapes, changes):
    # A meta tensor has no values, so it refuses whatever would make the host wait for a GPU.
    plan = make_plan(
        with_values(Settings(data=(str(shapes),), backbone="resnet18", image_size=64, unfreeze="all"), changes)
    )
    model, meta = first_model(plan).to("meta"), torch.device("meta")
    records = plan.train[model.task.chosen(plan.train)]
    samples = DetectionDataset(records, model.resize_policy, [""] * len(records))
    batch = samples.batch(np.arange(4), Augmentation(0, 0, model.task.noise, model.pixel_augmentation)).to(meta)
    losses, counts = model.task.losses(model.train()(batch), batch, LossNormalizers(4, 4, 4))
    sum(losses.values()).backward()
    assert all(each.is_meta for each in (*losses.values(), *counts.values()))
    assert all(each.grad is not None for each in model.parameters())
