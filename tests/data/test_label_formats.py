"""COCO JSON and Pascal VOC, in the layouts that each tool exports, give the score that YOLO labels give."""

from pathlib import Path

import numpy as np
import pytest
import shapes
from conftest import run
from shape_models import SIZE, OtherDetector, Yolo

import deploykit
from deploykit.data.opening import open_dataset

TRAIN, VAL = shapes.splits(train=4, val=16).values()
FLOAT = {"imgsz": SIZE, "precision": "fp32"}


@pytest.fixture(scope="module")
def exported(backbone, tmp_path_factory):
    root = tmp_path_factory.mktemp("yolo")
    data = shapes.write_yolo(root / "set", "detect", {"train": TRAIN, "val": VAL})
    return deploykit.export(Yolo(backbone, "detect"), data=data, output=root / "bundle", **FLOAT)


def with_parent(content):
    """Roboflow adds a category that no object has, and that may have the name of a real one."""
    children = [category | {"supercategory": "bar"} for category in content["categories"]]
    return content | {"categories": [{"id": 0, "name": "bar", "supercategory": "none"}, *children]}


def roboflow():
    for split, scenes in (("train", TRAIN), ("valid", VAL), ("test", TRAIN)):
        content = with_parent(shapes.coco_content(scenes))
        shapes.write_coco(f"set/{split}/_annotations.coco.json", f"set/{split}", scenes, content)


def cvat():
    for split, scenes in (("Train", TRAIN), ("Validation", VAL)):
        content = shapes.coco_content(scenes, ids=(2, 1))
        for annotation in content["annotations"]:
            annotation |= {"segmentation": [], "attributes": {"occluded": False, "rotation": 0.0}}
        shapes.write_coco(f"set/annotations/instances_{split}.json", f"set/images/{split}", scenes, content)


def label_studio():
    content = shapes.coco_content(VAL, ids=(0, 1), folder="..\\..\\label-studio\\media\\upload\\3\\")
    for image in content["images"]:
        image |= {"width": None, "height": None}
    shapes.write_coco("set/result.json", "set/images", VAL, content)


def coco_itself():
    for split, scenes in (("train2017", TRAIN), ("val2017", VAL)):
        content = shapes.coco_content(scenes, ids=(17, 90))
        content["categories"] = [{"id": 90, "name": "Oval "}, {"id": 17, "name": "BAR"}, {"id": 3, "name": "unused"}]
        shapes.write_coco(f"set/annotations/instances_{split}.json", f"set/{split}", scenes, content)
        Path(f"set/annotations/captions_{split}.json").write_text("{}")


def voc_itself():
    Path("set/ImageSets/Main").mkdir(parents=True)
    for split, scenes in (("train", TRAIN), ("val", VAL)):
        shapes.write_voc("set/Annotations", "set/JPEGImages", scenes, prefix=split)
        Path(f"set/ImageSets/Main/{split}.txt").write_text("".join(f"{split}{n}\r\n" for n in range(len(scenes))))


def voc_by_roboflow():
    shapes.write_voc("set/train", "set/train", TRAIN)
    shapes.write_voc("set/valid", "set/valid", VAL)


def voc_by_label_studio():
    shapes.write_voc("set/Annotations", "set/images", VAL)
    for file in Path("set/Annotations").iterdir():
        part = "<part><name>end</name><bndbox><xmin>1</xmin></bndbox></part><name>"
        file.write_text(file.read_text().replace("<name>", part).replace(">96<", ">0<"), "utf-16")


@pytest.mark.parametrize(
    "write", [roboflow, cvat, label_studio, coco_itself, voc_itself, voc_by_roboflow, voc_by_label_studio]
)
def test_each_tools_export_gives_the_same_score(exported, write):
    write()
    accuracy = deploykit.check(exported.folder, data="set").parity.accuracy
    assert accuracy.images == len(VAL)
    assert accuracy.exported == pytest.approx(exported.parity.accuracy.exported, abs=0.01)


def test_a_json_file_can_be_named_itself(exported):
    coco_itself()
    accuracy = deploykit.check(exported.folder, data="set/annotations/instances_val2017.json").parity.accuracy
    assert accuracy.exported == pytest.approx(exported.parity.accuracy.exported, abs=0.01)


def test_a_model_with_no_names_takes_the_datasets_without_the_parent(backbone):
    roboflow()
    model = OtherDetector(backbone, "ssd")
    accuracy = deploykit.export(model, data="set", resize="letterbox", **FLOAT).parity.accuracy
    assert [name for name, score, _ in accuracy.by_class if score > 40] == ["bar", "oval"]


def test_names_are_also_offered_at_their_ids_for_a_model_that_keeps_the_gaps():
    file = shapes.write_coco("set/a.json", "set", VAL, shapes.coco_content(VAL, ids=(3, 1)))
    dataset = open_dataset(file)
    assert dataset.names == ("oval", "bar")
    assert dataset.names_by_id == ("class_0", "oval", "class_2", "bar")


def test_a_name_is_one_class_however_its_accents_are_encoded():
    voc_by_roboflow()
    for number, file in enumerate(Path("set").glob("*/*.xml")):
        file.write_text(file.read_text().replace("bar", ("b\u00e4r", "ba\u0308r")[number % 2]), "utf-8")
    assert open_dataset(Path("set")).names == ("b\u00e4r", "oval")


def test_a_difficult_object_counts_neither_way(exported):
    voc_by_roboflow()
    for file in Path("set/valid").glob("*.xml"):
        file.write_text(file.read_text().replace("oval</name><difficult>0", "oval</name><difficult>1"))
    by_class = deploykit.check(exported.folder, data="set").parity.accuracy.by_class
    assert by_class == [pytest.approx(exported.parity.accuracy.by_class[0])]


def test_cvats_rotation_makes_an_oriented_box():
    content = shapes.coco_content(VAL)
    shape = VAL[0].shapes[0]
    upright = [*(shape.centre - shape.size / 2), *shape.size]
    content["annotations"][0] |= {"bbox": upright, "attributes": {"rotation": np.degrees(shape.angle)}}
    dataset = open_dataset(shapes.write_coco("set/a.json", "set", VAL, content))
    found = dataset.annotations.objects_in(dataset.train[0], (shapes.HEIGHT, shapes.WIDTH), 0)[0]
    np.testing.assert_allclose(found.polygons[0] * (shapes.WIDTH, shapes.HEIGHT), shape.corners)


@pytest.mark.parametrize(
    ("section", "change", "cause"),
    [
        ("annotations", {"category_id": 7}, "no category has the id 7"),
        ("annotations", {"image_id": 7}, "no image has the id 7"),
        ("annotations", {"bbox": [1, 2, 3]}, "annotations.0.bbox"),
        ("annotations", {"bbox": [1, 2, 3, float("nan")]}, "annotations.0.bbox"),
        ("annotations", {"bbox": None, "segmentation": []}, "no bbox"),
        ("annotations", {"segmentation": {"size": [72, 96], "counts": [5, 5]}}, "do not fill"),
        ("annotations", {"segmentation": {"size": [10**6, 10**6], "counts": [10**12]}}, "has the size"),
        ("images", {"id": 101}, "the same id"),
        ("images", {"width": 72, "height": 96}, "EXIF"),
        ("categories", {"name": "rod"}, "classes that the model lacks: rod"),
    ],
)
def test_a_fault_in_the_json_is_named(exported, section, change, cause):
    content = shapes.coco_content(VAL)
    content[section][0] |= change
    outcome = run("check", exported.folder, "--data", shapes.write_coco("set/a.json", "set", VAL, content))
    assert outcome.exit_code == 2
    assert cause in outcome.stderr


@pytest.mark.parametrize(
    ("before", "after", "cause"),
    [("</annotation>", "", "no element found"), (".", ",", "which is not a number"), ("name>", "label>", "no <name>")],
)
def test_a_fault_in_the_xml_is_named(exported, before, after, cause):
    voc_by_roboflow()
    file = Path("set/valid/0.xml")
    file.write_text(file.read_text().replace(before, after))
    outcome = run("check", exported.folder, "--data", "set")
    assert outcome.exit_code == 2
    assert "0.xml" in outcome.stderr
    assert cause in outcome.stderr


def test_json_of_another_kind_leaves_a_folder_of_images_as_it_is():
    file = shapes.write_coco("set/result.json", "set", VAL, [{"score": 1}])
    assert open_dataset(Path("set")).annotations is None
    with pytest.raises(deploykit.DeploykitError, match="not COCO JSON"):
        open_dataset(file)


def test_two_files_for_one_split_are_not_chosen_between():
    for name in ("first", "second"):
        shapes.write_coco(f"set/annotations/{name}.json", "set/images", VAL, shapes.coco_content(VAL))
    with pytest.raises(deploykit.DeploykitError, match="Name one of them"):
        open_dataset(Path("set"))
