"""`--names`, and the arguments in `--arch`."""

from pathlib import Path

import pytest
import timm
import torch
from conftest import run
from helpers import save_checkpoint
from torch import nn

import deploykit
from deploykit.bundle.reading import Bundle
from deploykit.sources.loading import open_source
from deploykit.sources.options import SourceOptions

NAMES = ("cat", "guinea pig", "Möwe")
CLASSIFIER = {"task": "classify", "mean": 0.5, "target": "onnxruntime", "imgsz": 8}


def network(classes=10, *, act="relu"):
    activation = {"relu": nn.ReLU, "tanh": nn.Tanh}[act]()
    return nn.Sequential(nn.Conv2d(3, classes, 1), activation, nn.AdaptiveAvgPool2d(1), nn.Flatten())


@pytest.mark.parametrize(
    "given", ["cat,guinea pig,Möwe", " cat, guinea pig , Möwe", list(NAMES), "labels.TXT", Path("labels")]
)
def test_each_way_of_giving_names_gives_the_same(given):
    for file in ("labels.TXT", "labels"):
        Path(file).write_bytes("cat \r\nguinea pig\r\nMöwe\r\n\r\n".encode("utf-8-sig"))
    assert SourceOptions(names=given).names == NAMES


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        ("cat,,dog", "has an empty name"),
        ("gap.txt", "has an empty name"),
        ("absent.txt", "absent.txt does not exist"),
        ("data.yaml", "Give it to --data"),
        ("cat,dog", "--names has 2 names, but the model has 3 classes"),
    ],
)
def test_names_that_cannot_be_right_are_refused(given, cause):
    Path("gap.txt").write_text("cat\n\ndog\n")
    with pytest.raises(deploykit.DeploykitError, match=cause):
        deploykit.export(network(3), names=given, **CLASSIFIER)


def test_given_names_replace_the_checkpoints_and_check_holds_the_bundle_to_them():
    model = network(3)
    model.names = ["a", "b", "c"]
    folder = deploykit.export(save_checkpoint("best.pt", model), names=NAMES, **CLASSIFIER).folder
    assert Bundle.open(folder).manifest.signature.names == NAMES
    check = ("check", "best.pt", folder, "--mean", 0.5, "--names")
    assert run(*check, ",".join(NAMES)).exit_code == 0
    assert run(*check, ",".join(reversed(NAMES))).exit_code == 1


@pytest.mark.parametrize("arguments", ["(3, act='tanh')", ' ( classes = 3, act="tanh", ) '])
def test_an_architecture_takes_arguments(arguments):
    torch.save(network(3).state_dict(), "weights.pth")
    with open_source(Path("weights.pth"), SourceOptions(arch=f"{__name__}:network{arguments}", imgsz=8)) as source:
        assert "Tanh" in {node.op_type for node in source.traced_model.graph}


def test_timm_takes_arguments_and_still_downloads_nothing():
    torch.save(timm.create_model("test_resnet", num_classes=3, act_layer="tanh").state_dict(), "weights.pth")
    arch = "timm:test_resnet(act_layer='tanh', pretrained=True)"
    with open_source(Path("weights.pth"), SourceOptions(arch=arch, imgsz=32)) as source:
        assert "Tanh" in {node.op_type for node in source.traced_model.graph}


@pytest.mark.parametrize(
    ("arch", "cause"),
    [
        (f"{__name__}:network(open('ran', 'w'))", "cannot be read"),
        (f"{__name__}:network(act=tanh)", "cannot be read"),
        (f"{__name__}:network(3", "cannot be read"),
        (f"{__name__}:network(3)(4)", "cannot be read"),
        (f"{__name__}:network(depth=3)", "could not build the model.*depth"),
        ("mobileone_s0(3)", "takes no arguments"),
    ],
)
def test_arguments_that_cannot_be_right_are_refused(arch, cause):
    torch.save(network(3).state_dict(), "weights.pth")
    with pytest.raises(deploykit.DeploykitError, match=cause):
        deploykit.inspect("weights.pth", arch=arch, imgsz=8)
    assert not Path("ran").exists()
