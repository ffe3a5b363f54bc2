"""A stand-in for TensorRT's Python module.

Each object has only the names that the version's published bindings have (`tensorrt_names.json`), and refuses what the
real one is documented to refuse. An "engine" is a line of JSON and the ONNX model, which `network.py` runs on the CPU.
"""

import enum
import json
from pathlib import Path

import numpy as np
import onnx

from stand_ins.cuda import DeviceTensor
from stand_ins.modules import new_module
from stand_ins.network import Network

NAMES = json.loads((Path(__file__).parent.parent / "tensorrt_names.json").read_text())
MAGIC = b"ftrt"
TYPE_NAMES = {"float32": "FLOAT", "float16": "HALF", "uint8": "UINT8"}
FORMATS_BEFORE_11 = {
    "Int8": "Thirty-two wide channel vectorized row major Int8 format",
    "Half": "Row major linear FP16 format",
    "Float": "Row major linear FP32",
}


class TensorRT:
    """`trt` is the module. The other attributes make it misbehave, or record what was asked of it."""

    def __init__(self, version, gpu=None):
        self.major = int(version.partition(".")[0])
        self.names = NAMES[version]
        self.gpu = gpu

        # A test may set these.
        self.dla_cores = 0
        self.build_error = None
        self.build_warning = None
        self.during_build = lambda: None
        self.obeys_pins = True
        self.creates_contexts = True
        self.change_output = lambda values: values
        self.has_layer_details = True
        self.inspected_operators = {"Conv", "Add", "Sub", "Mul", "Div", "Sigmoid"}

        # These are records. `_builder` and `_parser` add those of the latest build.
        self.engines_loaded = 0
        self.was_cancelled = False
        self.loggers = set()
        self.has_plugins = False

        enums = {name: _new_enum(name, members) for name, members in self.names.items() if "=" in members}
        severity = enum.IntEnum("Severity", ["INTERNAL_ERROR", "ERROR", "WARNING", "INFO"])
        bases = {
            "ILogger": type("ILogger", (), {"Severity": severity}),
            **{name: type(name, (), {}) for name in ("IProgressMonitor", "IProfiler")},
        }
        self.trt = new_module(
            "tensorrt",
            __version__=version,
            float32=enums["DataType"].FLOAT,
            float16=enums["DataType"].HALF,
            init_libnvinfer_plugins=lambda logger, namespace: setattr(self, "has_plugins", True),
            Builder=self._builder,
            OnnxParser=self._parser,
            Runtime=self._runtime,
            **enums,
            **{name: base for name, base in bases.items() if name in self.names},
        )

    def _new(self, class_name, **attributes):
        """Returns an object with those of the attributes that this version's class has. No others can be set on it."""
        allowed = set(self.names[class_name].split())

        def assign(instance, name, value):
            if name not in allowed:
                raise AttributeError(f"{class_name} has no {name}")
            vars(instance)[name] = value

        instance = type(class_name, (), {"__setattr__": assign})()
        vars(instance).update({name: value for name, value in attributes.items() if name in allowed})
        return instance

    def _log_error(self, logger, message):
        logger.log(self.trt.ILogger.Severity.ERROR, message)

    # Building

    def _builder(self, logger):
        self.loggers.add(logger)
        self.flags = set()
        self.layers = []
        self.profiles = {}
        self.memory_limits = {}
        self.timing_cache = None

        def create_network(flags):
            self.network_flags = {flag.name for flag in self.trt.NetworkDefinitionCreationFlag if flags & (1 << flag)}
            return self._new("INetworkDefinition", get_layer=self.layers.__getitem__)

        def create_timing_cache(content):
            self.timing_cache = content
            if content not in (b"", b"timings"):
                return None
            return self._new("ITimingCache", serialize=lambda: b"timings")

        self.config = self._new(
            "IBuilderConfig",
            set_flag=lambda flag: self.flags.add(flag.name),
            clear_flag=lambda flag: self.flags.add(f"no {flag.name}"),
            add_optimization_profile=lambda _: 0,
            set_memory_pool_limit=lambda pool, size: self.memory_limits.update({pool.name: size}),
            create_timing_cache=create_timing_cache,
            set_timing_cache=lambda cache, ignore_mismatch: True,
        )
        return self._new(
            "Builder",
            num_DLA_cores=self.dla_cores,
            create_network=create_network,
            create_builder_config=lambda: self.config,
            create_optimization_profile=lambda: self._new(
                "IOptimizationProfile", set_shape=lambda name, *shapes: self.profiles.update({name: shapes})
            ),
            build_serialized_network=lambda *_: self._build(logger),
        )

    def _parser(self, network, logger):
        errors = []
        self.parser_flags = []
        self.output_types = {}

        def parse(content):
            self.model = onnx.load_from_string(content)
            if self.major == 8 and "EXPLICIT_BATCH" not in self.network_flags:
                errors.append("The parser needs an explicit batch.")
            if self.major == 8 and self.model.opset_import[0].version > 17:
                errors.append("The opset is too new.")
            self.layers.extend(self._layer(node.name) for node in self.model.graph.node)
            network.num_layers = len(self.layers)
            parser.num_errors = len(errors)
            return not errors

        parser = self._new("OnnxParser", parse=parse, get_error=errors.__getitem__, set_flag=self.parser_flags.append)
        return parser

    def _layer(self, name):
        return self._new(
            "ILayer",
            name=name,
            num_inputs=0,
            num_outputs=1,
            precision=None,
            get_input=None,
            get_output=lambda _: self._new("ITensor", name=name, dtype=self.trt.float32),
            set_output_type=lambda _, dtype: self.output_types.update({name: dtype}),
        )

    def _build(self, logger):
        pinned = [layer for layer in self.layers if getattr(layer, "precision", None) is not None]
        pins = {layer.name: layer.precision.name for layer in pinned}
        logger.log(self.trt.ILogger.Severity.INFO, f"Building {len(self.layers)} layers.")
        if self.build_warning:
            logger.log(self.trt.ILogger.Severity.WARNING, self.build_warning)
        if reason := self.build_error or self._why_unbuildable(pins):
            self._log_error(logger, reason)
            return None
        if monitor := getattr(self.config, "progress_monitor", None):
            monitor.phase_start("Building", None, 2)
            self.during_build()
            self.was_cancelled = not monitor.step_complete("Building", 0)
            monitor.phase_finish("Building")
        else:
            self.during_build()
        if self.was_cancelled:
            return None
        # A builder that does not obey gives every pinned layer the other precision.
        obeys = self.obeys_pins and "OBEY_PRECISION_CONSTRAINTS" in self.flags
        pin_that_gets_fp32 = "FLOAT" if obeys else "HALF"
        header = {
            "version": self.trt.__version__,
            "profiles": self.profiles,
            "fp16_flag": "FP16" in self.flags,
            "kept_in_fp32": [name for name, pin in pins.items() if pin == pin_that_gets_fp32],
        }
        return MAGIC + json.dumps(header).encode() + b"\n" + self.model.SerializeToString()

    def _why_unbuildable(self, pins):
        graph = self.model.graph
        is_strongly_typed = self.major > 10 or "STRONGLY_TYPED" in self.network_flags
        is_quantized = any(node.op_type == "QuantizeLinear" for node in graph.node)
        if is_strongly_typed and (pins or self.flags & {"FP16", "INT8"}):
            return "A strongly typed network takes no precisions."
        if not is_strongly_typed and is_quantized and "INT8" not in self.flags:
            return "Q/DQ needs the INT8 flag."
        if "HALF" in pins.values() and "FP16" not in self.flags:
            return "An FP16 layer needs the FP16 flag."
        if any(-1 in _shape_of(tensor) and tensor.name not in self.profiles for tensor in graph.input):
            return "A dynamic input needs a profile."
        return None

    # Running

    def _runtime(self, logger):
        self.loggers.add(logger)

        def deserialize(content):
            self.engines_loaded += 1
            if not content.startswith(MAGIC):
                self._log_error(logger, "Magic tag does not match")
                return None
            first_line, _, model_bytes = content.removeprefix(MAGIC).partition(b"\n")
            header = json.loads(first_line)
            if header["version"] != self.trt.__version__:
                self._log_error(logger, "Version tag does not match")
                return None
            model = onnx.load_from_string(model_bytes)
            network = Network(model, fp16_flag=header["fp16_flag"], kept_in_fp32=header["kept_in_fp32"])
            return self._engine(network, header["profiles"])

        self.runtime = self._new("Runtime", deserialize_cuda_engine=deserialize)
        return self.runtime

    def _engine(self, network, profiles):
        tensors = {tensor.name: tensor for tensor in (*network.graph.input, *network.graph.output)}
        dtypes = {name: _dtype_of(tensor) for name, tensor in tensors.items()}
        input_names = {tensor.name for tensor in network.graph.input}
        modes = self.trt.TensorIOMode
        inspector = self._new("EngineInspector", get_engine_information=lambda _: self._describe(network))
        return self._new(
            "ICudaEngine",
            num_io_tensors=len(tensors),
            get_tensor_name=list(tensors).__getitem__,
            get_tensor_mode=lambda name: modes.INPUT if name in input_names else modes.OUTPUT,
            get_tensor_dtype=lambda name: self.trt.DataType[TYPE_NAMES[dtypes[name].name]],
            get_tensor_shape=lambda name: _shape_of(tensors[name]),
            get_tensor_profile_shape=lambda name, _: profiles[name],
            create_engine_inspector=lambda: inspector,
            create_execution_context=lambda: self._context(network, dtypes) if self.creates_contexts else None,
        )

    def _describe(self, network):
        """Returns the inspector's JSON, with one layer for each node. `test_inspector.py` has fused layers."""
        nodes = [node for node in network.graph.node if node.op_type in self.inspected_operators]
        if self.has_layer_details:
            layers = [
                self._describe_layer(node, network.precision(node), network.output_precision(node)) for node in nodes
            ]
        else:
            layers = [node.name for node in nodes]
        return json.dumps({"Layers": layers}).replace("\\u001f", "\x1f")

    def _describe_layer(self, node, precision, output_precision):
        def tensors(own):
            if self.major > 10:
                return [{"Datatype": own, "Format": "Linear"}]
            return [{"Format/Datatype": FORMATS_BEFORE_11[own]}]

        convolution, other = ("correlation", "kgen") if self.major > 10 else ("CaskConvolution", "PointWiseV2")
        return {
            "Name": node.name,
            "LayerType": convolution if node.op_type == "Conv" else other,
            "Inputs": tensors(precision),
            "Outputs": tensors(output_precision),
            "Metadata": f"[ONNX Layer: {node.name}]\x1f[ONNX Layer: its activation]",
        }

    def _context(self, network, dtypes):
        session = network.session()
        output_names = [tensor.name for tensor in network.graph.output]
        input_shapes = {}
        known_output_shapes = {}
        addresses = {}

        def run(feeds):
            return dict(zip(output_names, session.run(output_names, feeds), strict=True))

        def compute(feeds):
            return {name: self.change_output(values) for name, values in run(feeds).items()}

        def set_input_shape(name, shape):
            input_shapes[name] = tuple(shape)
            known_output_shapes.clear()
            return True

        def output_shapes():
            if not known_output_shapes:
                zeros = {name: np.zeros(shape, dtypes[name]) for name, shape in input_shapes.items()}
                known_output_shapes.update({name: values.shape for name, values in run(zeros).items()})
            return known_output_shapes

        def on_device(shapes):
            return {name: DeviceTensor(addresses[name], shape, dtypes[name]) for name, shape in shapes.items()}

        def execute(stream):
            if profiler := getattr(context, "profiler", None):
                for node in network.graph.node:
                    if node.op_type in self.inspected_operators:
                        profiler.report_layer_time(node.name, 1.0 if node.op_type == "Conv" else 0.25)
            return self.gpu.launch(stream, on_device(input_shapes), on_device(output_shapes()), compute)

        context = self._new(
            "IExecutionContext",
            set_input_shape=set_input_shape,
            get_tensor_shape=lambda name: output_shapes()[name],
            set_tensor_address=addresses.__setitem__,
            execute_async_v3=execute,
        )
        return context


def _new_enum(name, members):
    """Returns the enum that a text such as "ONELINE=0 JSON=1" lists."""
    pairs = [member.split("=") for member in members.split()]
    return enum.IntEnum(name, {key: int(value) for key, value in pairs})


def _shape_of(tensor):
    """Returns a tensor's shape as TensorRT gives it, with -1 for each dynamic axis."""
    return [axis.dim_value if axis.HasField("dim_value") else -1 for axis in tensor.type.tensor_type.shape.dim]


def _dtype_of(tensor):
    return np.dtype(onnx.helper.tensor_dtype_to_np_dtype(tensor.type.tensor_type.elem_type))
