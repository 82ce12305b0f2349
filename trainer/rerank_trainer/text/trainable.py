"""A text model in torch. It reads with the server's own tokenizers, so training sees what serving will."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from rerank_server.core.errors import RerankError
from rerank_server.core.text.manifest import Manifest, Reading
from rerank_server.core.text.settings import DocumentText
from rerank_server.core.text.tokens import Input, Tokenizer, Tokens, padded

if TYPE_CHECKING:
    import onnx

_TOKENS_PER_GPU_BATCH = 16_384


class Trainable(torch.nn.Module, ABC):
    """Attributes follow the manifest's. `learning_rate` is the default for this kind of model."""

    learning_rate: float
    # Small enough for a CPU's cache, and for little padding.
    tokens_per_batch = 768

    def __init__(self, reading: Reading) -> None:
        super().__init__()
        self.text: DocumentText | None = None
        self.facts: dict[str, Any] = {}
        self.reading = reading
        self._tokenizers: dict[int, Tokenizer] = {}

    @abstractmethod
    def forward(
        self,
        input_ids: torch.Tensor,
        token_type_ids: torch.Tensor,
        attention_mask: torch.Tensor,
        pooling_mask: torch.Tensor,
    ) -> torch.Tensor:
        """Return a vector per text, or a cross-encoder's logit as a column."""

    @abstractmethod
    def new_tokenizer(self) -> Tokenizer: ...

    @abstractmethod
    def save_weights(self, folder: Path) -> None: ...

    def tokenizer_file(self) -> str | None:
        return None

    def fused_graph(self) -> "onnx.ModelProto | None":
        """Return a faster graph than tracing would give, if this architecture has one."""
        return None

    def original_scores(self, pairs: Sequence[tuple[str, str]]) -> np.ndarray:
        """Return what an export must reproduce."""
        return self.predict(pairs)

    def freeze(self, n_layers: int) -> None:
        """Keep the lowest layers as they are."""
        if n_layers:
            raise RerankError("Only a transformer has layers to freeze. Leave that option out.")

    def keep_layers(self, n_layers: int) -> None:
        raise RerankError("Only a transformer has layers to drop. Leave that option out.")

    def resume(self, folder: Path, manifest: Manifest) -> None:
        """Take over what an earlier stage of training saved."""
        self.reading = Reading(**manifest.model_dump(include=set(Reading.model_fields)))
        self.text, self.facts = manifest.text, manifest.facts

    @property
    def device(self) -> torch.device:
        return next(self.parameters()).device

    def score_pairs(self, pairs: Sequence[tuple[str, str]]) -> torch.Tensor:
        """Return each pair's logit or similarity. A bi-encoder reads each distinct text once."""
        reading = self.reading
        if reading.kind == "cross-encoder":
            return self._run([(reading.query_prefix + q, reading.document_prefix + d) for q, d in pairs])[
                :, 0
            ]
        queries, documents = (
            self.embed(texts, prefix)
            for texts, prefix in zip(
                zip(*pairs, strict=True), (reading.query_prefix, reading.document_prefix), strict=True
            )
        )
        return self.similarity(queries, documents)

    def similarity(self, queries: torch.Tensor, documents: torch.Tensor) -> torch.Tensor:
        if self.reading.similarity == "cosine":
            return torch.cosine_similarity(queries, documents, dim=-1)
        if self.reading.similarity == "dot":
            return (queries * documents).sum(-1)
        order = 2 if self.reading.similarity == "euclidean" else 1
        return -torch.linalg.vector_norm(queries - documents, order, dim=-1)

    def embed(self, texts: Sequence[str], prefix: str) -> torch.Tensor:
        position = {text: at for at, text in enumerate(dict.fromkeys(texts))}
        skips = prefix and not self.reading.pools_prefix
        n_unpooled = len(self._tokenize([prefix])[0].ids) - 1 if skips else 0
        return self._run([prefix + text for text in position], n_unpooled)[[position[text] for text in texts]]

    def predict(self, pairs: Sequence[tuple[str, str]]) -> np.ndarray:
        with torch.no_grad():
            return self.score_pairs(pairs).cpu().numpy()

    def _tokenize(self, inputs: Sequence[Input]) -> list[Tokens]:
        if (limit := self.reading.max_tokens) not in self._tokenizers:
            self._tokenizers[limit] = self.new_tokenizer()
        return self._tokenizers[limit](inputs)

    def _run(self, inputs: Sequence[Input], n_unpooled: int = 0) -> torch.Tensor:
        """In batches of texts of about one length."""
        tokens, device = self._tokenize(inputs), self.device
        order, outputs, first = np.argsort([-len(each.ids) for each in tokens], kind="stable"), [], 0
        budget = self.tokens_per_batch if device.type == "cpu" else _TOKENS_PER_GPU_BATCH
        while first < len(order):
            rows = order[first : first + max(budget // len(tokens[order[first]].ids), 1)]
            arrays = padded([tokens[row] for row in rows], self.reading.pad_id)
            batch = {name: torch.from_numpy(array).to(device) for name, array in arrays.items()}
            pooling_mask = batch["attention_mask"].clone()
            pooling_mask[:, :n_unpooled] = 0
            outputs.append(self(**batch, pooling_mask=pooling_mask).float())
            first += len(rows)
        return torch.cat(outputs)[torch.from_numpy(np.argsort(order))]
