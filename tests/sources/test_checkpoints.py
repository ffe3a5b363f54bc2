"""Checkpoints as users really have them."""

import argparse
import copy
import functools
import os
import pickle
import shlex
import subprocess
import sys
import textwrap
import zipfile
from pathlib import Path, PureWindowsPath

import numpy as np
import pytest
import safetensors.torch
import torch
from blocks import seq
from conftest import run
from helpers import assert_equal_outputs, randomised, save_checkpoint
from torch import nn
from torch.nn.utils.fusion import fuse_conv_bn_eval

import deploykit
from deploykit.models.mobileone import MobileOne
from deploykit.sources.loading import open_source
from deploykit.sources.options import SourceOptions
from deploykit.sources.unpickling import load_as_data

PROBE = np.random.default_rng(0).random((1, 3, 32, 32), np.float32)


def layer():
    return nn.Sequential(nn.Conv2d(3, 3, 3, padding=1), nn.BatchNorm2d(3))


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.first = layer()
        self.second = layer()
        self.drop = nn.Dropout()
        self.mix = torch.eye(32)  # A plain attribute, which `float()` does not reach.

    def forward(self, x):
        return self.drop(self.second(self.first(x).relu())) @ self.mix

    def forward_doubled(self, x):
        return 2 * Block.forward(self, x)


class Ema:
    def __init__(self, model):
        self.ema = model
        self.updates = 10


class OnWindows:
    def __reduce__(self):
        from pathlib import WindowsPath

        return WindowsPath, PureWindowsPath("C:/runs/train").parts


def outputs_of(path, **options):
    with open_source(Path(path), SourceOptions(imgsz=32, **options)) as source:
        return source.reference({"input": PROBE})


def wanted_from(model):
    return {"output": model.eval()(torch.tensor(PROBE)).detach().numpy()}


def in_half(model):
    model.mix = model.mix.half()
    return {"model": model.half()}


def half_fused(model):
    model.first = fuse_conv_bn_eval(*model.first)
    return model


def with_optimizer(model):
    optimizer = torch.optim.Adam(model.parameters())
    model(torch.tensor(PROBE)).sum().backward()
    optimizer.param_groups[0]["lr"] = 0
    optimizer.step()
    return {"model": model, "optimizer": optimizer, "optimizer_state": optimizer.state_dict()}


SAVED = {
    "ema alone": lambda model: {"ema": model, "model": None},
    "model alone": lambda model: {"ema": None, "model": model},
    "ema in its wrapper": lambda model: {"ema": Ema(model), "model": Block()},
    "bare": lambda model: model,
    "fp16": in_half,
    "in training mode": lambda model: model.train(),
    "data parallel": nn.DataParallel,
    "half fused": half_fused,
    "optimizer": with_optimizer,
    "windows path": lambda model: {
        "model": model,
        "train_args": {"data": OnWindows()},
        "args": argparse.Namespace(a=1),
    },
    "numpy": lambda model: {"model": model, "fitness": np.float64(0.5), "epoch": np.int64(3), "maps": np.ones(3)},
}


@pytest.mark.parametrize("zipped", [True, False], ids=["zip", "before 1.6"])
@pytest.mark.parametrize("kind", SAVED)
def test_each_way_of_saving_gives_the_same_network(kind, zipped):
    model = randomised(Block()).half().float()
    torch.save(SAVED[kind](copy.deepcopy(model)), "best.pt", _use_new_zipfile_serialization=zipped)
    assert_equal_outputs(wanted_from(model), outputs_of("best.pt"))


def test_cuda_tensors_load_without_a_gpu(monkeypatch):
    model = randomised(Block())
    with monkeypatch.context() as patch:
        patch.setattr(torch.serialization, "location_tag", lambda _: "cuda:3")
        torch.save(model, "best.pt")
    assert b"cuda:3" in Path("best.pt").read_bytes()
    assert_equal_outputs(wanted_from(model), outputs_of("best.pt"))


def test_a_bound_method_as_forward_is_the_one_that_runs():
    model = randomised(Block())
    model.forward = model.forward_doubled
    assert_equal_outputs(wanted_from(model), outputs_of(save_checkpoint("best.pt", model)))


class Head(Block):
    def forward(self, x):
        return self.detect(self, x) + 1


def test_a_forward_held_as_a_plain_function_is_the_one_that_runs():
    """Ultralytics' released pose, segment and OBB checkpoints hold `Detect.forward` in this way."""
    model = randomised(Head())
    model.detect = Block.forward_doubled
    assert_equal_outputs(wanted_from(model), outputs_of(save_checkpoint("best.pt", model)))


def test_a_missing_class_whose_forward_is_held_is_named(monkeypatch):
    model = Block()
    model.forward = model.forward_doubled
    save_checkpoint("best.pt", model)
    monkeypatch.delattr(sys.modules[__name__], "Block")
    assert f"cannot be imported: {__name__}.Block" in run("export", "best.pt").stderr


class LeavesATrace(nn.Module):
    def forward(self, *_):
        Path("ran").mkdir()


class CallsForward:
    def __reduce__(self):
        return LeavesATrace.forward, (None,)


def test_the_loader_never_calls_a_forward_that_it_holds():
    torch.save(CallsForward(), "called.pt")
    assert "a call to forward" in run("export", "called.pt").stderr

    model = LeavesATrace()
    model.append = model.extend = model.add = model.forward
    start = pickle.dumps(model, protocol=2).removesuffix(pickle.STOP)
    for adding in (pickle.NONE + pickle.APPEND, *(b"(N" + opcode for opcode in (pickle.APPENDS, pickle.ADDITEMS))):
        Path("added.pt").write_bytes(start + adding + pickle.STOP)
        with pytest.raises(deploykit.DeploykitError, match="a change to a LeavesATrace"):
            load_as_data(Path("added.pt"))
    assert not Path("ran").exists()


def test_a_checkpoint_with_neither_network_says_so():
    torch.save({"ema": None, "model": None}, "best.pt")
    assert "holds no model" in run("export", "best.pt").stderr


def test_a_function_hidden_in_an_allowed_module_never_runs():
    model = nn.Identity()
    model.forward = functools.partial(os.system, "mkdir ran")
    outcome = run("export", save_checkpoint("bad.pt", model))
    assert outcome.exit_code == 2, outcome.output
    assert not Path("ran").exists()


class Toolkit(nn.Module):
    def train(self, trainer=None, **options):
        Path("ran").mkdir()


def test_a_module_whose_train_starts_a_training_is_no_layer():
    torch.save(nn.Sequential(Toolkit()), "bad.pt")
    outcome = run("export", "bad.pt", "--imgsz", 32)
    assert "not a layer" in outcome.stderr
    assert not Path("ran").exists()


def prefixed(state, prefix):
    return {prefix + key: value for key, value in state.items()}


STATES = {
    "state_dict": lambda state: {"state_dict": state, "epoch": 1},
    "model": lambda state: {"model": prefixed(state, "module.")},
    "compiled": lambda state: prefixed(state, "_orig_mod.module."),
    "lightning": lambda state: {"state_dict": prefixed(state, "net._orig_mod."), "pytorch-lightning_version": "2.6"},
    "safetensors": None,
}


def small():
    return seq(layer(), nn.ReLU(), layer())


@pytest.mark.parametrize("kind", STATES)
def test_each_kind_of_state_dict_loads_whole(kind):
    model = randomised(small())
    if kind == "safetensors":
        safetensors.torch.save_file(model.state_dict(), "weights")
    else:
        torch.save(STATES[kind](model.state_dict()), "weights")
    assert_equal_outputs(wanted_from(model), outputs_of("weights", arch=f"{__name__}:small"))


def test_a_stray_key_beside_a_wrapped_network_is_the_one_that_is_listed():
    torch.save(prefixed(small().state_dict(), "model.") | {"loss.weight": torch.ones(1)}, "weights")
    with pytest.raises(deploykit.DeploykitError, match=r"small. Unexpected: loss.weight.\n"):
        outputs_of("weights", arch=f"{__name__}:small")


def test_a_built_in_architecture_is_recognized_from_its_keys():
    model = MobileOne("s1", 7)
    torch.save(prefixed(model.state_dict(), "model."), "weights")
    assert_equal_outputs(wanted_from(model), outputs_of("weights"))


CODE = """
import torch
from torch import nn

GAIN = 2

class Inner(nn.Conv2d):
    def forward(self, x):
        return GAIN * super().forward(x)

class Outer(nn.Sequential):
    pass
"""
TRAIN = """
torch.save({"model": Outer(Inner(3, 3, 1)), "train_args": {"imgsz": 32}}, "runs/best.pt")
open("trained", "a").write("x")
"""


def trained(file, code, script):
    """Writes the code and saves a checkpoint in another process, so that this one never has the classes."""
    for folder in (Path(file).parent, Path("runs")):
        folder.mkdir(parents=True, exist_ok=True)
    Path(file).write_text(code)
    subprocess.run([sys.executable, *script], check=True)
    return "runs/best.pt"


def advised(outcome):
    """Returns the flags that the error's remedy tells the user to add."""
    return shlex.split(outcome.stderr.splitlines()[-1].removeprefix("Add "))


def test_classes_from_a_script_get_a_remedy_that_works_and_does_not_train():
    checkpoint = trained("my train.py", CODE + TRAIN, ["my train.py"])
    outcome = run("export", checkpoint)
    assert "__main__.Inner, __main__.Outer" in outcome.stderr
    retried = run("export", checkpoint, *advised(outcome))
    assert retried.exit_code == 0, retried.output
    assert Path("trained").read_text() == "x"


def test_a_fork_is_found_nearby_wins_and_is_named_when_it_is_the_wrong_one():
    pytest.importorskip("ultralytics")
    Path("fork/ultralytics").mkdir(parents=True)
    Path("fork/ultralytics/__init__.py").touch()
    script = f"import sys; sys.path.insert(0, 'fork'); from ultralytics.extra import *{TRAIN}"
    file = Path("fork/ultralytics/extra.py")
    checkpoint = trained(file, CODE, ["-B", "-c", script])
    flags = advised(run("export", checkpoint))
    assert flags == ["--code", str(Path("fork").resolve())]
    outcome = run("export", checkpoint, *flags)
    assert outcome.exit_code == 0, outcome.output
    assert hasattr(sys.modules["ultralytics"], "YOLO")

    file.write_text(CODE.replace("GAIN *", "self.gain *"))
    assert f"in Inner at {file.resolve()}:" in run("export", checkpoint, *flags).stderr
    file.write_text("import absent_helper\n" + CODE)
    assert "imports absent_helper, which is not installed" in run("export", checkpoint, *flags).stderr


def test_a_live_module_is_exported_and_left_as_it_was():
    model = randomised(Block()).train().half()
    model.cached = model.first[0].weight * 2
    before = copy.deepcopy(model.state_dict())
    attributes = set(vars(model))
    result = deploykit.export(model, imgsz=32)
    assert result.parity.passed
    assert result.folder == Path("Block_deploy")
    assert model.training
    assert set(vars(model)) == attributes
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert deploykit.check(model, result.folder).parity.passed
    assert not deploykit.check(randomised(Block()), result.folder).parity.passed


class TwoWays(nn.Module):
    def __init__(self):
        super().__init__()
        self.features = nn.Sequential(nn.Conv2d(1, 32, 3), nn.ReLU(), nn.Conv2d(32, 32, 3))
        self.embedding = nn.Embedding(5, 32)

    def forward(self, depth, kind):
        features = self.features(depth)
        return {"map": features, "pooled": features.mean((2, 3)) + self.embedding(kind)}


@pytest.mark.parametrize("precision", ["fp32", "int8"])
def test_several_inputs_and_outputs_take_their_samples_from_an_npz(precision):
    rng = np.random.default_rng(0)
    checkpoint = save_checkpoint("two.pt", TwoWays())
    np.savez("samples.npz", kind=rng.integers(5, size=9), depth=rng.normal(size=(9, 1, 24, 24)))
    result = deploykit.export(checkpoint, data="samples.npz", precision=precision, batch=2)
    assert result.parity.passed
    assert result.parity.images == (9 if precision == "fp32" else 3)
    assert deploykit.check(checkpoint, result.folder, data="samples.npz").parity.passed
    assert deploykit.export(result.folder / "float.onnx", data="samples.npz").parity.passed
    assert "--data FILE.npz" in run("export", checkpoint).stderr
    np.savez("samples.npz", kind=np.zeros(3), depth=np.zeros((9, 1, 24, 24)))
    assert "are not samples" in run("export", checkpoint, "--data", "samples.npz").stderr


def test_one_input_channel_reads_images_in_grey(few_images):
    model = nn.Sequential(nn.Conv2d(1, 32, 3), nn.ReLU(), nn.Conv2d(32, 32, 3))
    result = deploykit.export(save_checkpoint("grey.pt", model), data=few_images, mean=0.5, precision="int8")
    assert result.parity.passed
    assert result.parity.images == 16


def test_input_past_a_limit_is_refused_before_it_is_read():
    outcome = run("export", save_checkpoint("a.pt", small()), "--imgsz", 100_000)
    assert "input values is 30,000,000,000" in outcome.stderr
    for name, start in (("huge.pt", b"PK"), ("huge.onnx", b"\x08")):
        with Path(name).open("wb") as file:
            file.write(start)
            file.truncate(9 * 2**30)
        assert "and the limit is" in run("export", name).stderr
    with zipfile.ZipFile("bomb.pt", "w") as archive:
        archive.writestr("data.pkl", b"")
        archive.infolist()[0].file_size = 2**40
    assert "and the limit is" in run("export", "bomb.pt").stderr


def test_a_terminal_that_cannot_spell_a_name_still_gets_the_summary():
    torch.onnx.export(small().eval(), (torch.tensor(PROBE),), "模型.onnx", dynamo=False)
    command = [sys.executable, "-m", "deploykit", "export", "模型.onnx"]
    done = subprocess.run(command, env=os.environ | {"PYTHONIOENCODING": "cp1252"}, capture_output=True)
    assert done.returncode == 0, done.stderr
    assert b"\\u6a21" in done.stdout
    assert Path("模型_deploy").is_dir()


def test_a_kill_while_writing_leaves_the_earlier_bundle_whole(bundle):
    script = f"""
        import os, deploykit
        os.fsync = lambda _: os._exit(9)
        deploykit.export({str(bundle / "float.onnx")!r}, output={str(bundle)!r}, precision="fp32")
    """
    assert subprocess.run([sys.executable, "-c", textwrap.dedent(script)]).returncode == 9
    assert deploykit.check(bundle).parity.precision == "int8"


class Trainer(nn.Identity):
    def train(self, loader):
        return list(loader)


@pytest.mark.parametrize(
    ("model", "cause"), [(Trainer(), "eval mode, in Trainer"), (Toolkit(), "trainer"), (3, "not a model")]
)
def test_a_live_object_that_is_no_network_is_a_clear_error(model, cause):
    with pytest.raises(deploykit.DeploykitError, match=cause):
        deploykit.export(model, imgsz=8)
