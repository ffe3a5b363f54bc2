"""Masks, keypoints and angles, at every precision. The models are the demo's, with more fields for each candidate."""

from pathlib import Path

import cv2
import faults
import numpy as np
import pytest
import torch
from conftest import DEMO_DATA
from torch import nn

import deploykit

IMAGE = DEMO_DATA / "images" / "val" / "000.jpg"
MEASURES = {"segment": "mask mismatch", "pose": "keypoint drift", "obb": "angle mismatch"}


class Detailed(nn.Module):
    def __init__(self, task, fault=0.0):
        super().__init__()
        self.detector, self.kind, self.fault = faults.demo_model(), task, fault
        self.names, self.stride = self.detector.names, self.detector.stride
        if task == "pose":
            self.kpt_shape = [2, 3]

    def forward(self, images):
        found = self.detector(images)
        centre, size, score = found[:, :2], found[:, 2:4], found[:, 4:].amax(1, keepdim=True)
        if self.kind == "obb":
            return torch.cat([found, 0.2 * score + 0.3 + self.fault], 1)
        if self.kind == "pose":
            return torch.cat([found, centre + self.fault * size, score, centre - size / 2, score], 1)
        brightness = nn.functional.avg_pool2d(images, 4)
        darker = brightness.mean((2, 3), keepdim=True) - brightness
        return torch.cat([found, score, score, score], 1), darker + self.fault


@pytest.mark.parametrize("task", MEASURES)
def test_each_is_named_compared_and_drawn(task, few_images):
    options = {"imgsz": 160, "data": few_images / "images"}
    for precision in ("int8", "fp16"):
        result = deploykit.export(Detailed(task), precision=precision, **options)
        assert result.parity.verdict == "simulated on the CPU"
        assert any(MEASURES[task] in name for name in result.parity.agreement)
    checks = deploykit.check(Detailed(task, fault=0.3), result.folder, **options).parity.checks
    assert any(MEASURES[task] in check.name and not check.passed for check in checks)

    picked = deploykit.export(Detailed(task), top_k=50, precision="fp32", output="picked", **options)
    found, again = (deploykit.load(each.folder, provider="cpu")(IMAGE) for each in (result, picked))
    np.testing.assert_allclose(np.sort(again.boxes, 0), np.sort(found.boxes, 0), atol=1)
    assert again.as_json()["detections"][0].keys() & {"outlines", "keypoints", "angle"}
    assert len(list(found.marks())) > len(found) or found.corners is not None
    deploykit.predict(picked.folder, IMAGE, provider="cpu")
    assert cv2.imread(str(Path("000_predictions/000.jpg"))).shape == (160, 160, 3)
