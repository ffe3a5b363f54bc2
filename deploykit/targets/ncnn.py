"""NCNN, through the pnnx converter. The folder's name is the one that Ultralytics loads."""

import importlib.util
import math
import re
import shutil
import subprocess
import tempfile
from collections.abc import Mapping
from pathlib import Path
from types import ModuleType

import numpy as np
import onnx_ir as ir

from deploykit.core.errors import DeploykitError, listing
from deploykit.core.optional import imported
from deploykit.core.options import Precision
from deploykit.core.plan import PRECISION_KEY
from deploykit.core.record import Array, Tensors
from deploykit.core.results import Verdict
from deploykit.core.target import Runtime
from deploykit.onnxkit import files
from deploykit.onnxkit.chains import Chain
from deploykit.onnxkit.nodes import (
    add_constant,
    attribute,
    constant,
    drop_unused_constants,
    name_of,
    operands,
    shape_of,
)

_PARAM, _BIN = "model_ncnn_model/model.ncnn.param", "model_ncnn_model/model.ncnn.bin"
_INSTALL, _OTHER_TARGET = (
    "Run `pip install ncnn pnnx`.",
    "Replace that in the model's code, or choose another --target.",
)
_LEARNED = ("Convolution", "Deconvolution", "InnerProduct", "Gemm", "MatMul")
_KEEPS_BATCH = "_with_batch"  # Ends the name of such an input's layer.
_NO_FP16 = "31=3"  # A layer's mask of features to leave off: FP16 arithmetic, and FP16 storage.


def _ncnn() -> ModuleType:
    return imported("ncnn", _INSTALL)


def _is_fp16(model: ir.Model) -> bool:
    return model.metadata_props.get(PRECISION_KEY) == Precision.FP16


def convert(model: ir.Model) -> dict[str, bytes]:
    # The program and not its Python module, which imports PyTorch.
    package = importlib.util.find_spec("pnnx")
    if not (pnnx := package and package.origin and shutil.which("pnnx", path=Path(package.origin).parent)):
        raise DeploykitError("pnnx is not installed.", _INSTALL)
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "model.onnx").write_bytes(files.to_bytes(_for_pnnx(model)))
        command = [pnnx, "model.onnx", f"fp16={int(_is_fp16(model))}"]
        done = subprocess.run(command, cwd=folder, capture_output=True, text=True, errors="replace")
        param, weights = (Path(folder, Path(name).name) for name in (_PARAM, _BIN))
        if done.returncode or not param.exists():
            raise DeploykitError(f"pnnx cannot convert the graph: {done.stderr[-300:]}", _OTHER_TARGET)
        magic, counts, *lines = param.read_text().splitlines()
        layers = [line.split() for line in lines]
        if unknown := sorted({kind for kind, *_ in layers if _ncnn().layer_to_index(kind) < 0}):
            raise DeploykitError(f"NCNN has no layer for {listing(unknown)}.", _OTHER_TARGET)
        # pnnx drops an input's batch axis only where a layer shows it to be one. Its example script says where.
        batched = re.findall(r"Mat\((in\d+)\.numpy\(\)(?!, batch_index=0)", Path(folder, "model_ncnn.py").read_text())
        for layer in layers:
            layer[1] += _KEEPS_BATCH if layer[1] in batched else ""
        _keep_in_fp32(layers, everything=not _is_fp16(model))
        return {_PARAM: "\n".join([magic, counts, *map(" ".join, layers), ""]).encode(), _BIN: weights.read_bytes()}


def _for_pnnx(model: ir.Model) -> ir.Model:
    """pnnx takes a sum along one axis for a sum of everything. A mean it gets right."""
    model = files.inferred(model)
    add = Chain(model.graph, "pnnx")
    for node in [node for node in model.graph if node.op_type == "ReduceSum"]:
        source, axes = operands(node)[0], constant(node, 1)
        if axes is not None and axes.size == 1 and shape_of(source):
            mean = add("ReduceMean", source, axes=axes.ravel().tolist(), keepdims=attribute(node, "keepdims", 1))
            node.op_type = "Mul"
            node.attributes.clear()
            node.replace_input_with(0, mean)
            count = np.array(shape_of(source)[axes.item()], np.float32)
            node.replace_input_with(1, add_constant(model.graph, count, f"{node.name}/count"))
    drop_unused_constants(model.graph)
    model.graph.sort()
    return model


def _keep_in_fp32(layers: list[list[str]], *, everything: bool) -> None:
    """NCNN computes in FP16 wherever the CPU can. In the file, this holds for any program that loads it.

    Even in an FP16 model it holds for what follows the last learned layers, since FP16 cannot hold pixel coordinates.
    """
    narrow: set[str] = set()
    for layer in reversed(layers):
        kind, _, inputs, outputs, *rest = layer
        reads, writes = rest[: int(inputs)], rest[int(inputs) :][: int(outputs)]
        # A one-channel convolution takes the expected value of a box's side, and is part of the decoding.
        learned = kind.startswith(_LEARNED) and not (kind == "Convolution" and "0=1" in rest)
        if not everything and (learned or not narrow.isdisjoint(writes)):
            narrow.update(reads)
        else:
            layer.append(_NO_FP16)


class _Ncnn(Runtime):
    verdict = Verdict.ON_NCNN

    def __init__(self, model: ir.Model, converted: Mapping[str, bytes], threads: int | None) -> None:
        self._ncnn = _ncnn()
        self._net, self.name = self._ncnn.Net(), f"NCNN {self._ncnn.__version__}, CPU"
        self._rows: dict[str, slice | int] = {
            name_of(value): slice(None) if f" in{index}{_KEEPS_BATCH} ".encode() in converted[_PARAM] else 0
            for index, value in enumerate(model.graph.inputs)
        }
        self._outputs = {name_of(value): shape_of(value) for value in model.graph.outputs}
        options = self._net.opt
        options.use_vulkan_compute = options.use_bf16_storage = False
        options.num_threads = threads or options.num_threads
        with tempfile.TemporaryDirectory() as folder:  # Its loader from memory takes text, and keeps no copy.
            (weights := Path(folder, "weights")).write_bytes(converted[_BIN])
            if self._net.load_param_mem(converted[_PARAM].decode()) or self._net.load_model(str(weights)):
                raise DeploykitError("NCNN cannot load the model.", "Install the ncnn of the same date as pnnx.")

    def __call__(self, feeds: Tensors, /) -> Tensors:
        arrays = [np.ascontiguousarray(feeds[name][rows], np.float32) for name, rows in self._rows.items()]
        with self._net.create_extractor() as extractor:
            for index, array in enumerate(arrays):
                extractor.input(f"in{index}", self._ncnn.Mat(array).clone())  # A copy has the alignment that it needs.
            return {
                name: self._array(shape, *extractor.extract(f"out{index}"))
                for index, (name, shape) in enumerate(self._outputs.items())
            }

    @staticmethod
    def _array(shape: tuple[int, ...], status: int, mat: object) -> Array:
        if status:
            raise DeploykitError(f"NCNN fails to run the model, with status {status}.", _OTHER_TARGET)
        values = np.array(mat)
        return values.reshape(shape) if values.size == math.prod(shape) else values[None]


def load(model: ir.Model, converted: Mapping[str, bytes], threads: int | None) -> Runtime:
    return _Ncnn(model, converted, threads)
