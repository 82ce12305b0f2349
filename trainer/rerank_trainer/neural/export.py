"""A network to ONNX and back. The graph's weights keep torch's names, so they are stored once."""

import logging
import warnings
from functools import lru_cache

import onnx
import torch
from onnx import helper, numpy_helper

from rerank_server.core.networks.model import INPUT, OUTPUT
from rerank_trainer.neural.network import Network, Shape


def to_onnx(network: Network) -> bytes:
    if not network.attention:
        return _chain_of(network).SerializeToString()
    model, weights = onnx.load_from_string(_graph_of(network.shape)), network.state_dict()
    for stored in model.graph.initializer:
        if stored.name in weights:
            stored.CopyFrom(numpy_helper.from_array(weights[stored.name].cpu().numpy(), stored.name))
    return model.SerializeToString()


def load_weights(network: Network, graph: bytes) -> None:
    stored = {each.name: each for each in onnx.load_from_string(graph).graph.initializer}
    network.load_state_dict(
        {name: torch.tensor(numpy_helper.to_array(stored[name])) for name in network.state_dict()}
    )


def _chain_of(network: Network) -> onnx.ModelProto:
    """Plain layers need no tracer, which takes longer to load than a small network takes to train."""
    nodes, last = [], INPUT
    for name in (f"layers.{at}" for at in range(len(network.layers))):
        nodes.append(helper.make_node("Gemm", [last, f"{name}.weight", f"{name}.bias"], [name], transB=1))
        nodes.append(helper.make_node("Relu", [name], [last := f"{name}.active"]))
    nodes.append(helper.make_node("Gemm", [last, "heads.weight", "heads.bias"], [OUTPUT], transB=1))
    inputs, outputs = (
        [helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, ["n_rows", width])]
        for name, width in ((INPUT, network.shape.n_inputs), (OUTPUT, network.shape.n_heads))
    )
    weights = [
        numpy_helper.from_array(each.cpu().numpy(), name) for name, each in network.state_dict().items()
    ]
    graph = helper.make_graph(nodes, "network", inputs, outputs, weights)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 18)], ir_version=10)


@lru_cache(maxsize=16)
def _graph_of(shape: Shape) -> bytes:
    """Tracing takes seconds, and folds and trials share a shape. ONNX Runtime optimises when it loads."""
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    with warnings.catch_warnings(action="ignore"), torch.random.fork_rng(devices=[]):
        program = torch.onnx.export(
            Network(shape).eval(),
            (torch.zeros(3, shape.n_inputs),),
            input_names=[INPUT],
            output_names=[OUTPUT],
            dynamic_shapes=({0: "n_rows"},),
            optimize=False,
            verbose=False,
        )
    assert program
    graph = (model := program.model_proto).graph
    for part in (graph, *graph.node, *graph.input, *graph.output, *graph.initializer, *graph.value_info):
        part.ClearField("metadata_props")  # stack traces, with the paths of this machine
    return model.SerializeToString()
