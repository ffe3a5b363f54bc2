"""The C++ example, on ONNX Runtime's own C++ library, and the schema that describes what it reads."""

import json
import subprocess

import cv2
import numpy as np
from conftest import DEMO, DEMO_DATA, ROOT

import deploykit
from deploykit.core.signature import Signature

SOURCES = ROOT / "examples" / "cpp"


def test_it_finds_the_same_boxes_as_python(tools, few_images, demo_export):
    includes = [f"-isystem{tools / folder}" for folder in ("include", "include/onnxruntime/core/session")]
    libraries = [f"-L{tools / 'lib'}", f"-Wl,-rpath,{tools / 'lib'}", "-lonnxruntime"]
    files = [SOURCES / "detect.cpp", SOURCES / "onnxruntime.cpp"]
    subprocess.run(["g++", "-std=c++17", "-Wall", "-Werror", *includes, *files, *libraries, "-o", "detect"], check=True)

    folder = deploykit.export(DEMO, frame="400x250", top_k=100, target="onnxruntime", data=few_images).folder
    images = sorted((DEMO_DATA / "images" / "val").iterdir())[:12]
    frames = [cv2.resize(cv2.imread(str(image)), (400, 400))[75:325] for image in images]
    done = subprocess.run(["./detect", folder], input=np.array(frames).tobytes(), capture_output=True, check=True)
    in_cpp = [json.loads(line)["detections"] for line in done.stdout.splitlines()]
    in_python = deploykit.load(folder)(frames)
    assert sum(map(len, in_python)) > len(frames)
    for got, wanted in zip(in_cpp, in_python, strict=True):
        assert [each["name"] for each in got] == [wanted.names[label] for label in wanted.classes]
        np.testing.assert_allclose(np.reshape([each["box"] for each in got], (-1, 4)), wanted.boxes, atol=0.01)
        np.testing.assert_allclose([each["score"] for each in got], wanted.scores, atol=1e-4)

    for bundle, message in ((demo_export[1], "--frame and --top-k"), (folder, "ends within a frame")):
        refused = subprocess.run(["./detect", bundle], input="half a frame", capture_output=True, text=True)
        assert refused.returncode == 2
        assert message in refused.stderr


def test_the_published_schema_is_that_of_the_signature():
    """After a change, write the file again with `make docs/signature.schema.json`."""
    published = json.loads((ROOT / "docs" / "signature.schema.json").read_text())
    assert published == Signature.model_json_schema()
