"""Writes BERT and its close kin as ONNX directly.

Tracing takes far longer and leaves attention in pieces. Here it is one operator, and where only the first
token is pooled, the last layer computes no other. The probes check the result against the original.
"""

from typing import Any

import numpy as np
import onnx
import torch
from onnx import TensorProto, helper, numpy_helper
from sentence_transformers.base.modules import Normalize
from sentence_transformers.sentence_transformer.modules import Pooling

from rerank_trainer.text.quantising import HEAD

OPSET, IR_VERSION = 23, 11

_KIN = ("bert", "roberta", "xlm-roberta", "camembert", "mpnet")
_INPUTS = ("input_ids", "token_type_ids", "attention_mask", "pooling_mask")


class _Graph:
    def __init__(self) -> None:
        self._nodes: list[onnx.NodeProto] = []
        self._constants: list[onnx.TensorProto] = []

    def op(self, kind: str, *inputs: Any, label: str = "", **attributes: Any) -> str:
        """Add a node, and return its output. An input that is not a name becomes a constant."""
        name = f"{label or kind}_{len(self._nodes)}"
        self._nodes.append(helper.make_node(kind, list(map(self._named, inputs)), [name], name, **attributes))
        return name

    def _named(self, value: Any) -> str:
        if isinstance(value, str):
            return value
        array = value.detach().numpy() if isinstance(value, torch.Tensor) else np.asarray(value)
        self._constants.append(numpy_helper.from_array(array, f"constant_{len(self._constants)}"))
        return self._constants[-1].name

    def linear(self, x: str, layer: Any, label: str = "") -> str:
        return self.op("Add", self.op("MatMul", x, layer.weight.T.contiguous(), label=label), layer.bias)

    def normalised_sum(self, x: str, y: str, norm: Any) -> str:
        return self.op("LayerNormalization", self.op("Add", x, y), norm.weight, norm.bias, epsilon=norm.eps)

    def model(self, output: str) -> onnx.ModelProto:
        used = {name for node in self._nodes for name in node.input}
        inputs = [
            helper.make_tensor_value_info(name, TensorProto.INT64, ["texts", "tokens"])
            for name in _INPUTS
            if name in used
        ]
        result = helper.make_tensor_value_info(output, TensorProto.FLOAT, ["texts", "width"])
        graph = helper.make_graph(self._nodes, "text_model", inputs, [result], self._constants)
        return helper.make_model(graph, opset_imports=[helper.make_opsetid("", OPSET)], ir_version=IR_VERSION)


def fused_graph(original: Any, reads_types: bool) -> onnx.ModelProto | None:
    """Return None for an architecture or a pooling that is not covered."""
    network, rest = original.transformers_model, list(original)[1:]
    config, is_cross = network.config, hasattr(network, "classifier") and not rest
    if (
        config.model_type not in _KIN
        or config.hidden_act != "gelu"
        or getattr(config, "is_decoder", False)
        or (pooling := "first" if is_cross else _pooling(original, rest)) is None
    ):
        return None
    graph, body = _Graph(), network.base_model
    x, bias = _embeddings(graph, body, reads_types), _attention_bias(graph, body)
    for layer in body.encoder.layer:
        is_first_only = pooling == "first" and layer is body.encoder.layer[-1]
        x = _layer(graph, layer, x, bias, config.num_attention_heads, is_first_only)
    if pooling == "first":
        x = graph.op("Squeeze", x, [1])
    else:
        mask = graph.op("Unsqueeze", graph.op("Cast", "pooling_mask", to=TensorProto.FLOAT), [2])
        total, count = (
            graph.op("ReduceSum", each, [1], keepdims=0) for each in (graph.op("Mul", x, mask), mask)
        )
        x = graph.op("Div", total, graph.op("Max", count, np.float32(1)))
    if is_cross:
        head = network.classifier
        dense, last = (head.dense, head.out_proj) if hasattr(head, "dense") else (body.pooler.dense, head)
        x = graph.linear(graph.op("Tanh", graph.linear(x, dense, HEAD)), last, HEAD)
    elif len(rest) > 1:
        x = graph.op("Div", x, graph.op("Max", graph.op("ReduceL2", x, [1]), np.float32(1e-12)))
    return graph.model(x)


def _pooling(original: Any, rest: list[Any]) -> str | None:
    if list(map(type, rest)) not in ([Pooling], [Pooling, Normalize]) or original.truncate_dim:
        return None
    if rest[0].pooling_mode == "cls" and rest[0].include_prompt:
        return "first"
    return "mean" if rest[0].pooling_mode == "mean" else None


def _embeddings(graph: _Graph, body: Any, reads_types: bool) -> str:
    tables = body.embeddings
    x = graph.op("Gather", tables.word_embeddings.weight, "input_ids")
    if types := getattr(tables, "token_type_embeddings", None):
        x = graph.op(
            "Add", x, graph.op("Gather", types.weight, "token_type_ids") if reads_types else types.weight[0]
        )
    if body.config.model_type == "bert":
        positions = _positions(graph)
    else:  # these count from after the padding's id, and skip it
        is_word = graph.op("Not", graph.op("Equal", "input_ids", tables.padding_idx))
        is_word = graph.op("Cast", is_word, to=TensorProto.INT64)
        positions = graph.op(
            "Add", graph.op("Mul", graph.op("CumSum", is_word, 1), is_word), tables.padding_idx
        )
    return graph.normalised_sum(
        x, graph.op("Gather", tables.position_embeddings.weight, positions), tables.LayerNorm
    )


def _positions(graph: _Graph) -> str:
    return graph.op("Range", 0, graph.op("Squeeze", graph.op("Shape", "input_ids", start=1)), 1)


def _attention_bias(graph: _Graph, body: Any) -> str:
    """Return float32[texts, 1 or heads, tokens, tokens], which hides the padding."""
    is_padding = graph.op("Cast", graph.op("Sub", 1, "attention_mask"), to=TensorProto.FLOAT)
    bias = graph.op("Unsqueeze", graph.op("Mul", is_padding, np.float32(-1e9)), [1, 2])
    if body.config.model_type != "mpnet":
        return graph.op(
            "Expand", bias, graph.op("Concat", graph.op("Shape", "input_ids", start=1), [1], axis=0)
        )
    reach, encoder, positions = body.config.max_position_embeddings, body.encoder, _positions(graph)
    by_distance = encoder.relative_attention_bias(
        encoder.relative_position_bucket(torch.arange(-reach, reach))
    )
    distances = graph.op("Sub", graph.op("Add", positions, reach), graph.op("Unsqueeze", positions, [1]))
    return graph.op("Add", bias, graph.op("Gather", by_distance.T.contiguous(), distances, axis=1))


def _layer(graph: _Graph, layer: Any, x: str, bias: str, n_heads: int, is_first_only: bool) -> str:
    block = layer.attention
    if hasattr(block, "attn"):
        query, key, value, merge, norm = (
            block.attn.q,
            block.attn.k,
            block.attn.v,
            block.attn.o,
            block.LayerNorm,
        )
    else:
        query, key, value = block.self.query, block.self.key, block.self.value
        merge, norm = block.output.dense, block.output.LayerNorm
    keys, values = graph.linear(x, key), graph.linear(x, value)
    if is_first_only:
        x, bias = graph.op("Slice", x, [0], [1], [1]), graph.op("Slice", bias, [0], [1], [2])
    attended = graph.op(
        "Attention", graph.linear(x, query), keys, values, bias, q_num_heads=n_heads, kv_num_heads=n_heads
    )
    x = graph.normalised_sum(graph.linear(attended, merge), x, norm)
    widened = graph.op("Gelu", graph.linear(x, layer.intermediate.dense))
    return graph.normalised_sum(graph.linear(widened, layer.output.dense), x, layer.output.LayerNorm)
