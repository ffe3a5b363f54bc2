"""Each task's score beside Ultralytics' validator and pycocotools, and the time and memory that scoring takes"""

import contextlib
import io
import json
import shutil
import statistics
import sys
from pathlib import Path

import cv2
import numpy as np
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval
from ultralytics import YOLO

import deploykit
from benchmarks.common import (
    DATA,
    DEMO_MODEL,
    MODELS,
    NO_SLOWER,
    ROOT,
    WORK,
    YOLO11,
    command,
    judge,
    process,
    record,
)
from deploykit.bundle.reading import Bundle
from deploykit.data.image_sets import images_to_check
from deploykit.data.opening import open_dataset
from deploykit.data.yolo_labels import label_file

sys.path.append(str(ROOT / "tests"))
import shapes

_HERE = WORK / "tasks"
_POSE = MODELS / "yolo11n-pose.pt"
_POSE_OPTIONS = {"imgsz": 320, "data": DATA / "coco-pose"}
_MOST_DIFFERENCE = 0.3
_MANY_IMAGES = 5000
_RUNS = 5
_VALIDATE = """
import sys, ultralytics
model, data, size = sys.argv[1:]
ultralytics.YOLO(model).val(data=data, imgsz=int(size), plots=False, project=data + ".runs")
"""


def trained(task, architecture):
    """Returns a checkpoint that Ultralytics has trained, once, on generated shapes, and its dataset."""
    data = shapes.write_yolo(_HERE / task, task, shapes.splits(train=320, val=300))
    checkpoint = _HERE / f"{task}_run" / "weights" / "best.pt"
    if not checkpoint.exists():
        options = {"epochs": 20, "imgsz": 128, "nbs": 16, "mosaic": 0, "val": False, "plots": False, "amp": False}
        YOLO(architecture).train(data=str(data), workers=0, project=_HERE, name=f"{task}_run", exist_ok=True, **options)
    return checkpoint, data


def _writable_copy(name):
    """Ultralytics writes a cache beside the labels."""
    return shutil.copytree(DATA / name, _HERE / name, copy_function=shutil.copyfile, dirs_exist_ok=True) / "data.yaml"


def _size_of(folder):
    return Bundle.open(folder).manifest.signature.inputs[0].size[0]


def _beside_ultralytics(name, model, data, keys, **options):
    result = deploykit.export(model, data=data, precision="fp32", output=_HERE / f"{name}_deploy", **options)
    size = _size_of(result.folder)
    validated = YOLO(result.folder / "model.onnx").val(
        data=str(data), imgsz=size, plots=False, project=_HERE, workers=0
    )
    for score, key in zip(result.parity.scores[-len(keys) :], keys, strict=True):
        theirs = 100 * validated.results_dict[f"metrics/mAP50-95({key})"]
        what = f"{name}: {score.metric} is {score.exported:.2f}, and Ultralytics' {theirs:.2f}"
        record(what, abs(score.exported - theirs), at_most=_MOST_DIFFERENCE)


def _coco_as_json():
    """Returns the COCO images' labels as JSON, with gaps in the ids and every tenth object made a crowd."""
    dataset = open_dataset(DATA / "coco")
    images, annotations = [], []
    for image_id, file in enumerate(dataset.val):
        height, width = cv2.imread(file).shape[:2]
        images.append({"id": image_id, "file_name": file, "width": width, "height": height})
        for each in dataset.annotations.objects_in(file, (height, width), 0):
            left, top, right, bottom = np.multiply(each.box, (width, height) * 2).tolist()
            box = [left, top, right - left, bottom - top]
            ids = {"id": len(annotations) + 1, "image_id": image_id, "category_id": 2 * each.class_index + 1}
            annotations.append(ids | {"bbox": box, "area": box[2] * box[3], "iscrowd": int(ids["id"] % 10 == 0)})
    categories = [{"id": 2 * index + 1, "name": name} for index, name in enumerate(dataset.names)]
    file = _HERE / "instances.json"
    file.write_text(json.dumps({"info": {}, "images": images, "annotations": annotations, "categories": categories}))
    return file


def _beside_pycocotools():
    """Both score the same detections, so this compares the reading of the labels, the matching and the averaging."""
    file = _coco_as_json()
    result = deploykit.export(MODELS / "yolov5n.onnx", data=file, precision="fp32", output=_HERE / "json_deploy")
    content = json.loads(file.read_text())
    image_ids = {image["file_name"]: image["id"] for image in content["images"]}
    rows = []
    with deploykit.load(result.folder, provider="cpu") as predictor:
        for batch in images_to_check(open_dataset(file), predictor.task, seed=0, count="all"):
            found = predictor.task.decode(predictor.runtime(batch.feeds), 0)
            item, image_size, (left, top, width, height) = batch.labels[0].image
            fractions = (found.corners.reshape(-1, 2, 2) - (left, top)) / (width, height)
            corners = (fractions * image_size[::-1]).reshape(-1, 4)
            sizes = corners[:, 2:] - corners[:, :2]
            ids = np.full(len(corners), image_ids[item])
            rows.append(np.c_[ids, corners[:, :2], sizes, found.scores, 2 * found.classes + 1])
    with contextlib.redirect_stdout(io.StringIO()):
        truth = COCO(file)
        evaluation = COCOeval(truth, truth.loadRes(np.concatenate(rows)), "bbox")
        evaluation.evaluate()
        evaluation.accumulate()
        evaluation.summarize()
    ours, theirs = result.parity.accuracy.exported, 100 * evaluation.stats[0]
    what = f"yolov5n on COCO JSON: mAP50-95 is {ours:.2f}, and pycocotools' {theirs:.2f}"
    record(what, abs(ours - theirs), at_most=_MOST_DIFFERENCE)


def _pose_in_int8():
    for seed in range(3):
        result = deploykit.export(_POSE, precision="int8", seed=seed, output=_HERE / "pose_int8", **_POSE_OPTIONS)
        (keypoints,) = result.parity.part_accuracy
        record(f"pose in INT8, seed {seed}: keypoint mAP lost, of {keypoints.reference:.1f}", keypoints.loss, at_most=1)
        record("  box mAP lost", result.parity.accuracy.loss, at_most=1)
        record("  share of the work in INT8", judge().share(result.folder / "model.onnx")["share"], at_least=90)
    parity = deploykit.check(_POSE, MODELS / "yolo11n-pose.ort-int8.onnx", max_drop=2.5, **_POSE_OPTIONS).parity
    for score in parity.scores:
        record(f"pose by ONNX Runtime's quantizer: {score.metric} lost", score.loss)
    record("  refused at --max-drop 2.5", not parity.passed, at_least=1)


def _many_images(model, count):
    """Returns a dataset in which the model's `val` images are repeated."""
    root, own = _HERE / f"{model.name}_{count}", model.options["data"]
    (root / "images" / "val").mkdir(parents=True, exist_ok=True)
    (root / "labels" / "val").mkdir(parents=True, exist_ok=True)
    images = open_dataset(own).val
    for number in range(count):
        image = Path(images[number % len(images)])
        shutil.copyfile(image, root / "images" / "val" / f"{number}{image.suffix}")
        shutil.copyfile(label_file(str(image)), root / "labels" / "val" / f"{number}.txt")
    (root / "data.yaml").write_text((own / "data.yaml").read_text().replace("images/train", "images/val"))
    return root / "data.yaml"


def _scoring_many_images(model):
    """`check` runs and scores two graphs, where the validator runs one."""
    output = _HERE / f"{model.name}_for_many"
    bundle = deploykit.export(MODELS / model.file, target="onnxruntime", output=output, **model.options).folder
    few, many = _many_images(model, _MANY_IMAGES // 10), _many_images(model, _MANY_IMAGES)
    ours, theirs = [], []
    for _ in range(_RUNS):
        ours.append(command("check", bundle, "--data", many, "--val-images", "all"))
        theirs.append(process("-c", _VALIDATE, bundle / "model.onnx", many, _size_of(bundle)))
    assert not any(run.code for run in (*ours, *theirs))
    our_seconds, their_seconds = (statistics.median(run.seconds for run in runs) for runs in (ours, theirs))
    what = f"{model.name}: {_MANY_IMAGES} images in {our_seconds:.0f} s, and the validator in {their_seconds:.0f} s"
    record(what, their_seconds / our_seconds, at_least=NO_SLOWER)
    record("  peak memory of the validator, in GB", theirs[0].gigabytes)
    record("  peak memory, in GB", ours[0].gigabytes)
    record("  on a tenth of the images", command("check", bundle, "--data", few, "--val-images", "all").gigabytes)


def measure():
    _HERE.mkdir(parents=True, exist_ok=True)
    _beside_ultralytics("yolo11n_partial", MODELS / "yolo11n_partial.pt", _writable_copy("neu-det"), "B", code=MODELS)
    _beside_ultralytics("yolo11n-pose", _POSE, _writable_copy("coco-pose"), "BP", imgsz=320)
    _beside_ultralytics("yolo11n-seg", *trained("segment", "yolo11n-seg.yaml"), "BM")
    _beside_ultralytics("yolo11n-obb", *trained("obb", "yolo11n-obb.yaml"), "B")
    _beside_pycocotools()
    _pose_in_int8()
    for model in (DEMO_MODEL, YOLO11):
        _scoring_many_images(model)
