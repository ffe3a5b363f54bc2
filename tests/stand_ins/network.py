"""The arithmetic of a stand-in engine, written with onnx and ONNX Runtime alone.

Every layer computes in FP32. An FP16 layer has its inputs and its outputs rounded to FP16. An INT8 convolution reads
its integers exactly, and in a weakly typed network the scales of Q/DQ stay in FP32.
"""

import numpy as np
import onnx
import onnxruntime
from onnx import TensorProto, helper, numpy_helper

DQ = "DequantizeLinear"


class Network:
    """An ONNX model, and the precision that a builder gives each of its nodes.

    A strongly typed model states FP16 in its types. With `fp16_flag`, every float node that `kept_in_fp32` does not
    name is FP16 too, as in a weakly typed build.
    """

    def __init__(self, model, *, fp16_flag=False, kept_in_fp32=()):
        self.model = onnx.shape_inference.infer_shapes(model, strict_mode=True)
        self.graph = self.model.graph
        self._fp16_flag = fp16_flag
        self._kept_in_fp32 = set(kept_in_fp32)
        described = (*self.graph.input, *self.graph.value_info, *self.graph.output)
        self._types = {tensor.name: tensor.type.tensor_type.elem_type for tensor in described}
        self._types |= {tensor.name: tensor.data_type for tensor in self.graph.initializer}
        self._dequantized = {node.output[0] for node in self.graph.node if node.op_type == DQ}

    def precision(self, node):
        """Returns the inspector's word for the type that a node computes in."""
        if self._is_int8(node):
            return "Int8"
        is_typed_fp16 = self._types.get(node.output[0]) == TensorProto.FLOAT16
        return "Half" if is_typed_fp16 or self._builder_chooses_fp16(node) else "Float"

    def output_precision(self, node):
        """This builder fuses a Q only if that is the sole reader of a node's output."""
        readers = {other.op_type for other in self.graph.node if node.output[0] in other.input}
        return "Int8" if readers == {"QuantizeLinear"} else "Float"

    def _is_int8(self, node):
        return node.op_type == "Conv" and self._dequantized.issuperset(node.input[:2])

    def _builder_chooses_fp16(self, node):
        is_float = self._types.get(node.output[0]) == TensorProto.FLOAT
        return self._fp16_flag and is_float and node.op_type != DQ and node.name not in self._kept_in_fp32

    def session(self):
        """Returns an ONNX Runtime session that computes what the engine does."""
        options = onnxruntime.SessionOptions()
        options.log_severity_level = 4
        options.intra_op_num_threads = 1
        options.add_session_config_entry("session.disable_quant_qdq", "1")  # This CPU's INT8 operators may saturate.
        content = self._with_rounding().SerializeToString()
        return onnxruntime.InferenceSession(content, options, providers=["CPUExecutionProvider"])

    def _with_rounding(self):
        """Returns an FP32 copy of the model, with a pair of casts wherever a tensor is rounded to FP16."""
        model = onnx.ModelProto()
        model.CopyFrom(self.model)
        nodes = []
        rounded = {}  # For each tensor that has been rounded, the name of the result.
        for node in model.graph.node:
            chooses_fp16 = self._builder_chooses_fp16(node)
            if chooses_fp16 and not self._is_int8(node):
                for index in self._float_data_inputs(node):
                    name = node.input[index]
                    if name not in rounded:
                        rounded[name] = f"{name} in FP16"
                        nodes += _rounding(name, rounded[name])
                    node.input[index] = rounded[name]
            after = []
            for index, name in enumerate(node.output):
                output_type = self._types.get(name)
                if output_type == TensorProto.FLOAT16 or (chooses_fp16 and output_type == TensorProto.FLOAT):
                    node.output[index] = f"{name} before rounding"
                    after += _rounding(node.output[index], name)
                    rounded[name] = name
            _retype_attributes(node)
            nodes += [node, *after]
        for tensor in model.graph.initializer:
            _retype_tensor(tensor)
        graph = helper.make_graph(nodes, "engine", model.graph.input, model.graph.output, model.graph.initializer)
        return helper.make_model(graph, opset_imports=model.opset_import, ir_version=model.ir_version)

    def _float_data_inputs(self, node):
        """Returns the positions of a node's float inputs. A Resize's scales are settings, and not data."""
        names = node.input[:1] if node.op_type == "Resize" else node.input
        return [index for index, name in enumerate(names) if self._types.get(name) == TensorProto.FLOAT]


def _rounding(source, result):
    return [
        helper.make_node("Cast", [source], [f"{source} as FP16"], to=TensorProto.FLOAT16),
        helper.make_node("Cast", [f"{source} as FP16"], [result], to=TensorProto.FLOAT),
    ]


def _retype_attributes(node):
    """Makes a node that would create an FP16 tensor create an FP32 one."""
    for attribute in node.attribute:
        if node.op_type == "Cast" and attribute.name == "to" and attribute.i == TensorProto.FLOAT16:
            attribute.i = TensorProto.FLOAT
        elif attribute.type == onnx.AttributeProto.TENSOR:
            _retype_tensor(attribute.t)


def _retype_tensor(tensor):
    if tensor.data_type == TensorProto.FLOAT16:
        values = numpy_helper.to_array(tensor).astype(np.float32)
        tensor.CopyFrom(numpy_helper.from_array(values, tensor.name))
