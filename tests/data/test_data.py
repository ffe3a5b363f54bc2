"""Datasets, and the metrics that are computed on them."""

import json
import shutil
from pathlib import Path

import cv2
import numpy as np
import pytest
from conftest import DEMO, DEMO_DATA, run
from helpers import save_checkpoint
from torch import nn

import deploykit
from deploykit.bundle.reading import Bundle
from deploykit.data.dataset import Dataset
from deploykit.data.image_sets import choose_images
from deploykit.data.opening import open_dataset
from deploykit.data.sampling import to_judge
from deploykit.tasks.registry import task_for


@pytest.fixture
def data(few_images):
    return Path(shutil.copytree(few_images, "data"))


def names_of(images):
    return {Path(file).name for file in images.files}


@pytest.mark.parametrize("calib", [None, "data/images/train", "copy"])
def test_no_judged_image_calibrates_however_the_folder_is_named(data, bundle, calib):
    folder = data.resolve() / "images" / "train"
    shutil.copytree(folder, "copy")
    signature = Bundle.open(bundle).manifest.signature
    images = choose_images(
        open_dataset(folder), calib and open_dataset(Path(calib)), task_for(signature), seed=0, int8=True
    )
    assert len(images.calibrate.files) == 11
    assert len(images.judge.files) == 5
    assert not names_of(images.judge) & (names_of(images.calibrate) | names_of(images.search))


def test_check_leaves_out_the_images_that_calibrated(data):
    result = deploykit.export(DEMO, precision="int8", data=data / "images" / "train")
    shutil.copytree(data / "images" / "train", "moved")
    assert deploykit.check(result.folder, data="moved").parity.images == result.parity.images == 5


def test_a_bundle_cannot_be_judged_on_its_calibration_images_alone(bundle, data):
    with pytest.raises(deploykit.DeploykitError, match="calibrated on every image"):
        deploykit.check(bundle, data=data / "images" / "train")


@pytest.mark.parametrize("seed", range(3))
def test_the_judged_images_cover_a_rare_class(seed):
    images = [f"val/common/{n}.png" for n in range(5000)] + [f"val/rare/{n}.png" for n in range(8)]
    images = [str(Path(image)) for image in images]
    dataset = Dataset(Path("val"), images, names=("common", "rare"), has_class_folders=True)
    drawn = to_judge(dataset, images, 100, seed, ())
    assert len(set(drawn)) == 100
    assert sum("rare" in image for image in drawn) == 8


@pytest.mark.parametrize(("count", "judged"), [("7", 7), ("all", 128)])
def test_val_images_says_how_many_judge(bundle, monkeypatch, count, judged):
    monkeypatch.setattr("deploykit.data.image_sets.DEFAULT_VAL_IMAGES", 3)
    outcome = run("check", bundle, "--data", DEMO_DATA, "--val-images", count, "--json")
    assert json.loads(outcome.stdout)["parity"]["accuracy"]["images"] == judged


def test_images_in_the_calibration_folder_are_found(data):
    shutil.copytree(data / "images" / "train", "calibration")
    Path("calibration/broken.jpg").write_text("no image")
    outcome = run("export", shutil.copy(DEMO, "."), "--fp16-pconv")
    assert outcome.exit_code == 0, outcome.stderr
    assert "Images: calibration" in outcome.stderr
    assert "Skipped 1 unreadable image" in outcome.stderr


def test_files_saved_on_windows_give_the_same_result(data):
    clean = deploykit.export(DEMO, data=data, precision="fp32").parity.accuracy
    (data / "data.yaml").write_text("path: C:\\old\ntrain: images\\train\nval: images\\val\nnc: 4\n")
    for file in (data / "data.yaml", *data.rglob("*.txt")):
        file.write_text(file.read_text() + "\n", encoding="utf-8-sig", newline="\r\n")
    assert deploykit.export(DEMO, data=data, precision="fp32").parity.accuracy == clean
    assert "too few images" in run("export", DEMO, "--data", data).stdout


def test_a_dataset_of_other_classes_is_an_error(data):
    (data / "data.yaml").write_text("train: images/train\nval: images/val\nnames: [pit, scratch, rust, crack]\n")
    outcome = run("export", DEMO, "--data", data)
    assert outcome.exit_code == 2, outcome.stderr
    assert "scratch, pit" in outcome.stderr


@pytest.mark.parametrize(("count", "eyes"), [(98, [60, 72]), (68, [36, 45])])
def test_nme_follows_wflw(count, eyes):
    points = np.random.default_rng(0).uniform(120, 180, (count, 2))
    points[:2] = [[100, 100], [200, 200]]
    points[eyes] = [[125, 140], [175, 140]]
    lists = Path("WFLW_annotations/lists")
    images = Path("WFLW_images/0--A Parade")
    lists.mkdir(parents=True)
    images.mkdir(parents=True)
    cv2.imwrite(str(images / "1.jpg"), np.zeros((205, 300, 3), np.uint8))
    line = " ".join(map(str, [*points.ravel(), 100, 100, 200, 200, 0, 1, 0, 0, 0, 0])) + " 0--A Parade/1.jpg\r\n"
    (lists / "list_test.txt").write_text(line * 3)

    # The crop runs from 90 to 210. Every point is 3 and 4 pixels off, and the eye corners are 50 apart.
    head = nn.Linear(3, 2 * count)
    head.weight.data[:] = 0
    head.bias.data[:] = head.bias.new_tensor((points + np.array([3, 4]) - 90).ravel() / 120)
    checkpoint = save_checkpoint("faces.pt", nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), head))
    accuracy = deploykit.export(checkpoint, data=lists / "list_test.txt", mean=0.5, precision="fp32").parity.accuracy
    assert accuracy.metric == "NME"
    assert accuracy.images == 3
    assert accuracy.max_drop == 0.1
    assert accuracy.exported == pytest.approx(10, abs=1e-3)
    for worst, code in ((10.1, 0), (9.9, 1)):
        outcome = run("check", "faces_deploy", "--data", lists / "list_test.txt", "--min-score", worst)
        assert outcome.exit_code == code, outcome.output
