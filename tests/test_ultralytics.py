"""Ultralytics' own heads, with random weights, and its loader reading our file."""

import os

import numpy as np
import pytest
import torch
from conftest import DEMO_DATA

import deploykit
from deploykit.bundle.reading import Bundle


@pytest.fixture(scope="module")
def ultralytics():
    os.environ.update(YOLO_OFFLINE="true", YOLO_AUTOINSTALL="false")
    return pytest.importorskip("ultralytics")


@pytest.mark.parametrize(
    ("name", "task", "parts"),
    [
        ("yolo26n", "detect", 3),
        ("yolo11n-cls", "classify", 1),
        ("yolo11n-pose", "pose", 3),
        ("yolo11n-seg", "segment", 4),
    ],
)
def test_each_head_exports_with_its_parts_apart(ultralytics, name, task, parts):
    network = ultralytics.YOLO(f"{name}.yaml")
    if name == "yolo26n":
        network.model.end2end = True
    torch.save({"model": network.model.half(), "train_args": {"imgsz": 160, "task": network.task}}, "best.pt")
    assert deploykit.export("best.pt", target="onnxruntime").parity.passed
    signature = Bundle.open(deploykit.export("best.pt").folder).manifest.signature
    assert (signature.task, len(signature.parts)) == (task, parts)


def test_its_predictor_finds_the_demos_defects_in_our_file(ultralytics, bundle):
    (found,) = ultralytics.YOLO(bundle / "model.onnx").predict(DEMO_DATA / "images/val/000.jpg", verbose=False)
    labels = np.loadtxt(DEMO_DATA / "labels/val/000.txt", ndmin=2)
    assert found.names[2] == "rust"
    assert sorted(found.boxes.cls.tolist()) == sorted(labels[:, 0])
