"""Generated pictures of tilted bars and ovals, with their labels in every format that deploykit reads."""

import json
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np
from PIL import Image

NAMES = ("bar", "oval")
WIDTH, HEIGHT = 96, 72
KEYPOINTS = 3  # They are the two ends and the centre.
_COLOURS = ((60, 90, 220), (200, 170, 50))


class Shape(NamedTuple):
    label: int
    centre: np.ndarray
    size: np.ndarray
    angle: float

    def _placed(self, points):
        cos, sin = np.cos(self.angle), np.sin(self.angle)
        return self.centre + (np.asarray(points) * self.size / 2) @ [[cos, sin], [-sin, cos]]

    @property
    def corners(self):
        return self._placed([[-1, -1], [1, -1], [1, 1], [-1, 1]])

    @property
    def outline(self):
        turns = np.linspace(0, 2 * np.pi, 16, endpoint=False)
        return self._placed(np.c_[np.cos(turns), np.sin(turns)]) if self.label else self.corners

    @property
    def keypoints(self):
        return self._placed([[-1, 0], [0, 0], [1, 0]])

    @property
    def box(self):
        return np.r_[self.outline.min(0), self.outline.max(0)]


class Scene(NamedTuple):
    pixels: np.ndarray
    shapes: list[Shape]
    classes: np.ndarray  # It is 0 on the background, and one more than its label on a shape.


def scenes(count, seed, height=HEIGHT):
    """Each has a shape in its left half, its right half, both or neither."""
    rng = np.random.default_rng(seed)
    for _ in range(count):
        pixels = cv2.resize(rng.uniform(40, 150, (3, 4, 3)), (WIDTH, height)).astype(np.uint8)
        classes = np.zeros((height, WIDTH), np.uint8)
        shapes = []
        for middle in (24, 72):
            if rng.random() < 0.85:
                centre = np.array([middle + rng.uniform(-3, 3), rng.uniform(20, height - 20)])
                shape = Shape(int(rng.integers(2)), centre, rng.uniform((24, 12), (36, 19)), rng.uniform(-0.7, 0.7))
                points = [((shape.outline - 0.5) * 16).round().astype(np.int32)]
                cv2.fillPoly(pixels, points, (_COLOURS[shape.label] + rng.uniform(-30, 30, 3)).tolist(), shift=4)
                cv2.fillPoly(classes, points, shape.label + 1, shift=4)
                shapes.append(shape)
        yield Scene((pixels + rng.normal(0, 6, pixels.shape)).clip(0, 255).astype(np.uint8), shapes, classes)


def splits(train=24, val=40):
    return {"train": list(scenes(train, seed=1)), "val": list(scenes(val, seed=2))}


def _save(path, pixels):
    path.parent.mkdir(parents=True, exist_ok=True)
    cv2.imwrite(str(path), pixels)


def _write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)


def _yolo_line(shape, task):
    size = (WIDTH, HEIGHT)
    top_left, bottom_right = shape.box.reshape(2, 2) / size
    box = [*(top_left + bottom_right) / 2, *bottom_right - top_left]
    numbers = {
        "detect": box,
        "segment": (shape.outline / size).ravel(),
        "obb": (shape.corners / size).ravel(),
        "pose": [*box, *np.c_[shape.keypoints / size, [2] * KEYPOINTS].ravel()],
    }
    return " ".join([str(shape.label), *(f"{number:.6f}" for number in numbers[task])])


def write_yolo(root, task, data=None):
    """Writes a dataset for one of Ultralytics' tasks, and returns its data.yaml."""
    root = Path(root)
    for split, own_scenes in (data or splits()).items():
        for number, scene in enumerate(own_scenes):
            _save(root / f"images/{split}/{number}.png", scene.pixels)
            if task == "semantic":
                _save(root / f"masks/{split}/{number}.png", scene.classes)
            else:
                lines = [_yolo_line(shape, task) for shape in scene.shapes]
                _write(root / f"labels/{split}/{number}.txt", "\n".join(lines))
    names = ["ground", *NAMES] if task == "semantic" else list(NAMES)
    extra = {
        "pose": f"kpt_shape: [{KEYPOINTS}, 3]\nkpt_oks_sigmas: [0.1, 0.05, 0.1]\n",
        "semantic": "masks_dir: masks\n",
    }
    _write(root / "data.yaml", f"train: images/train\nval: images/val\nnames: {names}\n{extra.get(task, '')}")
    return root / "data.yaml"


def coco_content(own_scenes, ids=(1, 2), folder=""):
    """Returns what a COCO JSON file holds. `ids` are those of the two classes."""
    images, annotations = [], []
    for number, scene in enumerate(own_scenes):
        images.append({"id": 100 + number, "file_name": f"{folder}{number}.png", "width": WIDTH, "height": HEIGHT})
        for shape in scene.shapes:
            left, top, right, bottom = shape.box.tolist()
            annotation = {
                "id": len(annotations) + 1,
                "image_id": 100 + number,
                "category_id": ids[shape.label],
                "bbox": [left, top, right - left, bottom - top],
                "area": cv2.contourArea(shape.outline.astype(np.float32)),
                "segmentation": [shape.outline.ravel().tolist()],
                "keypoints": np.c_[shape.keypoints, [2] * KEYPOINTS].ravel().tolist(),
                "num_keypoints": KEYPOINTS,
                "iscrowd": 0,
            }
            annotations.append(annotation)
    categories = [{"id": id, "name": name} for id, name in zip(ids, NAMES, strict=True)]
    return {"info": {}, "images": images, "annotations": annotations, "categories": categories}


def write_coco(file, images, own_scenes, content):
    for number, scene in enumerate(own_scenes):
        _save(Path(images, f"{number}.png"), scene.pixels)
    _write(Path(file), json.dumps(content))
    return Path(file)


def voc_text(scene):
    objects = ""
    for shape in scene.shapes:
        sides = zip(("xmin", "ymin", "xmax", "ymax"), shape.box, strict=True)
        box = "".join(f"<{tag}>{value:.3f}</{tag}>" for tag, value in sides)
        objects += f"<object><name>{NAMES[shape.label]}</name><difficult>0</difficult><bndbox>{box}</bndbox></object>\n"
    return f"<annotation>\n<size><width>{WIDTH}</width><height>{HEIGHT}</height></size>\n{objects}</annotation>\n"


def write_voc(labels, images, own_scenes, prefix=""):
    for number, scene in enumerate(own_scenes):
        _save(Path(images, f"{prefix}{number}.png"), scene.pixels)
        _write(Path(labels, f"{prefix}{number}.xml"), voc_text(scene))


def write_palette_mask(file, classes):
    mask = Image.fromarray(classes).convert("P")
    mask.putpalette(np.random.default_rng(0).integers(256, size=768).tolist())
    Path(file).parent.mkdir(parents=True, exist_ok=True)
    mask.save(file)
