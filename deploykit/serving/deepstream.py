"""Writes a configuration for DeepStream's nvinfer, with its labels and its engine.

The keys and their numbers are those of the Gst-nvinfer page in NVIDIA's DeepStream documentation.
"""

from deploykit.core.choices import Interpolation, Precision, Resize, TaskName
from deploykit.core.errors import DeploykitError
from deploykit.core.signature import Preprocessing, Signature, TensorSpec
from deploykit.serving import Package, one_line
from deploykit.tasks.candidate_boxes import MOST_DETECTIONS

Settings = dict[str, object]

_NETWORK_MODES = {Precision.FP32: 0, Precision.INT8: 1, Precision.FP16: 2}
# network-type
_DETECTOR = 0
_CLASSIFIER = 1
_OTHER_NETWORK = 100
# process-mode
_ON_FRAMES = 1
_ON_DETECTED_OBJECTS = 2
# model-color-format
_RGB = 0
_BGR = 1
_GREY = 2
# scaling-filter, whose default is the nearest neighbour
_BILINEAR = 1
# gie-unique-id, of a detector and of a model that runs on its objects
_PRIMARY_ID = 1
_SECONDARY_ID = 2
# cluster-mode
_NMS = 2
_NO_CLUSTERING = 4

_PARSER_LIBRARY = "libnvdsinfer_custom_impl_Yolo.so"


def require_readable(signature: Signature) -> Preprocessing:
    """Raises unless nvinfer can feed this model and parse its outputs. Returns the preprocessing that it must do.

    nvinfer computes `factor * (pixel - offset)` into floats, and its parser for detectors reads rows of six numbers.
    """
    is_detector = _network_type(signature) == _DETECTOR
    preprocessing = signature.preprocessing
    if is_detector and not signature.names:
        raise DeploykitError(
            "DeepStream needs the classes, and the bundle names none.", "Export with --data, a dataset that does."
        )
    if preprocessing is None:
        raise DeploykitError(
            "DeepStream feeds images, and the bundle does not say how.", "Export with --mean and --std."
        )
    if signature.inputs[0].takes_frames:
        raise DeploykitError("DeepStream normalizes frames itself.", "Export without --raw-input and --frame.")
    if len(set(preprocessing.std)) > 1:
        raise DeploykitError(
            "DeepStream has one scale for all channels.", "Export with one --std, and check the accuracy with --data."
        )
    if preprocessing.resize in (Resize.CROP, Resize.SQUASH):
        raise DeploykitError("DeepStream cannot crop the centre.", "Export with --resize stretch.")
    if is_detector and not signature.part("labels"):
        raise DeploykitError(
            "DeepStream's parser reads rows of corners, score and class.", f"Export with --top-k {MOST_DETECTIONS}."
        )
    return preprocessing


def package(
    signature: Signature, precision: Precision, conf: float, iou: float, engine: bytes, dla: int | None
) -> Package:
    """Returns nvinfer's files for an engine. `dla` is the DLA core that it was built for, if any."""
    preprocessing = require_readable(signature)
    spec = signature.inputs[0]
    network_type = _network_type(signature)
    is_secondary = signature.task == TaskName.LANDMARKS
    # There is no onnx-file, since nvinfer would build from it and ignore the layers that the plan keeps in FP32.
    settings: Settings = {
        "gpu-id": 0,
        "gie-unique-id": _SECONDARY_ID if is_secondary else _PRIMARY_ID,
        "model-engine-file": "model.engine",
        "labelfile-path": "labels.txt",
        "batch-size": spec.shape[0],
        "infer-dims": ";".join(map(str, spec.shape[1:])),
        "network-mode": _NETWORK_MODES[precision],
        "network-type": network_type,
        "process-mode": _ON_DETECTED_OBJECTS if is_secondary else _ON_FRAMES,
        **_preprocessing_settings(spec, preprocessing),
    }
    if dla is not None:
        settings |= {"enable-dla": 1, "use-dla-core": dla}

    sections = {"property": settings}
    notes = []
    if is_secondary:
        settings["operate-on-gie-id"] = _PRIMARY_ID
        notes.append(
            "nvinfer crops each face's box as it is. Make it a square of 1.2 times its size first, as in training."
        )
    if preprocessing.interpolation is not Interpolation.OPENCV:
        notes.append("The model was judged on antialiased images. nvinfer resizes otherwise, so some answers differ.")
    if network_type == _DETECTOR:
        settings |= {
            "num-detected-classes": len(signature.names),
            "cluster-mode": _NMS if signature.top_k else _NO_CLUSTERING,
            "parse-bbox-func-name": "NvDsInferParseYolo",
            "custom-lib-path": _PARSER_LIBRARY,
        }
        sections["class-attrs-all"] = {"pre-cluster-threshold": conf, "nms-iou-threshold": iou, "topk": MOST_DETECTIONS}
        notes.append(f"Put {_PARSER_LIBRARY}, from the DeepStream-Yolo project, beside the configuration.")
    elif network_type == _CLASSIFIER:
        settings["classifier-threshold"] = conf
    else:
        settings["output-tensor-meta"] = 1
        notes.append("nvinfer has no parser for these outputs, so it attaches them to each frame as tensors.")

    separator = ";" if network_type == _CLASSIFIER else "\n"
    labels = separator.join(map(one_line, signature.names)) + "\n"
    files = {"nvinfer.txt": _as_ini(sections).encode(), "labels.txt": labels.encode(), "model.engine": engine}
    return Package(files, notes)


def _network_type(signature: Signature) -> int:
    if signature.task == TaskName.DETECT and signature.head is None:  # The parser reads no other layout.
        return _DETECTOR
    # nvinfer's threshold for a classifier would make no sense on logits.
    if signature.task == TaskName.CLASSIFY and signature.part("probabilities"):
        return _CLASSIFIER
    return _OTHER_NETWORK


def _preprocessing_settings(spec: TensorSpec, preprocessing: Preprocessing) -> Settings:
    channel_order = _BGR if preprocessing.bgr else _RGB
    means = (preprocessing.mean * spec.channels)[: spec.channels]  # A single mean serves every channel.
    return {
        "model-color-format": _GREY if spec.channels == 1 else channel_order,
        "net-scale-factor": f"{1 / 255 / preprocessing.std[0]:.10g}",
        "offsets": ";".join(f"{255 * mean:.7g}" for mean in means),
        "maintain-aspect-ratio": int(preprocessing.resize in (Resize.LETTERBOX, Resize.PAD)),
        "symmetric-padding": int(preprocessing.resize is Resize.LETTERBOX),
        "scaling-filter": _BILINEAR,
    }


def _as_ini(sections: dict[str, Settings]) -> str:
    lines = []
    for name, settings in sections.items():
        lines.append(f"[{name}]")
        lines += [f"{key}={value}" for key, value in settings.items()]
        lines.append("")
    return "\n".join(lines)
