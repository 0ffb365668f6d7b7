"""The named backbones, and timm's odder ones."""

from pathlib import Path

import numpy as np
import pytest
import timm
import torch
from helpers import metrics, ok, refused
from torchvision.models.detection import ssdlite320_mobilenet_v3_large

from detector.model.backbones import build_backbone
from detector.model.layers import WIDTH, Maps, Neck
from detector.utils.errors import UserError
from jobs.flags import TrainFlags, parse


def test_the_accurate_recipe_builds_the_larger_transformer():
    settings = parse(TrainFlags, "train", ["--recipe", "accurate"])
    assert set(build_backbone(settings.backbone, None, None).channels) == {768}


def test_ssdlite_loads_torchvisions_file_and_gives_six_maps(shapes):
    original = ssdlite320_mobilenet_v3_large(weights=None, weights_backbone=None).eval()
    torch.save(original.state_dict(), "ssdlite.pth")
    pixels = torch.randint(256, (1, 3, 320, 320), dtype=torch.uint8)
    maps = build_backbone("ssdlite", None, Path("ssdlite.pth"))([pixels], 0, 6)
    assert [each.shape[1:3] for each in maps] == [(672, 20), (480, 10), (512, 5), (256, 3), (256, 2), (128, 1)]
    torch.testing.assert_close(maps, list(original.backbone(pixels / 127.5 - 1).values()))
    ok(
        "train",
        "--data",
        shapes,
        "--task",
        "grid",
        "--backbone",
        "ssdlite",
        "--weights",
        "ssdlite.pth",
        "--debug",
        "--unfreeze",
        2,
    )


@pytest.mark.parametrize(
    "name",
    [
        "resnet50",
        "mobilenetv3_large_100",
        "convnext_atto",
        "efficientnet_b0",
        "swin_tiny_patch4_window7_224",
        "hrnet_w18_small",
    ],
)
def test_any_cut_of_a_timm_model_gives_timms_own_maps(name):
    torch.manual_seed(0)
    whole = timm.create_model(name).eval()
    torch.save(whole.state_dict(), "weights.pth")
    backbone = build_backbone(name, None, Path("weights.pth"))
    original = timm.create_model(
        name, pretrained=True, pretrained_cfg_overlay={"file": "weights.pth"}, features_only=True
    ).eval()
    pixels, depth = torch.randint(256, (1, 3, 224, 224), dtype=torch.uint8), len(backbone.stages)
    with torch.no_grad():
        expected = [
            each.permute(0, 3, 1, 2) if "swin" in name else each
            for each in original((pixels - backbone.mean) / backbone.std)[-3:]
        ]
        for cut in (depth - 1, depth):
            torch.testing.assert_close(backbone(backbone([pixels], 0, cut), cut, depth), expected, atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize(
    ("name", "flags"),
    [
        ("swin_tiny_patch4_window7_224", ()),
        ("eva02_tiny_patch14_224", ()),
        ("pit_ti_224", ("--unfreeze", "all", "--procs", 2)),  # its last layers lead to no map
        ("inception_v3", ("--task", "multilabel", "--pooling", "none", "--precision", "bf16")),  # it does not pad
    ],
)
def test_a_backbone_with_a_fixed_input_or_odd_maps_trains(shapes, name, flags):
    torch.save(timm.create_model(name).state_dict(), "weights.pth")
    backbone = ("--backbone", name, "--weights", "weights.pth", *flags)
    ok("train", "--data", shapes, *backbone, "--debug", "--epochs", 1, "--no-flip", "--out", "run")
    assert np.isfinite(metrics("run")["last_loss"])


def test_features_that_overflow_the_store_are_refused(shapes):
    weights = timm.create_model("resnet18").state_dict()
    torch.save(weights | {"conv1.weight": weights["conv1.weight"] * 1e8}, "weights.pth")
    common = ("train", "--data", shapes, "--backbone", "resnet18", "--weights", "weights.pth", "--debug")
    assert "too large for fp16" in refused(*common, "--precision", "fp32")


@pytest.mark.parametrize("wanted_stride", [8, 16, 32])
@pytest.mark.parametrize(
    ("strides", "sides"), [([8, 16, 32], [37, 18, 8]), ([12, 17], [26, 18])], ids=["inception", "crossvit"]
)
def test_the_neck_joins_maps_whose_sizes_do_not_fit(strides, sides, wanted_stride):
    maps = [torch.randn(1, 8, side, side, requires_grad=True) for side in sides]
    grid = Neck(Maps([8] * len(maps), strides, pooled=False, unpooled_values=int), wanted_stride)(maps, (320, 320))
    assert grid.shape[:2] == (1, WIDTH)
    assert all(each.any() for each in torch.autograd.grad(grid.square().sum(), maps))


def test_a_narrow_strided_pointwise_convolution_has_the_right_gradient():
    torch.manual_seed(0)
    stem, pixels = build_backbone("mobileone_s0", None, None).stages[0], torch.randn(2, 3, 96, 96)
    original = timm.create_model("mobileone_s0").stem.eval()
    original.load_state_dict(stem.layers[0].state_dict())
    ours = stem([pixels.to(memory_format=torch.channels_last)])[0].square().mean()
    theirs = original.double()(pixels.double()).square().mean()
    torch.testing.assert_close(
        torch.autograd.grad(ours, list(stem.parameters())),
        torch.autograd.grad(theirs, list(original.parameters())),
        check_dtype=False,
        atol=1e-4,
        rtol=1e-3,
    )


@pytest.mark.parametrize(("name", "size", "reason"), [("inception_v3", 32, "Kernel size"), ("selecsls42", 64, "lists")])
def test_a_model_without_feature_maps_is_refused_with_the_reason(name, size, reason):
    with pytest.raises(UserError, match=f"no feature maps for it at {size} px .*{reason}"):
        build_backbone(name, None, None, size)
