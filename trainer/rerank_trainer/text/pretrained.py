"""A sentence-transformers model, as something to export and to train."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import torch
import transformers
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.base.modules import Transformer
from sentence_transformers.sentence_transformer.modules import Pooling

from rerank_server.core.errors import RerankError
from rerank_server.core.text.manifest import Kind, Reading
from rerank_server.core.text.tokens import Subwords, Tokenizer
from rerank_trainer.text.fused_graph import fused_graph
from rerank_trainer.text.trainable import Trainable

# Some tokenizers state no limit, and attention costs the square of the length.
MOST_TOKENS = 8192
_ACTIVATIONS = {torch.nn.Identity: "identity", torch.nn.Sigmoid: "sigmoid", torch.nn.Tanh: "tanh"}


class Pretrained(Trainable):
    learning_rate = 3e-5

    def __init__(self, original: Any, reading: Reading) -> None:
        super().__init__(reading)
        self.original = original
        self.reads_types = "token_type_ids" in original.preprocess([("a", "b") if self._is_cross else "a"])

    @property
    def _is_cross(self) -> bool:
        return self.reading.kind == "cross-encoder"

    def forward(
        self,
        input_ids: torch.Tensor,
        token_type_ids: torch.Tensor,
        attention_mask: torch.Tensor,
        pooling_mask: torch.Tensor,
    ) -> torch.Tensor:
        features = {"input_ids": input_ids, "attention_mask": attention_mask, "modality": "text"}
        encoder, *rest = self.original
        found = encoder(features | ({"token_type_ids": token_type_ids} if self.reads_types else {}))
        found["attention_mask"] = pooling_mask
        for module in rest:
            found = module(found)
        if self._is_cross:
            return found["scores"].reshape(-1, 1)
        return found["sentence_embedding"][:, : self.original.truncate_dim]

    def tokenizer_file(self) -> str:
        return self.original.tokenizer.backend_tokenizer.to_str()

    def new_tokenizer(self) -> Tokenizer:
        return Subwords(self.tokenizer_file(), self.reading.max_tokens)

    def fused_graph(self) -> onnx.ModelProto | None:
        return fused_graph(self.original, self.reads_types)

    def original_scores(self, pairs: Sequence[tuple[str, str]]) -> np.ndarray:
        """By sentence-transformers' own tokenizing and pooling, so that a fault in ours shows."""
        reading, original = self.reading, self.original
        original.max_seq_length = reading.max_tokens
        options = {"show_progress_bar": False, "batch_size": 2}
        if self._is_cross:
            pairs = [(query, reading.document_prefix + document) for query, document in pairs]
            return original.predict(
                pairs, prompt=reading.query_prefix, activation_fn=torch.nn.Identity(), **options
            )
        texts = list(dict.fromkeys(text for _, text in pairs))
        queries = original.encode_query([query for query, _ in pairs], prompt=reading.query_prefix, **options)
        documents = original.encode_document(texts, prompt=reading.document_prefix, **options)
        return original.similarity_pairwise(
            queries, documents[[texts.index(text) for _, text in pairs]]
        ).numpy()

    def save_weights(self, folder: Path) -> None:
        if not self._is_cross:
            self.original.prompts |= {
                "query": self.reading.query_prefix,
                "document": self.reading.document_prefix,
            }
        self.original.max_seq_length = self.reading.max_tokens
        self.original.save(str(folder), create_model_card=False)

    def layers(self) -> torch.nn.ModuleList:
        network = self.original.transformers_model
        n_layers = network.config.num_hidden_layers
        stacks = (each for each in network.modules() if isinstance(each, torch.nn.ModuleList))
        if (found := next((stack for stack in stacks if len(stack) == n_layers), None)) is None:
            raise RerankError(f"{self.facts['base']} has no plain stack of layers to choose from.")
        return found

    def freeze(self, n_layers: int) -> None:
        """The embeddings always stay: judgments hold few words, and the rest would be left behind."""
        if n_layers >= self.original.transformers_model.config.num_hidden_layers:
            raise RerankError(f"Freezing {n_layers} layers leaves none to train. Freeze fewer.")
        network = self.original.transformers_model
        getattr(network.base_model, "embeddings", network.get_input_embeddings()).requires_grad_(False)
        for layer in self.layers()[:n_layers] if n_layers else ():
            layer.requires_grad_(False)

    def keep_layers(self, n_layers: int) -> None:
        """Keep evenly spaced layers, the first among them."""
        layers = self.layers()
        if not 1 <= n_layers <= len(layers):
            raise RerankError(f"{self.facts['base']} has {len(layers)} layers. Keep from 1 to that many.")
        kept = np.linspace(0, len(layers) - 1, n_layers).round()
        for at in reversed(range(len(layers))):
            if at not in kept:
                del layers[at]
        self.original.transformers_model.config.num_hidden_layers = n_layers


def load_pretrained(source: str, kind: Kind, prefixes: tuple[str, str]) -> Pretrained:
    """`prefixes` apply where the model's files state none."""
    transformers.logging.disable_progress_bar()
    is_cross = kind == "cross-encoder"
    try:
        original: Any = (CrossEncoder if is_cross else SentenceTransformer)(
            source,
            device="cpu",
            trust_remote_code=False,
            model_kwargs={"use_safetensors": True, "dtype": torch.float32},
        )
    except Exception as error:  # a foreign folder can fail in any way
        reason = (
            "it needs code of its own, which is never run" if "trust_remote_code" in str(error) else error
        )
        raise RerankError(f"{source}: cannot load this model: {reason}. Choose another.") from error
    if not isinstance(original[0], Transformer) or not hasattr(original.tokenizer, "backend_tokenizer"):
        raise RerankError(f"{source} is not a transformer with a fast tokenizer. Choose one that is.")
    prompts = original.prompts
    default = prompts.get(original.default_prompt_name) or ""
    if is_cross:
        if original.num_labels != 1 or type(original.activation_fn) not in _ACTIVATIONS:
            raise RerankError(
                f"{source} gives {original.num_labels} outputs through {original.activation_fn}. "
                "Choose a model with one score, which is plain or goes through a sigmoid or tanh."
            )
        details = {"query_prefix": default, "activation": _ACTIVATIONS[type(original.activation_fn)]}
    else:
        for_documents = next(filter(None, map(prompts.get, ("document", "passage", "corpus"))), "")
        stated = (prompts.get("query") or default, for_documents or default)
        details = {
            **dict(
                zip(("query_prefix", "document_prefix"), stated if any(stated) else prefixes, strict=True)
            ),
            "similarity": original.similarity_fn_name,
            "pools_prefix": all(each.include_prompt for each in original if isinstance(each, Pooling)),
        }
    limit, pad_id = min(original.max_seq_length, MOST_TOKENS), original.tokenizer.pad_token_id or 0
    reading = Reading.model_validate({"kind": kind, "max_tokens": limit, "pad_id": pad_id, **details})
    return Pretrained(original, reading).eval()
