"""A network to ONNX and back. The graph's weights keep torch's names, so they are stored once."""

import logging
import warnings
from functools import lru_cache

import onnx
import torch
from onnx import numpy_helper

from rerank_server.core.networks.model import INPUT, OUTPUT
from rerank_trainer.neural.network import Network, Shape


def to_onnx(network: Network) -> bytes:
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
