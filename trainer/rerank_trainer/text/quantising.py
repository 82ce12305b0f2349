"""Makes a graph's int8 twin.

A few channels of a transformer's activations are far larger than the rest, and would take up int8's whole
range. So each channel first trades size with its row of weights (SmoothQuant, Xiao et al., 2023).
"""

import tempfile
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
from onnx import helper, numpy_helper
from onnxruntime.quantization import QuantType, quantize_dynamic

# Starts the names of the nodes that give a cross-encoder's score. They are cheap, and stay in float32.
HEAD = "head"
# How much of a channel's size moves into the weights. On MiniLM, 0.8 halves the error and 0.5 does nothing.
_MIGRATION = 0.8


def write_int8(source: Path, target: Path, samples: Sequence[dict[str, np.ndarray]]) -> None:
    """`samples` are inputs, on which the sizes of the channels are measured."""
    model = onnx.load(source)
    constants = {each.name: each for each in model.graph.initializer}
    n_uses = np.unique([name for node in model.graph.node for name in node.input], return_counts=True)
    used_once = set(n_uses[0][n_uses[1] == 1])
    readers: dict[str, list[onnx.NodeProto]] = {}
    for node in model.graph.node:
        is_product = node.op_type == "MatMul" and node.input[1] in constants and node.input[1] in used_once
        if is_product and len(constants[node.input[1]].dims) == 2 and not node.name.startswith(HEAD):
            readers.setdefault(node.input[0], []).append(node)
    with tempfile.TemporaryDirectory(dir=target.parent) as scratch:
        for name, sizes in _channel_sizes(source, list(readers), samples).items():
            _smooth(model.graph, name, sizes, readers[name], constants)
        onnx.save(model, smoothed := Path(scratch) / "smoothed.onnx", save_as_external_data=True)
        quantize_dynamic(
            smoothed,
            target,
            op_types_to_quantize=["MatMul"],
            per_channel=True,
            weight_type=QuantType.QInt8,
            nodes_to_exclude=[node.name for node in model.graph.node if node.name.startswith(HEAD)],
            use_external_data_format=True,
        )


def _channel_sizes(
    source: Path, names: list[str], samples: Sequence[dict[str, np.ndarray]]
) -> dict[str, np.ndarray]:
    model = onnx.load(source, load_external_data=False)
    model.graph.output.extend(
        helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, None) for name in names
    )
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    options.add_session_config_entry(
        "session.model_external_initializers_file_folder_path", str(source.parent)
    )
    session = onnxruntime.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])
    sizes: dict[str, np.ndarray] = {}
    for sample in samples:
        found = session.run(names, {each.name: sample[each.name] for each in session.get_inputs()})
        for name, values in zip(names, found, strict=False):
            sizes[name] = np.maximum(
                sizes.get(name, 0), np.abs(values).reshape(-1, values.shape[-1]).max(axis=0)
            )
    return sizes


def _smooth(
    graph: onnx.GraphProto,
    name: str,
    sizes: np.ndarray,
    readers: list[onnx.NodeProto],
    constants: dict[str, onnx.TensorProto],
) -> None:
    weights = [numpy_helper.to_array(constants[node.input[1]]) for node in readers]
    row_sizes = np.abs(np.concatenate(weights, axis=1)).max(axis=1)
    # A channel that is quiet on the samples may be loud on other text, so none is amplified much.
    sizes, row_sizes = (np.maximum(each, np.median(each) + 1e-9) for each in (sizes, row_sizes))
    factors = (sizes**_MIGRATION / row_sizes ** (1 - _MIGRATION)).astype(np.float32)
    graph.initializer.append(numpy_helper.from_array(1 / factors, f"{name}_factors"))
    position = list(graph.node).index(readers[0])
    for node, matrix in zip(readers, weights, strict=True):
        constants[node.input[1]].CopyFrom(numpy_helper.from_array(matrix * factors[:, None], node.input[1]))
        node.input[0] = f"{name}_smoothed"
    graph.node.insert(position, helper.make_node("Mul", [name, f"{name}_factors"], [f"{name}_smoothed"]))
