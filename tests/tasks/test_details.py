"""Masks, keypoints and angles, with no labels. The models are the demo's, with more fields for each box."""

from pathlib import Path

import cv2
import numpy as np
import pytest
from conftest import DEMO_DATA
from faults import Detailed

import deploykit

IMAGE = DEMO_DATA / "images" / "val" / "000.jpg"
MEASURES = {"segment": "mask mismatch", "pose": "keypoint drift", "obb": "angle mismatch"}


@pytest.mark.parametrize("task", MEASURES)
def test_each_is_named_compared_and_drawn(task, few_images):
    options = {"imgsz": 160, "data": few_images / "images"}
    result = deploykit.export(Detailed(task), **options)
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
