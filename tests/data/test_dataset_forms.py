"""Datasets as users really have them."""

import shutil
from pathlib import Path

import cv2
import numpy as np
import pytest
from conftest import DEMO, DEMO_DATA, contents
from PIL import Image

import deploykit
from deploykit.data.opening import open_dataset
from deploykit.data.preprocess import read_image
from deploykit.data.yolo_labels import YoloAnnotations

NAMES = "names: [scratch, 'no']"
FORMS = {
    "plain": f"train: images/train\nval: images/val\n{NAMES}",
    "lists": f"train: [images/train]\nval:\n  - images/val\n{NAMES}",
    "a map of names": "train: images/train\nvalidation: images/val\nnc: 2\nnames:\n  1: no\n  0: scratch",
    "a file of names": "train: images/train\nval: images/val\nnames: classes.names",
    "text files": f"train: train.txt\nval: lists/val.txt\n{NAMES}",
    "roboflow": f"train: ../images/train\nval: ../images/val\ntest: ../absent\n{NAMES}\nroboflow:\n  version: 1",
    "backslashes": f"train: .\\images\\train\\\nval: images\\val\n{NAMES}",
    "another machine's path": f"path: /content/datasets/steel\ntrain: images/train\nval: images/val\n{NAMES}",
    "another machine's folders": f"train: D:\\steel\\images\\train\nval: /home/me/steel/images/val\n{NAMES}",
    "a path from the working folder": f"path: 钢 板\ntrain: images/train\nval: images/val\n{NAMES}",
    "a download script": f"train: images/train\nval: images/val\n{NAMES}\ndownload: |\n  open('ran', 'w')",
}


@pytest.fixture
def root():
    root = Path("钢 板")
    for name in ("images/train/A.JPG", "images/train/b c.png", "images/val/划痕.jpeg"):
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(DEMO_DATA / "images/val/000.jpg", root / name)
    for stray in (".DS_Store", "._A.JPG", "Thumbs.db"):
        (root / "images/train" / stray).write_text("stray")
    (root / "lists").mkdir()
    (root / "train.txt").write_text("./images/train/A.JPG\r\n\r\nC:\\old\\images\\train\\b c.png\r\n")
    (root / "lists/val.txt").write_text("images/val/划痕.jpeg", "utf-8-sig")
    (root / "classes.names").write_text("scratch\nno\n\n")
    return root


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("form", FORMS)
def test_each_form_of_data_yaml_gives_the_same_dataset(root, form, encoding):
    (root / "data.yaml").write_text(FORMS[form], encoding, newline="\r\n")
    dataset = open_dataset(root / "data.yaml")
    found = [
        [Path(image).resolve().relative_to(root.resolve()).as_posix() for image in split]
        for split in (dataset.train, dataset.val)
    ]
    assert found == [["images/train/A.JPG", "images/train/b c.png"], ["images/val/划痕.jpeg"]]
    assert dataset.names == ("scratch", "no")
    assert dataset.annotations is None
    assert not Path("ran").exists()


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("train:\timages/train\n\tval: x", "not valid YAML"),
        ("train: images/absent", "no images at"),
        ("train: /old/valid/images", "no images at"),
        ("train: images/train\nnc: 3\nnames: [a, b]", "do not add up"),
        ("train: images/train\nnames: {1: a, 2: b}", "do not add up"),
    ],
)
def test_a_data_yaml_that_cannot_be_followed_names_the_cause(root, text, cause):
    (root / "data.yaml").write_text(text)
    with pytest.raises(deploykit.DeploykitError, match=cause):
        open_dataset(root)


@pytest.mark.parametrize(
    "text",
    [
        "1 0.5 0.5 0.2 0.4",
        "\ufeff1.0\t.5  5e-1 0.2 0.4 \r\n\r\n \r\n",
        "1 0.4 0.3 0.6 0.35 0.55 0.7 0.45 0.6\r",
    ],
)
def test_each_form_of_a_label_gives_the_same_box(text):
    Path("a.txt").write_bytes(text.encode())
    np.testing.assert_allclose(read_boxes("a.jpg"), [[1, 0.4, 0.3, 0.6, 0.7]])


def read_boxes(image, keypoints=0):
    return [[each.class_index, *each.box] for each in YoloAnnotations().objects_in(image, (10, 10), keypoints)]


def test_keypoints_are_no_polygon_and_no_label_file_is_background():
    Path("a.txt").write_text("1 0.5 0.5 0.2 0.4 0.9 0.9 2")
    np.testing.assert_allclose(read_boxes("a.jpg", keypoints=1), [[1, 0.4, 0.3, 0.6, 0.7]])
    assert read_boxes("absent.jpg") == []


@pytest.mark.parametrize("text", ["1 0,5 0,5 0,2 0,4", "1 80 80 32 64", "pit 0.5 0.5 0.2 0.4", "1 0.5 0.5 0.2 0.4 0.9"])
def test_a_label_that_is_something_else_names_its_line(text):
    Path("a.txt").write_text(f"\n{text}")
    with pytest.raises(deploykit.DeploykitError, match="Line 2"):
        read_boxes("a.jpg")


def test_grey_alpha_16_bit_and_rotated_images_read_alike():
    grey = np.random.default_rng(0).integers(256, size=(6, 9), dtype=np.uint8)
    for name, pixels in {"grey": grey, "alpha": np.dstack([grey] * 4), "deep": grey.astype(np.uint16) * 257}.items():
        cv2.imwrite(f"{name}.png", pixels)
    exif = Image.Exif()
    exif[0x0112] = 6  # The camera was turned.
    Image.fromarray(np.rot90(grey)).save("turned.png", exif=exif)
    for name in ("grey", "alpha", "deep", "turned"):
        np.testing.assert_array_equal(read_image(f"{name}.png"), np.dstack([grey] * 3))


def test_corrupt_and_huge_images_are_counted_and_the_dataset_is_left_as_it_was(few_images):
    data = Path(shutil.copytree(few_images, "data"))
    whole = (data / "images/val/000.jpg").read_bytes()
    (data / "images/val/cut.jpg").write_bytes(whole[: len(whole) // 2])
    (data / "images/val/empty.jpg").touch()
    (data / "images/val/huge.ppm").write_bytes(b"P6 60000 60000 255 ")
    earlier = contents(data)
    result = deploykit.export(DEMO, data=data, precision="fp32")
    assert result.parity.images == 16
    assert "Skipped 3 unreadable" in result.notes[-1]
    assert contents(data) == earlier


def test_class_folders_a_flat_folder_and_a_video(root):
    shutil.copytree(root / "images/train", "classes/train/pit")
    shutil.copytree(root / "images/val", "classes/train/rust")
    assert open_dataset(Path("classes")).names == ("pit", "rust")
    assert open_dataset(root / "images/train").names == ()
    writer = cv2.VideoWriter("clip.avi", cv2.VideoWriter.fourcc(*"MJPG"), 10, (32, 32))
    for shade in range(0, 200, 10):
        writer.write(np.full((32, 32, 3), shade, np.uint8))
    writer.release()
    video = open_dataset(Path("clip.avi"))
    assert max(video.read(item).mean() for item in video.train) < min(video.read(item).mean() for item in video.val)
